"""Gets a step past an OOM in its loss or its backward.

The pager meets nearly every such OOM. This is for a surprise, and for a host that is full:

    note which gradients the weights have, and run the user's backward
    on an OOM:
        free the activations of the step's graph, although the user still holds its outputs
        run the tape's entries again: as before but under the pager, or else by new plans
        check that the loss is the one that the user saw
        backpropagate to the weights whose gradient has not been written

Autograd writes a weight's gradient only when it is complete, so those that were written before the
OOM stay, and no gradient is ever copied in case of one. It also means that DistributedDataParallel
sees each weight become ready once.

A split would give dropout and BatchNorm other results than the user has seen. So it is the last
resort for such a step, and comes with a notice.
"""

from jupyter_gpu.fitting.recovery.backward import Backward
from jupyter_gpu.fitting.recovery.recovering import Recovery

__all__ = ["Backward", "Recovery"]
