"""Dropout in a recorded step: the plain cell's mask is drawn now, and kept as one bit an entry.

Drawing takes over twice the activation's size for a moment. Where a card lacks that, the mask is
drawn in pieces. CUDA's kernel goes through its entries in rounds, in each of which every thread
takes its next few numbers. So pieces of whole rounds, drawn in turn, give the very same mask.
"""

from __future__ import annotations

import functools
import math
from typing import Any, Protocol

import torch
from torch import Tensor

from jupyter_gpu.fitting.utils import cards, internals

aten = torch.ops.aten

_WORTH_PACKING = 1 << 10  # entries of a mask
_PER_THREAD = 16  # entries. A multiple of what a thread takes in one round, in any dtype
_MOST_PIECES = 32
_WITH_GAPS = 1.5  # times the bytes, since the free ones may not lie together
_WIDEST = 8  # entries that the kernel takes at a time
_TRIED_REST = 1 << 10  # entries

_pieces_agree: dict[tuple[torch.device, torch.dtype, int], bool] = {}


class Now(Protocol):
    """Runs an operator at once, on the whole batch."""

    def __call__(self, func: Any, /, *args: Any, **kwargs: Any) -> Any: ...


def dropout(now: Now, x: Tensor, rate: float, train: bool | None) -> Any:
    if train is False or not 0 < rate < 1 or not internals.fills_its_storage(x):
        return NotImplemented
    if piece := _piece_for(now, x):
        sizes = [min(piece, x.numel() - start) for start in range(0, x.numel(), piece)]
        bits = _bits(now, x.device)
        parts = [_packed(now, _padded(now, _draw(now, x, size, rate)), bits) for size in sizes]
        mask = _unpacked(now(aten.cat.default, parts), bits, like=x)
    else:
        mask = _compact(now, now(aten.native_dropout.default, _blank(now, x), rate, train)[1])
    return aten.native_dropout_backward(x, mask, 1 / (1 - rate)), mask


def bernoulli(now: Now, x: Tensor, chance: float = 0.5, *, generator: Any = None) -> Any:
    """Dropout, where it is not one kernel."""
    if not internals.fills_its_storage(x):
        return NotImplemented
    drawn = now(aten.bernoulli_.float, _blank(now, x), chance, generator=generator)
    return x.copy_(_compact(now, now(aten.ne.Scalar, drawn, 0)))


def _piece_for(now: Now, x: Tensor) -> int | None:
    """The entries to draw at a time. None for all at once."""
    # With an odd number of entries the kernel follows the dimensions, and not the memory.
    if not x.is_cuda or (x.numel() % 2 and not x.is_contiguous()):
        return None
    granule = _granule(x.device)
    needed = x.numel() * (2 * x.itemsize + 1)  # the operand, the result and the mask
    if x.numel() < 2 * granule or _WITH_GAPS * needed < cards.unallocated(x.device):
        return None
    kind = x.device, x.dtype, x.numel() % _WIDEST
    if kind not in _pieces_agree:
        _pieces_agree[kind] = _try_pieces(now, x, granule)
    if not _pieces_agree[kind]:
        return None
    return granule * math.ceil(x.numel() / _MOST_PIECES / granule)


@functools.cache
def _granule(card: torch.device) -> int:
    """Entries that make whole rounds."""
    properties = torch.cuda.get_device_properties(card)
    threads: int = properties.multi_processor_count * properties.max_threads_per_multi_processor
    return threads * _PER_THREAD


def _try_pieces(now: Now, like: Tensor, granule: int) -> bool:
    """Whether this card's kernel does give one mask either way. Nothing documents that it does."""
    generator = torch.cuda.default_generators[like.device.index]
    # Unlike setting its state, swapping it leaves the seed of cuDNN's RNNs alone.
    own = generator.graphsafe_get_state()
    for_whole, for_pieces = generator.clone_state(), generator.clone_state()
    rest = _TRIED_REST + like.numel() % _WIDEST
    try:
        generator.graphsafe_set_state(for_whole)
        whole = _draw(now, like, granule + rest, 0.5)
        generator.graphsafe_set_state(for_pieces)
        pieces = [_draw(now, like, size, 0.5) for size in (granule, rest)]
    finally:
        generator.graphsafe_set_state(own)
    ends_alike = for_whole.get_offset() == for_pieces.get_offset()
    return ends_alike and bool(now(aten.equal.default, whole, now(aten.cat.default, pieces)))


def _draw(now: Now, like: Tensor, size: int, rate: float) -> Tensor:
    """The next so many entries of a mask for `like`."""
    # The kernel takes as many entries at a time as divide both their number and their address.
    # So a piece that would allow more than the whole does starts at an address that does not.
    is_alike = size % _WIDEST == like.numel() % _WIDEST
    skipped = 0 if is_alike else math.gcd(like.numel(), _WIDEST)
    blank = now(aten.empty.memory_format, [skipped + size], dtype=like.dtype, device=like.device)
    blank = now(aten.slice.Tensor, blank, 0, skipped)
    mask: Tensor = now(aten.native_dropout.default, blank, rate, True)[1]
    return mask


def _padded(now: Now, mask: Tensor) -> Tensor:
    """To whole bytes."""
    lacking = -len(mask) % 8
    return now(aten.constant_pad_nd.default, mask, [0, lacking]) if lacking else mask


def _blank(now: Now, like: Tensor) -> Tensor:
    options = {"dtype": like.dtype, "device": like.device}
    blank: Tensor = now(aten.empty_strided.default, like.shape, like.stride(), **options)
    return blank


def _compact(now: Now, mask: Tensor) -> Tensor:
    """The same mask, pending, of which one bit for each entry is kept until a pass needs it."""
    if mask.numel() % 8 or mask.numel() < _WORTH_PACKING:
        return mask
    bits = _bits(now, mask.device)
    return _unpacked(_packed(now, mask, bits), bits, like=mask)


def _packed(now: Now, mask: Tensor, bits: Tensor) -> Tensor:
    """Eight entries in each byte. It overwrites the mask."""
    rows = mask.as_strided((mask.numel() // 8, 8), (8, 1)).view(torch.uint8)
    rows = now(aten.mul_.Tensor, rows, bits)
    packed: Tensor = now(aten.sum.dim_IntList, rows, [1], True, dtype=torch.uint8)
    return packed


def _unpacked(packed: Tensor, bits: Tensor, like: Tensor) -> Tensor:
    return (packed & bits).ne(0).as_strided(like.shape, like.stride())


def _bits(now: Now, device: torch.device) -> Tensor:
    places = now(aten.arange.default, 8, dtype=torch.uint8, device=device)
    bits: Tensor = now(aten.pow.Scalar, 2, places)
    return bits
