"""Ranges of samples, and how a batch is shared out among them."""

from __future__ import annotations

import itertools
from typing import NamedTuple


class Chunk(NamedTuple):
    """Samples `start` to `stop` of a batch of `samples`."""

    start: int
    stop: int
    samples: int

    @property
    def size(self) -> int:
        return self.stop - self.start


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
