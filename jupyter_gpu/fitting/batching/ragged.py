"""Batches whose samples have different numbers of entries: graphs, and packed sequences.

Their tensors do not lie along the samples but along *entries*, such as nodes, edges or tokens,
each of which belongs to one sample. Some hold positions of other entries, as an edge does of its
nodes. A chunk takes its samples' entries, and counts those positions from its own first.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from jupyter_gpu.fitting.batching.chunk import Chunk
from jupyter_gpu.fitting.utils import internals, pytree

Span = int | str  # the entries of one sample if all have as many, or else the entries' name


class Layout:
    """Which entries belong to which sample, in one batch."""

    def __init__(self, samples: int, entries: dict[Span, list[int] | Tensor]) -> None:
        """Entries in the samples' order have the bounds between those, and others their samples."""
        self.samples, self._entries = samples, entries | {1: list(range(samples + 1))}
        self.sizes = {
            name: found[-1] if isinstance(found, list) else len(found)
            for name, found in entries.items()
        }

    def positions(self, entries: Span, chunk: Chunk) -> slice | Tensor:
        found = self._entries[entries]
        if isinstance(found, list):
            return slice(found[chunk.start], found[chunk.stop])
        return ((chunk.start <= found) & (found < chunk.stop)).nonzero().flatten()


@dataclass(frozen=True)
class Ragged:
    """In place of a batch dimension: along `dim`, a tensor has a place for each entry."""

    dim: int
    entries: Span
    layout: Layout = field(compare=False, repr=False)
    points_to: Span | None = None
    packs: bool = False  # it is the `batch_sizes` of these entries, for sequences as in `points_to`

    def index(self, chunk: Chunk) -> tuple[slice | Tensor, ...]:
        return (*[slice(None)] * self.dim, self.layout.positions(self.entries, chunk))

    def take(self, tensor: Tensor, chunk: Chunk) -> Tensor:
        if self.points_to is None:
            return tensor[self.index(chunk)]
        targets = self.layout.positions(self.points_to, chunk)
        if isinstance(targets, slice) and not self.packs:
            return tensor[self.index(chunk)] - int(targets.start)
        if isinstance(targets, slice):
            targets = torch.arange(targets.start, targets.stop, device="cpu")
        part = tensor if self.packs else tensor[self.index(chunk)]
        ranks: Tensor = torch.searchsorted(targets.to(part.device), part)
        return ranks[ranks > 0] if self.packs else ranks


Dims = tuple[int | Ragged | None, ...]


def ragged_dims(spec: pytree.TreeSpec, leaves: Sequence[Any]) -> Iterator[Dims]:
    """Ways in which the leaves are such a batch."""
    with internals.no_torch_function():
        found = [*_sequences(spec, leaves), *_graphs(leaves)]
    return iter(found)


def _others(leaves: Sequence[Any], dims: dict[int, int | Ragged], by_size: dict[int, Any]) -> Dims:
    """Any other tensor lies along what its length suggests."""
    lengths = [len(x) if isinstance(x, Tensor) and x.dim() else None for x in leaves]
    return tuple(dims.get(i, by_size.get(length or 0)) for i, length in enumerate(lengths))


def _sequences(spec: pytree.TreeSpec, leaves: Sequence[Any]) -> Iterator[Dims]:
    packs = [node.items for node in pytree.containers(spec) if node.kind is PackedSequence]
    if not packs:
        return
    samples = int(leaves[packs[0][1]][0])  # type: ignore[index]
    entries: dict[Span, Any] = {}
    layout_dims: dict[int, tuple[Any, ...]] = {}
    for number, (data, sizes, order, inverse) in enumerate(packs):
        assert isinstance(data, int) and isinstance(sizes, int)
        counts, tokens, rank = leaves[sizes].tolist(), f"tokens {number}", f"sorted {number}"
        if counts[0] != samples or samples < 2:
            return
        owners = torch.arange(samples, device="cpu")
        if is_sorted := isinstance(order, int) and isinstance(inverse, int):
            owners = entries[rank] = leaves[order].cpu()
            layout_dims |= {order: (rank, 1), inverse: (1, rank)}
        entries[tokens] = torch.cat([owners[:count] for count in counts])
        layout_dims |= {data: (tokens,), sizes: (tokens, rank if is_sorted else 1, True)}
    layout = Layout(samples, entries)
    dims = {leaf: Ragged(0, name, layout, *rest) for leaf, (name, *rest) in layout_dims.items()}
    yield _others(leaves, dict(dims), {samples: 0})


def _graphs(leaves: Sequence[Any]) -> Iterator[Dims]:
    """As PyTorch Geometric has them: a sorted vector with each node's graph, and pairs of nodes."""
    indices = {
        i: x for i, x in enumerate(leaves) if isinstance(x, Tensor) and x.dtype == torch.int64
    }
    vectors = {i: x for i, x in indices.items() if x.dim() == 1 and len(x) > 2}
    nodes = max(map(len, vectors.values()), default=0)
    for place, owners in vectors.items():
        bounds = _bounds(owners) if len(owners) == nodes else None
        if not bounds or not 2 < len(bounds) <= nodes or len(set(bounds)) < len(bounds):
            continue
        entries: dict[Span, Any] = {"nodes": bounds}
        for index, pairs in indices.items():
            is_pairs = pairs.dim() == 2 and len(pairs) == 2 and pairs.numel() > 0
            if (
                is_pairs
                and pairs.device == owners.device
                and pairs.min() >= 0
                and pairs.max() < nodes
            ):
                start, end = owners[pairs]
                if start.equal(end) and (found := _bounds(start, len(bounds) - 1)):
                    entries[f"edges {index}"] = found
        layout = Layout(len(bounds) - 1, entries)
        dims: dict[int, int | Ragged] = {place: Ragged(0, "nodes", layout, 1)}
        for index in indices:
            if f"edges {index}" in entries:
                dims[index] = Ragged(1, f"edges {index}", layout, "nodes")
        by_size = {size: Ragged(0, name, layout) for name, size in reversed(layout.sizes.items())}
        yield _others(leaves, dims, {layout.samples: 0} | by_size)


def _bounds(owners: Tensor, samples: int = 0) -> list[int] | None:
    """Where each sample's entries start and end, if they are in the samples' order."""
    if not (owners[0] >= 0 and owners[-1] < max(samples, len(owners))) or (owners.diff() < 0).any():
        return None
    return [0, *accumulate(owners.bincount(minlength=samples).tolist())]
