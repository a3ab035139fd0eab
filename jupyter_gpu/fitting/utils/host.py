"""Copies of tensors in host memory."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from jupyter_gpu.fitting.utils import internals, modes
from jupyter_gpu.fitting.utils.errors import mark_unrecoverable
from jupyter_gpu.patching import Undo
from jupyter_gpu.units import format_bytes

_SHARE_OF_FREE = 0.8
_WORTH_CHECKING = 1 << 20
_WORTH_MOVING = 1 << 10


def is_dense(tensor: Tensor) -> bool:
    """Whether it is an ordinary array with memory behind it."""
    return type(tensor) in (Tensor, torch.nn.Parameter) and is_array(tensor)


def is_array(tensor: Tensor) -> bool:
    """The same, whatever its class."""
    odd = tensor.is_nested or tensor.is_meta or tensor.is_quantized
    return tensor.layout is torch.strided and not odd


def has_room(size: int) -> bool:
    return size < _WORTH_CHECKING or size < psutil.virtual_memory().available * _SHARE_OF_FREE


def empty(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """NumPy owns the memory, so no limit on PyTorch's allocators counts it."""
    size = torch.Size(shape).numel() * dtype.itemsize
    if not has_room(size):
        free = format_bytes(psutil.virtual_memory().available)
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


def counted_bytes(tensor: Tensor) -> int:
    """A slice of a data set counts for itself, not for the whole set."""
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())


class Offloaded:
    """A tensor's values on the host, and what it takes to bring it back."""

    def __init__(self, tensor: Tensor) -> None:
        self._values, self._strides, self._device = copy(tensor), tensor.stride(), tensor.device

    def fetch(self) -> Tensor:
        values = self._values
        return torch.empty_strided(
            values.shape, self._strides, dtype=values.dtype, device=self._device
        ).copy_(values)


class OffloadedViews(Undo):
    """Within it, the tensors whose memory is over `least` bytes have it on the host instead."""

    def __init__(self, tensors: list[Tensor], least: int) -> None:
        super().__init__(self._bring_back)
        self._groups: dict[int, list[Tensor]] = {}
        self._away: list[tuple[list[Tensor], Tensor, torch.device]] = []
        bases = [base for tensor in tensors if (base := internals.base_of(tensor)) is not None]
        for tensor in filter(is_dense, tensors + bases):
            storage = tensor.untyped_storage()
            if storage.nbytes() > least and not is_weight(tensor):
                self._groups.setdefault(storage.data_ptr(), []).append(tensor)

    def __enter__(self) -> int:  # type: ignore[override]
        """Returns the bytes that came free."""
        super().__enter__()
        for views in self._groups.values():
            device, storage = views[0].device, weakref.ref(views[0].untyped_storage())
            offloaded = copy(as_bytes(views[0].untyped_storage(), device))
            self._away.append((views, offloaded, device))
            _move(views, offloaded)
            if (shared := storage()) is not None:  # with an alias that has to stay one
                _move(self._away.pop()[0], as_bytes(shared, device))
        return sum(offloaded.nbytes for _, offloaded, _ in self._away)

    def _bring_back(self) -> None:
        while self._away:
            views, offloaded, device = self._away[-1]
            _move(views, offloaded.to(device, copy=True))
            self._away.pop()
        self._groups.clear()


def as_bytes(storage: torch.UntypedStorage, device: torch.device) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=device).set_(storage)


def _move(views: list[Tensor], memory: Tensor) -> None:
    for view in views:
        view.data = memory.view(view.dtype).as_strided(
            view.shape, view.stride(), view.storage_offset()
        )


class OffloadSaved(torch.autograd.graph.saved_tensors_hooks):
    """Within it, what autograd saves for the backward goes to host memory."""

    def __init__(self) -> None:
        last: list[Any] = [None, lambda: None]  # one layer's output is often the next one's input

        def pack(tensor: Tensor) -> Tensor | Offloaded:
            if type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__ and not is_weight(
                tensor
            ):
                with internals.as_plain_tensors():  # a subclass that only carries metadata
                    tensor = tensor if type(tensor) is Tensor else tensor.as_subclass(Tensor)
            small = not is_dense(tensor) or tensor.nbytes < _WORTH_MOVING
            if small or is_weight(tensor) or overlaps(tensor):
                return tensor.detach()
            key = weakref.ref(tensor.untyped_storage()), tensor.storage_offset(), tensor.shape
            name = (*key, tensor.stride(), tensor.dtype, internals.version(tensor))
            offloaded = (last[1]() if last[0] == name else None) or Offloaded(tensor)
            last[:] = name, weakref.ref(offloaded)
            return offloaded

        super().__init__(pack, lambda kept: kept.fetch() if isinstance(kept, Offloaded) else kept)
