"""Where the samples of a batch lie in a tensor, and how a chunk of them is taken."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from jupyter_gpu.fitting.batching.chunk import Chunk
from jupyter_gpu.fitting.batching.ragged import Layout, Ragged
from jupyter_gpu.fitting.capture import extent
from jupyter_gpu.fitting.utils import subclasses

InDim = int | Ragged | None
_MOST_CANDIDATES = 6


class InDims(NamedTuple):
    """For each leaf of a call, the dimension along which its samples lie, if it has any."""

    dims: tuple[InDim, ...]

    @property
    def layout(self) -> Layout | None:
        """Of the one batch that they hold for, if they are ragged."""
        return next((dim.layout for dim in self.dims if isinstance(dim, Ragged)), None)

    def samples(self, leaves: Sequence[Any]) -> int:
        if layout := self.layout:
            return layout.samples
        pairs = zip(leaves, self.dims, strict=True)
        return next(extent(leaf)[dim] for leaf, dim in pairs if isinstance(dim, int))


def take(leaf: Any, dim: InDim, chunk: Chunk) -> Any:
    """The chunk's slice of a leaf. A sample may span several entries, as in flattened logits."""
    if dim is None or chunk.size == chunk.samples:
        return leaf
    if isinstance(dim, Ragged):
        return dim.take(leaf, chunk)
    span = extent(leaf)[dim] // chunk.samples
    part = slice(chunk.start * span, chunk.stop * span)
    return leaf[part] if dim == 0 else leaf[(slice(None),) * dim + (part,)]


def add_to(whole: Tensor, dim: InDim, chunk: Chunk, part: Tensor) -> None:
    if isinstance(dim, Ragged):
        whole[dim.index(chunk)] += part
    else:
        take(whole, dim, chunk).add_(part)


def inputs_of(
    leaves: Sequence[Any], dims: Sequence[InDim], chunk: Chunk, trained: Sequence[bool] = ()
) -> list[Any]:
    """A micro-batch's inputs, as leaves of a graph of their own.

    Each has the class and the attributes of the whole input. Those are not cut, so the proof
    takes any tensor among them for one that all samples share.
    """
    inputs = list(leaves)
    for index, (whole, dim) in enumerate(zip(leaves, dims, strict=True)):
        if isinstance(whole, Tensor):
            values = subclasses.bare(whole).detach()
            part = take(values, dim, chunk)
            part = part.contiguous() if dim and values.is_contiguous() else part
            wanted = trained[index] if trained else whole.requires_grad
            inputs[index] = subclasses.dressed_like(part.detach(), whole).requires_grad_(wanted)
    return inputs


def likely_in_dims(leaves: Sequence[Any]) -> Iterator[InDims]:
    """Ways in which the tensors could make up a batch, likeliest first. Other leaves stay whole."""
    shapes = [extent(leaf) if isinstance(leaf, Tensor) else () for leaf in leaves]
    first = next(filter(None, shapes), ())
    for samples in dict.fromkeys(size for size in first[:2] if size > 1):
        options = [
            [*(dim for dim, size in enumerate(shape[:3]) if size == samples), None]
            for shape in shapes
        ]
        ranks = itertools.product(*(range(len(choices)) for choices in options))
        ranked = sorted(itertools.islice(ranks, 4096), key=lambda r: (sum(map(bool, r)), sum(r)))
        # A time-major batch that happens to be square has its samples on every second dimension.
        ranked.insert(1, tuple(int(len(choices) > 2) for choices in options))
        for rank in list(dict.fromkeys(ranked))[:_MOST_CANDIDATES]:
            dims = tuple(choices[index] for choices, index in zip(options, rank, strict=True))
            if any(dim is not None for dim in dims):
                yield InDims(dims)
