"""What to try next. Nothing else writes what has been learnt about a model.

Each model has a `Site` for each of its uses, which holds:

    memory    the room, and what the OOMs have shown about the need
    proofs    whether it can be split, by the signature of the inputs
    trial     whether its forward can be run again in the backward
    recomputation  the same for its blocks, and how many of them have to be
    one_pass  whether the loss is one that saves the second forward

From those the `Planner` makes a `Plan`:

    if the call is proven to split:
        Plain or Tiled if it is expected to fit, or else MicroBatch with the fewest chunks that are
        at the smallest size: checkpoint within each micro-batch, and page what is still too much
    else:
        Tiled, if it has logits; if that is too little, Checkpoint most blocks, and then all but one
        Paged, if its blocks cannot be run again

The room comes from CUDA. Elsewhere it comes from the pager, or from the error's text and what the
failed attempt freed. The need is linear in the number of the inputs' elements, so that one long
batch does not slow the short ones.

Invariants:
- After each failure the next plan needs less, or the planner says that none is left. That, and not
  the estimate, is why retries end.
- A failure is blamed on a call only if no other call's activations were in the way.
- Sizes grow back when memory returns, and are kept for a re-run only if that has the same room.
"""

from jupyter_gpu.fitting.planning.budget import Budget, SpillGuard, is_over_budget
from jupyter_gpu.fitting.planning.leftovers import note_failure
from jupyter_gpu.fitting.planning.memory import Shortage, empty_cache, never_used, release
from jupyter_gpu.fitting.planning.notices import (
    SPLIT_BATCHNORM,
    exhausted,
    memory_of,
    micro_batches,
    obstacle,
    ran_split,
    ran_whole,
    with_advice,
)
from jupyter_gpu.fitting.planning.one_pass import Use
from jupyter_gpu.fitting.planning.planner import Planner, Remembered
from jupyter_gpu.fitting.planning.plans import (
    PLAIN,
    Checkpoint,
    Hints,
    MicroBatch,
    Paged,
    Plain,
    Plan,
    Strategy,
    Tiled,
    strategy_of,
)
from jupyter_gpu.fitting.planning.site import Site

__all__ = [
    "PLAIN",
    "SPLIT_BATCHNORM",
    "Budget",
    "Checkpoint",
    "Hints",
    "MicroBatch",
    "Paged",
    "Plain",
    "Plan",
    "Planner",
    "Remembered",
    "Shortage",
    "Site",
    "SpillGuard",
    "Strategy",
    "Tiled",
    "Use",
    "empty_cache",
    "exhausted",
    "is_over_budget",
    "memory_of",
    "micro_batches",
    "never_used",
    "note_failure",
    "obstacle",
    "ran_split",
    "ran_whole",
    "release",
    "strategy_of",
    "with_advice",
]
