"""Computes a language model's logits a few rows at a time, so that they never have to fit.

Logits have a row for each token, and are far larger than the hidden states that they come from.
Nearly all that is done with them works row by row, and ends in a few numbers for each. So the
model's head returns a placeholder, which holds a *recipe* for any of its rows:

    linear(hidden, weight)          starts a recipe, whose operand `hidden` has one row for each row
    / T, .float(), log_softmax      add a step to it. Two recipes join, as in a KL divergence
    [:, :-1], view, [mask]          rearrange rows, and are done to the small operands instead
    gather, argmax, sum, a loss     run the recipe in tiles of rows, and return a real tensor
    anything else                   fills the whole tensor, and goes on as the plain cell does

A tile keeps nothing for the backward, which runs it again. A loss's gradient is taken in the first
pass instead, and only scaled later. Tiles take no notice of where a sample ends, so one long sample
is no different from many short ones. The user's Python runs once, and nothing needs to be proven.

Invariants:
- A recipe reads the weights of its forward. One that outlives a backward gets a copy of the trained
  ones, and a checksum of the others.
- A view of a placeholder that has become a tensor is a view of that tensor.
"""

from jupyter_gpu.fitting.batching.rows.head import deferring_head, head_shapes
from jupyter_gpu.fitting.batching.rows.recipe import keep_weights
from jupyter_gpu.fitting.batching.rows.tiles import InTiles
from jupyter_gpu.fitting.batching.rows.value import Rows, Template, rows_of

__all__ = [
    "InTiles",
    "Rows",
    "Template",
    "deferring_head",
    "head_shapes",
    "keep_weights",
    "rows_of",
]
