"""Where the samples of a batch lie in a tensor, and how they are shared out."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from jupyter_gpu.fitting.capture import extent

_MOST_CANDIDATES = 6


class Chunk(NamedTuple):
    """Samples `start` to `stop` of a batch of `samples`."""

    start: int
    stop: int
    samples: int

    @property
    def size(self) -> int:
        return self.stop - self.start


class InDims(NamedTuple):
    """For each leaf of a call, the dimension along which its samples lie, if it has any."""

    dims: tuple[int | None, ...]

    def samples(self, leaves: Sequence[Any]) -> int:
        pairs = zip(leaves, self.dims, strict=True)
        return next(extent(leaf)[dim] for leaf, dim in pairs if dim is not None)


def even_chunks(samples: int, size: int, least: int = 1) -> list[Chunk]:
    """The fewest chunks of up to `size` samples, in at most two sizes, none under `least`."""
    count = max(1, min(-(-samples // size), samples // least))
    base, larger = divmod(samples, count)
    bounds = [index * base + min(index, larger) for index in range(count + 1)]
    return [Chunk(start, stop, samples) for start, stop in itertools.pairwise(bounds)]


def chunks_of(samples: int, size: int, least: int = 1) -> list[Chunk]:
    """Micro-batches of exactly `size` samples and a rest, unless that rest would be too small."""
    if 0 < samples % size < least or size < least:
        return even_chunks(samples, size, least)
    return [Chunk(start, min(start + size, samples), samples) for start in range(0, samples, size)]


def take(leaf: Any, dim: int | None, chunk: Chunk) -> Any:
    """The chunk's slice of a leaf. A sample may span several entries, as in flattened logits."""
    if dim is None or chunk.size == chunk.samples:
        return leaf
    span = extent(leaf)[dim] // chunk.samples
    part = slice(chunk.start * span, chunk.stop * span)
    return leaf[part] if dim == 0 else leaf[(slice(None),) * dim + (part,)]


def inputs_of(
    leaves: Sequence[Any], dims: Sequence[int | None], chunk: Chunk, trained: Sequence[bool] = ()
) -> list[Any]:
    """A micro-batch's inputs, as leaves of a graph of their own."""
    inputs = list(leaves)
    for index, (whole, dim) in enumerate(zip(leaves, dims, strict=True)):
        if isinstance(whole, Tensor):
            part = take(whole.detach(), dim, chunk)
            part = part.contiguous() if dim and whole.is_contiguous() else part
            wanted = trained[index] if trained else whole.requires_grad
            inputs[index] = part.detach().requires_grad_(wanted)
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
