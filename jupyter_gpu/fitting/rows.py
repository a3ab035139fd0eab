"""Where the rows of a batch lie in a tensor, and how they are shared out."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from jupyter_gpu.fitting.call import extent

_MOST_GUESSES = 6


class Cut(NamedTuple):
    """Rows `start` to `stop` of a batch of `rows`."""

    start: int
    stop: int
    rows: int

    @property
    def size(self) -> int:
        return self.stop - self.start


class Guess(NamedTuple):
    """For each leaf of a call, the axis along which its rows lie, if it has any."""

    axes: tuple[int | None, ...]
    outputs: tuple[int, ...] = ()  # the same for the leaves of its result, where that is not 0

    def output_axis(self, index: int) -> int:
        return self.outputs[index] if index < len(self.outputs) else 0

    def rows(self, leaves: Sequence[Any]) -> int:
        pairs = zip(leaves, self.axes, strict=True)
        return next(extent(leaf)[axis] for leaf, axis in pairs if axis is not None)


def even_cuts(rows: int, size: int, least: int = 1) -> list[Cut]:
    """As few cuts of at most `size` rows as can be, in at most two sizes, none under `least`."""
    count = max(1, min(-(-rows // size), rows // least))
    base, larger = divmod(rows, count)
    bounds = [index * base + min(index, larger) for index in range(count + 1)]
    return [Cut(start, stop, rows) for start, stop in itertools.pairwise(bounds)]


def cuts_of(rows: int, size: int, least: int = 1) -> list[Cut]:
    """Cuts of exactly `size` rows and a rest, unless that rest would be too small."""
    if 0 < rows % size < least or size < least:
        return even_cuts(rows, size, least)
    return [Cut(start, min(start + size, rows), rows) for start in range(0, rows, size)]


def take(leaf: Any, axis: int | None, cut: Cut) -> Any:
    """The cut's part of a leaf. A row may span several entries, as in flattened logits."""
    if axis is None or cut.size == cut.rows:
        return leaf
    span = extent(leaf)[axis] // cut.rows
    part = slice(cut.start * span, cut.stop * span)
    return leaf[part] if axis == 0 else leaf[(slice(None),) * axis + (part,)]


def pick(leaf: Any, axis: int | None, indices: list[int]) -> Any:
    if axis is None:
        return leaf
    if isinstance(leaf, Tensor):
        return torch.cat([leaf.detach().narrow(axis, index, 1) for index in indices], axis)
    if isinstance(leaf, np.ndarray):
        return leaf.take(indices, axis)
    return type(leaf)(leaf[index] for index in indices)


def guesses(leaves: Sequence[Any]) -> Iterator[Guess]:
    """Ways in which the leaves could make up a batch, likeliest first."""
    first = next((extent(leaf) for leaf in leaves if isinstance(leaf, Tensor) and extent(leaf)), ())
    for rows in dict.fromkeys(size for size in first[:2] if size > 1):
        options = [
            [*(axis for axis, size in enumerate(extent(leaf)[:3]) if size == rows), None]
            for leaf in leaves
        ]
        ranks = itertools.product(*(range(len(choices)) for choices in options))
        ranked = sorted(itertools.islice(ranks, 4096), key=lambda r: (sum(map(bool, r)), sum(r)))
        # A time-major batch that happens to be square has its rows on every second axis.
        ranked.insert(1, tuple(int(len(choices) > 2) for choices in options))
        for rank in list(dict.fromkeys(ranked))[:_MOST_GUESSES]:
            axes = tuple(choices[index] for choices, index in zip(options, rank, strict=True))
            if any(
                a is not None and isinstance(x, Tensor) for a, x in zip(axes, leaves, strict=True)
            ):
                yield Guess(axes)
