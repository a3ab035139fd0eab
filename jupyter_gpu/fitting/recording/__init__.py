"""The tape: the model calls and operations that lead to a loss.

An OOM in the loss or the backward comes after the model has returned, and the loop's Python cannot
be run again. So each call, and each torch function that follows it, leaves an entry:

    entry.inputs = for each tensor, a Ref to the entry that made it, or the tensor itself, Held

An entry hangs on the graph node that it made, and dies with it, so a loop that drops a loss drops
its record. `closure` gives the entries behind some tensors, in the order in which they ran.

Invariants:
- The tape keeps no activation alive, and on a full card no operand longer than the plain cell does.
- What it cannot repeat, such as a write through `.data`, is noted as a flaw when it happens.
  `obstacle` is asked before `Activations` frees anything, since that cannot be taken back.
"""

from jupyter_gpu.fitting.recording.activations import Activations, calls_in, obstacle
from jupyter_gpu.fitting.recording.holding import Held
from jupyter_gpu.fitting.recording.side_doors import (
    THROUGH_DATA,
    DataAliases,
    WatchedHook,
    examine,
    rearm,
    watch_hook,
)
from jupyter_gpu.fitting.recording.tape import (
    Entry,
    ModelCall,
    Operation,
    Ref,
    Tape,
    attach,
    changes_in_place,
    closure,
    label_of,
    labels_on,
)

__all__ = [
    "THROUGH_DATA",
    "Activations",
    "DataAliases",
    "Entry",
    "Held",
    "ModelCall",
    "Operation",
    "Ref",
    "Tape",
    "WatchedHook",
    "attach",
    "calls_in",
    "changes_in_place",
    "closure",
    "examine",
    "label_of",
    "labels_on",
    "obstacle",
    "rearm",
    "watch_hook",
]
