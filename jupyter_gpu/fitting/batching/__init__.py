"""Where the samples of a batch lie in tensors, and how results on chunks of them add up.

A `Chunk` is a range of samples. `InDims` has the batch dimension of each input, and an `OutDim`
says how an output is joined: concatenated along a dimension, the same in each chunk, or summed. A
`ChunkSpec` has both, with the memory that a sample costs.

The mean of chunks' means is not the batch's mean, once chunks differ in size, in padding or in
class weights. So a built-in loss is taken apart into a `Term`, a total and a divisor:

    loss(batch) = sum(total(chunk)) / sum(divisor(chunk))

While `evaluate` runs a model that computes such losses itself, or other sums and means over the
batch, each one is set aside. What the model then does with them is recorded as a `Formula`, to be
applied to the whole batch's values.

`ragged` has the batches that are not one tensor, and `rows` the logits that are never stored.

`samplewise.follow` does the same for the operations between an output and its loss. It knows a
list of functions that keep samples apart, and for each tells where the samples are in its result.
For a function that is not on the list it returns None, and the caller needs the whole tensor.
"""

from jupyter_gpu.fitting.batching.chunk import Chunk, chunks_of, even_chunks
from jupyter_gpu.fitting.batching.chunking import (
    InDim,
    InDims,
    add_to,
    inputs_of,
    likely_in_dims,
    take,
)
from jupyter_gpu.fitting.batching.collecting import Collector
from jupyter_gpu.fitting.batching.evaluation import (
    Filled,
    Result,
    evaluate,
    handed_back,
    taken_apart,
)
from jupyter_gpu.fitting.batching.losses import BUILTIN_LOSSES, Formula, Term, Traced, added
from jupyter_gpu.fitting.batching.marks import fingerprint
from jupyter_gpu.fitting.batching.ragged import Ragged, Span, ragged_dims
from jupyter_gpu.fitting.batching.rows import (
    InTiles,
    Rows,
    Template,
    deferring_head,
    head_shapes,
    keep_weights,
    rows_of,
)
from jupyter_gpu.fitting.batching.samplewise import (
    DETACHING,
    KEEP_DTYPE,
    KNOWN,
    Spread,
    Step,
    Symbol,
    follow,
)
from jupyter_gpu.fitting.batching.spec import ChunkSpec, Cost, OutDim

__all__ = [
    "BUILTIN_LOSSES",
    "DETACHING",
    "KEEP_DTYPE",
    "KNOWN",
    "Chunk",
    "ChunkSpec",
    "Collector",
    "Cost",
    "Filled",
    "Formula",
    "InDim",
    "InDims",
    "InTiles",
    "OutDim",
    "Ragged",
    "Result",
    "Rows",
    "Span",
    "Spread",
    "Step",
    "Symbol",
    "Template",
    "Term",
    "Traced",
    "add_to",
    "added",
    "chunks_of",
    "deferring_head",
    "evaluate",
    "even_chunks",
    "fingerprint",
    "follow",
    "handed_back",
    "head_shapes",
    "inputs_of",
    "keep_weights",
    "likely_in_dims",
    "ragged_dims",
    "rows_of",
    "take",
    "taken_apart",
]
