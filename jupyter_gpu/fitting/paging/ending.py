"""Ends paging, so that no tensor is left without its data."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from jupyter_gpu.fitting.operators import is_for_a_subclass
from jupyter_gpu.fitting.paging.mode import PagingMode
from jupyter_gpu.fitting.paging.store import Page, Store, Tier
from jupyter_gpu.fitting.utils import graph, host, internals, modes, pytree
from jupyter_gpu.fitting.utils.errors import is_oom


def state_of(optimizer: Optimizer) -> list[Tensor]:
    tensors = pytree.tensors_in(list(getattr(optimizer, "state", {}).values()))
    return [tensor for tensor in tensors if type(tensor) is Tensor and host.is_array(tensor)]


def weights_of(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def state_fits(mode: PagingMode, optimizer: Optimizer) -> bool:
    """Whether all of it could come back and leave room for the gradients."""
    if not any(mode.store.on_host(tensor) is not None for tensor in state_of(optimizer)):
        return True
    mode.room.look_again()
    missing: Counter[torch.device] = Counter()
    for weight in weights_of(optimizer):
        missing[weight.device] += weight.nbytes * (weight.requires_grad and weight.grad is None)
    return all(
        size + mode.room.shortfall(d) <= 0 for d, size in missing.items() if d in mode.room.limits
    )


def move_state_to_host(store: Store, optimizer: Optimizer) -> list[tuple[Tensor, torch.device]]:
    """All of it that the host can take. Returns those tensors, with the devices that they left."""
    store.wait()
    moved = []
    for tensor in state_of(optimizer):
        page, device = store.find(internals.storage_of(tensor)), tensor.device
        if page is None or page.tier > Tier.DUE_STATE:
            continue
        if page.copy is not None or host.has_room(page.nbytes):
            moved.append((tensor, device))
            _rehome(store, tensor)
    return moved


def _rehome(store: Store, tensor: Tensor) -> None:
    values = store.on_host(tensor)
    with modes.inference(tensor.is_inference()):
        # A copy, since a pinned buffer is larger than the tensor and would be saved whole.
        tensor.data = host.copy(tensor if values is None else values)
    store.sweep()
    store.buffers.release()


def bring_back(mode: PagingMode) -> int:
    """Returns the bytes that found no room, whose tensors are ordinary host tensors from now on."""
    store = mode.store
    if fetch_all(mode, store.away.values()):
        return 0
    gc.collect()
    store.sweep()
    tensors = [x for x in gc.get_objects() if issubclass(type(x), Tensor) and host.is_array(x)]
    tensors = [tensor for tensor in tensors if not is_for_a_subclass((type(tensor),))]
    gradients = [x.grad for x in tensors if x.is_leaf and x.grad is not None]
    for tensor in filter(host.is_array, gradients):  # they have to be where their weights are
        if (page := store.find(internals.storage_of(tensor))) and page.copy is not None:
            _insist(mode, page)
    if fetch_all(mode, store.away.values()):
        return 0
    store.wait()
    stranded = sum(page.nbytes for page in store.away.values())
    bases = [base for x in tensors if (base := internals.base_of(x)) is not None]
    _save_graphs(store, tensors)
    for tensor in (*tensors, *bases, *gradients):
        if host.is_array(tensor) and (values := store.on_host(tensor)) is not None:
            store.buffers.forget(internals.storage_of(values))
            with modes.inference(tensor.is_inference()):
                tensor.data = values
    store.sweep()
    fetch_all(mode, store.away.values())  # what only C++ holds
    return stranded


def _insist(mode: PagingMode, page: Page) -> None:
    page.pins += 1
    with suppress(torch.OutOfMemoryError):
        mode.insist_on(page)


def fetch_all(mode: PagingMode, pages: Iterable[Page]) -> bool:
    """The smallest first, until one does not fit."""
    for page in sorted(pages, key=lambda page: page.nbytes):
        try:
            mode.store.fetch(page)
        except RuntimeError as error:
            if not is_oom(error):
                raise
            return False
    return True


def _save_graphs(store: Store, tensors: list[Tensor]) -> None:
    """What a graph has saved and is away stays on the host until a backward asks for it."""

    def pack(tensor: Tensor) -> Any:
        values = store.on_host(tensor) if host.is_array(tensor) else None
        if values is not None:
            store.buffers.forget(internals.storage_of(values))
        return (tensor.detach() if values is None else values), tensor.device

    for node in graph.walk(tensor.grad_fn for tensor in tensors):
        internals.replace_saved(node, pack, lambda kept: kept[0].to(kept[1]))
