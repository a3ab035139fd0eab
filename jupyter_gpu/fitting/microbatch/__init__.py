"""Runs a call in micro-batches, so that its caller cannot tell.

The loss may be anything, so it must see the whole batch's outputs. What does not fit is the
activations, and those can be made again:

    forward:   for each chunk: run it, copy its outputs into the joined ones, drop its graph
               tie the joined outputs to the weights and inputs, with one autograd.Function
    backward:  for each chunk: run it again, backpropagate its slice of grad_output, add up
               return the sums, so that autograd writes each .grad once

Hooks on weights, GradScaler and DistributedDataParallel thus see an ordinary backward. The chunks'
gradients are caught by hooks on the real weights, since aliases would make cuDNN reallocate an
RNN's. Where the loss leaves room, the last chunk keeps its graph.

The second forward can go if the loss is built in. The call then runs its first chunk only, and
returns placeholders. When they reach the loss, each chunk runs forward, loss and backward at once,
and the real backward only scales the sums. Any other use turns a placeholder into its tensor.

Invariants:
- The replay is the forward that the user saw. Each chunk starts from the same snapshot and its own
  RNG state, and must give the same fingerprint.
- The first pass keeps each chunk's activations to its end, so an OOM shows while the chunks can
  still change. Once the user has seen outputs that depend on draws or BatchNorm, they are fixed.
- Running statistics advance once for each batch.
"""

from jupyter_gpu.fitting.microbatch.context import Context
from jupyter_gpu.fitting.microbatch.job import WantedLeaves
from jupyter_gpu.fitting.microbatch.outcome import Outcome
from jupyter_gpu.fitting.microbatch.split import Split

__all__ = ["Context", "Outcome", "Split", "WantedLeaves"]
