"""Where the samples of a batch lie in tensors, and how results on chunks of them add up.

A `Chunk` is a range of samples. `InDims` has the batch dimension of each input, and an `OutDim`
says how an output is joined: concatenated along a dimension, the same in each chunk, or summed. A
`ChunkSpec` has both, with the memory that a sample costs.

The mean of chunks' means is not the batch's mean, once chunks differ in size, in padding or in
class weights. So a built-in loss is taken apart into a `Term`, a total and a divisor:

    loss(batch) = sum(total(chunk)) / sum(divisor(chunk))

While `evaluate` runs a model that computes such losses itself, each one is set aside, and what the
model then does with them is recorded as a `Formula`, to be applied to the whole batch's values.

`samplewise.follow` does the same for the operations between an output and its loss. It knows a
list of functions that keep samples apart, and for each tells where the samples are in its result.
For a function that is not on the list it returns None, and the caller needs the whole tensor.
"""

from jupyter_gpu.fitting.batching.chunking import (
    Chunk,
    InDims,
    chunks_of,
    even_chunks,
    inputs_of,
    likely_in_dims,
    take,
)
from jupyter_gpu.fitting.batching.evaluation import Result, evaluate
from jupyter_gpu.fitting.batching.losses import Formula, Term, Traced, added
from jupyter_gpu.fitting.batching.marks import fingerprint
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
    "DETACHING",
    "KEEP_DTYPE",
    "KNOWN",
    "Chunk",
    "ChunkSpec",
    "Cost",
    "Formula",
    "InDims",
    "OutDim",
    "Result",
    "Spread",
    "Step",
    "Symbol",
    "Term",
    "Traced",
    "added",
    "chunks_of",
    "evaluate",
    "even_chunks",
    "fingerprint",
    "follow",
    "inputs_of",
    "likely_in_dims",
    "take",
]
