"""Gets a step past an OOM in its loss or its backward.

    note which gradients the weights have, and run the user's backward
    on an OOM:
        free the activations of the step's graph, although the user still holds its outputs
        tell the planner, and run the tape's entries again, with the model calls by their new plans
        check that the loss is the one that the user saw
        backpropagate to the weights whose gradient has not been written

Autograd writes a weight's gradient only when it is complete, so those that were written before the
OOM stay, and no gradient is ever copied in case of one. It also means that DistributedDataParallel
sees each weight become ready once.

A split would give dropout and BatchNorm other results than the user has seen. Such a step is redone
whole, by checkpointing or offloading, and only if that fails is it split, with a notice.
"""

from jupyter_gpu.fitting.recovery.backward import Backward
from jupyter_gpu.fitting.recovery.recovering import Recovery, in_chunks

__all__ = ["Backward", "Recovery", "in_chunks"]
