"""What to try next. Nothing else writes what has been learnt about a model.

Each model has a `Site` for each of its uses, which holds three things:

    memory    the room, and what the OOMs have shown about the need
    proofs    the probe's answers, by the signature of the inputs
    one_pass  whether the loss is one that saves the second forward

From those the `Planner` makes a `Plan`:

    if the call can be split:
        Plain if it is expected to fit, or else MicroBatch with the fewest chunks that are
        at the smallest size: checkpoint within each micro-batch, and then offload
    else if its submodules may be split:  Submodules, Offload, and then both
    else:                                 Checkpoint most blocks, all but one, Offload, and both

The room comes from CUDA. Elsewhere it comes from the error's text and from what the failed attempt
freed, which is a lower bound. The need is linear in the number of the inputs' elements, so that one
long batch does not slow the short ones.

Invariants:
- After each failure the next plan needs less, or the planner says that none is left. That, and not
  the estimate, is why retries end.
- A failure is blamed on a call only if no other call's activations were in the way.
- Sizes grow back when memory returns, and are kept for a re-run only if that has the same room.
"""

from jupyter_gpu.fitting.planning.budget import Budget, SpillGuard
from jupyter_gpu.fitting.planning.leftovers import note_failure
from jupyter_gpu.fitting.planning.memory import Shortage, empty_cache, never_used, release
from jupyter_gpu.fitting.planning.notices import announce, exhausted, ran_split, ran_whole
from jupyter_gpu.fitting.planning.one_pass import Use
from jupyter_gpu.fitting.planning.planner import Planner, Remembered
from jupyter_gpu.fitting.planning.plans import (
    PLAIN,
    Checkpoint,
    Hints,
    MicroBatch,
    Plain,
    Plan,
    Role,
    Strategy,
    Submodules,
    Whole,
    is_stopgap,
    strategy_of,
)
from jupyter_gpu.fitting.planning.site import Site

__all__ = [
    "PLAIN",
    "Budget",
    "Checkpoint",
    "Hints",
    "MicroBatch",
    "Plain",
    "Plan",
    "Planner",
    "Remembered",
    "Role",
    "Shortage",
    "Site",
    "SpillGuard",
    "Strategy",
    "Submodules",
    "Use",
    "Whole",
    "announce",
    "empty_cache",
    "exhausted",
    "is_stopgap",
    "never_used",
    "note_failure",
    "ran_split",
    "ran_whole",
    "release",
    "strategy_of",
]
