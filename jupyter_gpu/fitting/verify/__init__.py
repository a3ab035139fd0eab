"""Proves that a call can be split, from the operators that it runs on the whole batch.

    observe:   trace a real call. If it has a side effect, stop: its Python is never run again
    rehearse:  trace the forward on the whole batch, keeping no activations, and take it back
    follow:    for each likely batch dimension of the inputs, follow the samples through the trace.
               Every operator that they reach must have an axis that they lie along
    compare:   rehearse a micro-batch of each size. It must run the same operators on the same
               operands, whose shapes may differ along those axes only

The first two steps cut nothing, and the third runs nothing, so the forward only ever sees inputs
that were cut along a proven dimension. No values are compared, so no dtype or tolerance comes in.
The comparison catches a branch on the batch's size however the size travels, and `x / len(x)` too.

The backward of PyTorch's own operators works along the axes of their forward. That of a custom
Function is traced and followed like the forward. A gradient hook has no rule.

Python may read one kind of value from the batch: whether any, or all, of some entries are true.
The micro-batches are then told the whole batch's answer, and `reads.Path` checks it by their own.

`entries` has the rules for a batch that is ragged, or becomes so through a boolean index. A sum or
a mean over the batch that only leads to outputs is set apart like a loss, in a second rehearsal.

A proof holds for one set of shapes, numbers and answers; `counters` widens that. Where the forward
has code of the user's, which may read anything, the first micro-batch of every step is compared as
well, by its `transcript` or a trace. If it is ragged too, each call is proven and each micro-batch
traced. A proof from an earlier run of the cell serves once the whole batch and one micro-batch have
run its operators again.

A replay runs in the backward, when the caller may have left a context that the forward reads, as
Keras does with its training flag. So a paged step is rehearsed once more after its backward, and
the split waits until that has shown the proof's operators.

Any doubt raises `CannotSplit`, which costs time and never correctness. An error in this package's
own code is logged, and gives `Reason.CHECK_FAILED`.
"""

from jupyter_gpu.fitting.verify.counters import Conditions, conditions_of
from jupyter_gpu.fitting.verify.observation import Observation
from jupyter_gpu.fitting.verify.proof import Proof, compared, digests_now, prove
from jupyter_gpu.fitting.verify.reads import Outdated, Path
from jupyter_gpu.fitting.verify.trace import Hollowing
from jupyter_gpu.fitting.verify.transcript import Departed

__all__ = [
    "Conditions",
    "Departed",
    "Hollowing",
    "Observation",
    "Outdated",
    "Path",
    "Proof",
    "compared",
    "conditions_of",
    "digests_now",
    "prove",
]
