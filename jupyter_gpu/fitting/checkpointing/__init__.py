"""Activation checkpointing, for a model that was not written for it.

    blocks = the outermost submodules, or runs of a Sequential, of about the root of all layers
    forward:   a block keeps its inputs, and a number in place of each tensor that it saves
    backward:  at the first such number, run the block again from its start, and keep the tensors

With blocks of that size, the inputs that are kept and one block's activations weigh about the same.
The last blocks are left alone, since the backward starts there.

The result is the plain one, BatchNorm and dropout included: a block is recomputed on the whole
batch, from its snapshot and its RNG state, and the present is restored afterwards. It must save as
many tensors and give the same fingerprint as before, or the step is given up. A block that turns
out to change its input raises `StartOver`, and is left out of the next attempt.

Only blocks in which no side effect was seen are chosen. A part that is larger than a block, such as
a detector's backbone, may be offered to the caller to be split instead.
"""

from jupyter_gpu.fitting.checkpointing.block import Checkpoints, Choice, StartOver
from jupyter_gpu.fitting.checkpointing.selection import grouped, is_plain_sequence, run_in_order

__all__ = ["Checkpoints", "Choice", "StartOver", "grouped", "is_plain_sequence", "run_in_order"]
