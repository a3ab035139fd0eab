"""Moves a model to the card wholly, or not at all."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from jupyter_gpu.fitting.paging import Pager
from jupyter_gpu.fitting.report import weights
from jupyter_gpu.fitting.utils import errors, heap, host, internals

_WORTH_CHECKING = 1 << 24  # bytes


def to_the_card(
    pager: Pager, model: nn.Module, dtype: torch.dtype | None, card: Any, move: Callable[[], Any]
) -> Any:
    """`move` is the call of `to` or `cuda`, which names that card and that dtype."""
    tensors = heap.arrays(_tensors_of(model))
    if not (tensors and all(tensor.is_cpu for tensor in tensors)):
        return move()
    keeps_dtypes = all(_dtype_after(x, dtype) is x.dtype for x in tensors)
    size = sum(x.numel() * _dtype_after(x, dtype).itemsize for x in tensors)
    # RAM that the model has now comes free, and its file can stand in for what is not cast.
    reused = (x for x in tensors if keeps_dtypes or internals.storage_of(x).resizable())
    check_room(pager, model, card, size, sum(x.nbytes for x in reused))
    try:
        return move()
    except torch.OutOfMemoryError:
        if keeps_dtypes:
            with host.using_the_reserve():
                nn.Module.cpu(model)
        raise


def check_room(pager: Pager, model: nn.Module, card: Any, size: int, reused: int = 0) -> None:
    """Refuses `size` bytes of weights if all places together cannot hold them.

    `reused` is the bytes of host memory that the model has now, and that will serve as a place.
    """
    if size <= _WORTH_CHECKING:
        return
    device = torch.empty(0, device=card).device  # with the current card's index
    rooms = pager.room_for_weights(device)
    if size > sum(rooms.values()) + reused:
        pager.release_host_memory()
        rooms = pager.room_for_weights(device)
    rooms["in host memory"] += reused
    if size > sum(rooms.values()):
        reason = weights.fit_nowhere(model, size, rooms)
        raise errors.mark_unrecoverable(errors.foreseen(size), reason)


def _tensors_of(model: nn.Module) -> itertools.chain[Tensor]:
    return itertools.chain(model.parameters(), model.buffers())


def _dtype_after(tensor: Tensor, dtype: torch.dtype | None) -> torch.dtype:
    return dtype if dtype and tensor.is_floating_point() else tensor.dtype
