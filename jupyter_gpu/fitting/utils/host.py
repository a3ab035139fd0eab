"""Copies of tensors in host memory."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jupyter_gpu import ram
from jupyter_gpu.fitting.utils import internals, modes
from jupyter_gpu.fitting.utils.errors import mark_unrecoverable
from jupyter_gpu.patching import Replaced
from jupyter_gpu.units import format_bytes

_RESERVE = 1 << 29
_WORTH_CHECKING = 1 << 24
_FROM_THE_RESERVE = 1 << 20  # so that a host that paging has filled can still take a snapshot
_WORTH_MOVING = 1 << 10

_unchecked = 0


def is_dense(tensor: Tensor) -> bool:
    """Whether it is an ordinary array with memory behind it."""
    return type(tensor) in (Tensor, torch.nn.Parameter) and is_array(tensor)


def is_array(tensor: Tensor) -> bool:
    """The same, whatever its class."""
    odd = tensor.is_nested or tensor.is_meta or tensor.is_quantized
    return tensor.layout is torch.strided and not odd


def has_room(size: int) -> bool:
    """Past the limit the kernel is killed without a word, so a reserve stays free.

    Asking takes as long as a small operator, so small amounts are added up between two looks.
    """
    global _unchecked
    _unchecked += size
    if _unchecked < _WORTH_CHECKING:
        return True
    fits = size + _RESERVE < ram.available()
    _unchecked = 0 if fits else _WORTH_CHECKING
    return fits


def has_room_after_a_trim(size: int) -> bool:
    """Like `has_room`, for a caller that would give up without it."""
    if has_room(size):
        return True
    ram.give_back_freed()
    return has_room(size)


def reserve() -> int:
    return _RESERVE


def using_the_reserve() -> Replaced:
    """For an exchange between host and device, which gives back what it takes."""
    return Replaced([(globals(), "_RESERVE", 0)])


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """NumPy owns the memory, so no limit on PyTorch's allocators counts it."""
    size = torch.Size(shape).numel() * dtype.itemsize
    if size > _FROM_THE_RESERVE and not has_room_after_a_trim(size):
        free = format_bytes(ram.available())
        raise mark_unrecoverable(
            None,
            f"another {format_bytes(size)} would have to go to host memory, which has {free} free. "
            "Use smaller inputs, or close other programs.",
        )
    if not size:
        return torch.empty(tuple(shape), dtype=dtype, device="cpu")
    return torch.from_numpy(np.empty(size, np.uint8)).view(dtype).view(tuple(shape))


def copy(tensor: Tensor) -> Tensor:
    return empty(tensor.shape, tensor.dtype).copy_(tensor.detach())


def overwrite(tensor: Tensor, values: Tensor) -> None:
    """Writes without raising the version, so graphs that saved the tensor stay usable."""
    with modes.inference(tensor.is_inference()):
        tensor.data.copy_(values.detach())


def overlaps(tensor: Tensor) -> bool:
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < reach:
            return True
        reach += stride * (size - 1)
    return False


def is_weight(tensor: Tensor) -> bool:
    base = internals.base_of(tensor)
    return isinstance(tensor if base is None else base, torch.nn.Parameter)


def is_worth_moving(saved: Tensor) -> bool:
    """For a tensor that autograd has saved."""
    if not is_array(saved) or internals.has_own_dispatch(saved):
        return False
    return saved.nbytes >= _WORTH_MOVING and not (is_weight(saved) or overlaps(saved))


def are_mostly_wide(weights: Sequence[Tensor]) -> bool:
    """Whether 16 bits would save much, since most of the bytes are in entries of 32 or more."""
    wide = [weight for weight in weights if weight.is_floating_point() and weight.itemsize > 2]
    return 2 * sum(map(_bytes, wide)) > sum(map(_bytes, weights))


def _bytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.itemsize


def counted_bytes(tensor: Tensor) -> int:
    """A slice of a data set counts for itself, not for the whole set."""
    return min(tensor.nbytes, internals.storage_of(tensor).nbytes() or tensor.nbytes)


class Offloaded:
    """A tensor's values on the host, and what it takes to bring it back."""

    def __init__(self, tensor: Tensor) -> None:
        self._values, self._strides, self._device = copy(tensor), tensor.stride(), tensor.device

    def fetch(self) -> Tensor:
        values = self._values
        return torch.empty_strided(
            values.shape, self._strides, dtype=values.dtype, device=self._device
        ).copy_(values)


def as_bytes(storage: torch.UntypedStorage, device: torch.device) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)


class OffloadSaved(torch.autograd.graph.saved_tensors_hooks):
    """Within it, what autograd saves for the backward goes to host memory."""

    def __init__(self) -> None:
        last: list[Any] = [None, lambda: None]  # one layer's output is often the next one's input

        def pack(tensor: Tensor) -> Tensor | Offloaded:
            if not is_worth_moving(tensor):
                return tensor.detach()
            with internals.as_plain_tensors():  # a subclass that only carries metadata
                tensor = tensor if type(tensor) is Tensor else tensor.as_subclass(Tensor)
            key = weakref.ref(internals.storage_of(tensor)), tensor.storage_offset(), tensor.shape
            name = (*key, tensor.stride(), tensor.dtype, internals.version(tensor))
            offloaded = (last[1]() if last[0] == name else None) or Offloaded(tensor)
            last[:] = name, weakref.ref(offloaded)
            return offloaded

        super().__init__(pack, lambda kept: kept.fetch() if isinstance(kept, Offloaded) else kept)
