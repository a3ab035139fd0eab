"""Views of a storage, and where the samples lie in them.

Note [Samples are a fact about the storage]
A storage with the shard (samples, inner) holds byte `i` of sample `(i // inner) % samples`. That
says nothing about any tensor's shape. So `view`, `transpose`, `expand` and the other views need no
rules: `locate` finds the samples in any view from its strides alone.
"""

from __future__ import annotations

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

_MOST_CACHED = 1 << 14


class View(NamedTuple):
    """As for `as_strided`, in entries."""

    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype

    @staticmethod
    def of(tensor: Tensor) -> View:
        return View(
            tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), tensor.dtype
        )

    @staticmethod
    def contiguous(size: tuple[int, ...], dtype: torch.dtype) -> View:
        stride = tuple(math.prod(size[dim + 1 :]) for dim in range(len(size)))
        return View(size, stride, 0, dtype)

    @staticmethod
    def flat(nbytes: int, dtype: torch.dtype) -> View:
        return View((nbytes // dtype.itemsize,), (1,), 0, dtype)

    def resized(self, size: tuple[int, ...]) -> View:
        """A dense view of that size, with its dimensions in the same order."""
        stride, step = [0] * len(size), 1
        # Of two with the same stride, the inner one has a single entry.
        for dim in sorted(range(len(size)), key=lambda d: (self.stride[d], self.size[d] > 1, -d)):
            stride[dim] = step
            step *= size[dim]
        return View(size, tuple(stride), 0, self.dtype)

    @property
    def extent(self) -> int:
        """The bytes from its first entry to the end of its last."""
        return _reach(self.size, self.stride) * self.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        """Whether its entries lie side by side, in any order."""
        return self.extent == math.prod(self.size) * self.dtype.itemsize


@functools.lru_cache(_MOST_CACHED)
def _reach(size: tuple[int, ...], stride: tuple[int, ...]) -> int:
    steps = zip(size, stride, strict=True)
    return 0 if 0 in size else 1 + sum((length - 1) * step for length, step in steps)


class Shard(NamedTuple):
    """See Note [Samples are a fact about the storage]."""

    samples: int
    inner: int  # bytes

    @property
    def period(self) -> int:
        return self.samples * self.inner


class Place(NamedTuple):
    """A dimension that runs over all samples `outer` times, as time steps do in [T * B, H]."""

    dim: int
    outer: int


@functools.lru_cache(_MOST_CACHED)
def locate(shard: Shard, view: View) -> Place | None:
    """None unless exactly one dimension moves from sample to sample, and it visits them all."""
    itemsize, period = view.dtype.itemsize, shard.period
    found = None
    # The furthest byte that the other dimensions reach. It has to lie within the first sample.
    reach = view.offset * itemsize % period + itemsize - 1
    for dim, (size, stride) in enumerate(zip(view.size, view.stride, strict=True)):
        step = stride * itemsize
        if size == 1 or step % period == 0:  # it stays at the same place in the same sample
            continue
        if found is None and shard.inner % step == 0 and size * step % period == 0:
            found = Place(dim, size * step // period)
            reach += shard.inner - step
        else:
            reach += (size - 1) * step
    return found if reach < shard.inner else None


@functools.lru_cache(_MOST_CACHED)
def shard_of(view: View, dim: int, outer: int, samples: int) -> Shard | None:
    """The storage's shard if that dimension is to hold the samples, or None if it cannot."""
    if view.size[dim] % (outer * samples) or not view.stride[dim] * view.size[dim]:
        return None
    entries = view.size[dim] // (outer * samples) * view.stride[dim]
    shard = Shard(samples, entries * view.dtype.itemsize)
    return shard if locate(shard, view) == (dim, outer) else None


@functools.lru_cache(_MOST_CACHED)
def shrunk(shard: Shard, view: View, samples: int) -> View:
    """The same view of a storage that holds only that many samples. `locate` must find them."""
    place = locate(shard, view)
    assert place is not None
    period = shard.period // view.dtype.itemsize
    short = period // shard.samples * samples
    size, stride = list(view.size), list(view.stride)
    size[place.dim] = size[place.dim] // shard.samples * samples
    for dim, step in enumerate(stride):
        if dim != place.dim and step % period == 0:
            stride[dim] = step // period * short
    offset = view.offset // period * short + view.offset % period
    return View(tuple(size), tuple(stride), offset, view.dtype)
