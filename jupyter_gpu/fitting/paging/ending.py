"""Ends paging, so that no tensor is left without its data.

None of it depends on new memory, on the device or on the host. What is away and finds no room on
the device becomes a host tensor on the very storage that holds its copy.
"""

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
from jupyter_gpu.fitting.paging.optimizers import state_of, weights_of
from jupyter_gpu.fitting.paging.store import STATE, WEIGHTS, Page, Store, Tier
from jupyter_gpu.fitting.utils import graph, heap, host, internals, modes
from jupyter_gpu.fitting.utils.errors import FitbatchError, is_oom


def has_to_go_on(mode: PagingMode) -> bool:
    """Brings weights back, and what is on a borrowed card. True if that has found no room.

    A model on the CPU would be of no use to later cells, so its weights go on being paged.
    """
    store = mode.store
    store.sweep()
    if mode.weights.may_move and any(page.tier is Tier.MADE for page in store.away.values()):
        for tensor in heap.arrays():  # such as the weights of a copy, which nothing has used yet
            if isinstance(tensor, torch.nn.Parameter):
                mode.books.page_of(tensor)
    mode.weights.retire_all()
    try:
        if not _could_fetch_weights(mode):
            return True
    except FitbatchError:  # a file has changed, which whoever reads that weight is told
        return True
    for page in list(store.pages.values()):  # what follows must not send them away again
        if page.tier in WEIGHTS:
            store.fix(page)
    store.places.stop_borrowing()
    return False


def _could_fetch_weights(mode: PagingMode) -> bool:
    """Optimizer state makes room for them, unless it would go to the borrowed card."""
    store = mode.store
    away = [page for page in store.away.values() if _cannot_be_left(store, page)]
    if away:
        store.ahead.drop_all()
        mode.room.look_again()
    for card in {page.device for page in away}:
        lacking = sum(page.size for page in away if page.device == card) - mode.room.free(card)
        of_state = store.movable(card, Tier.DUE_STATE, first=Tier.IDLE_STATE)
        if lacking > (0 if store.places.borrowed else sum(page.size for page in of_state)):
            return False
        store.evict(card, lacking, Tier.DUE_STATE, first=Tier.IDLE_STATE)
    return fetch_all(mode, away)


def _cannot_be_left(store: Store, page: Page) -> bool:
    """As a host tensor. A file may be overwritten, and a borrowed card has to be given back."""
    assert page.copy is not None
    return page.tier in WEIGHTS or page.copy.is_cuda or store.places.files.has(page.copy)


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
    """What is away, and as much of the rest as the host can take, to leave room for a plain step.

    Returns those tensors, with the devices that they left.
    """
    store.buffers.release_spare()
    moved = []
    for tensor in state_of(optimizer):
        page = store.find(internals.storage_of(tensor))
        if page is not None and page.tier in STATE:
            store.send_pageable(page)
            if page.copy is not None:
                moved.append((tensor, tensor.device))
    _leave_on_host(store, [tensor for tensor, _ in moved])
    return moved


def _leave_on_host(store: Store, tensors: Iterable[Tensor]) -> None:
    """Makes host tensors of those that are away."""
    store.wait()
    for tensor in tensors:
        with modes.inference(tensor.is_inference()):
            if (values := store.on_host(tensor)) is not None:
                tensor.data = values
    store.sweep()


def bring_back(mode: PagingMode) -> int:
    """Returns the bytes that found no room, whose tensors are ordinary host tensors from now on."""
    store = mode.store
    if fetch_all(mode, store.away.values()):
        return 0
    gc.collect()
    store.sweep()
    tensors = [tensor for tensor in heap.arrays() if not is_for_a_subclass((type(tensor),))]
    gradients = heap.arrays(map(graph.gradient_of, tensors))
    for tensor in gradients:  # they have to be where their weights are
        if page := store.find(internals.storage_of(tensor)):
            _insist(mode, page)
    if fetch_all(mode, store.away.values()):
        return 0
    bases = heap.arrays(map(internals.base_of, tensors))
    stranded = 0
    while True:
        away = _bytes_away(store)
        store.wait()
        _save_graphs(store, tensors)
        _leave_on_host(store, (*tensors, *bases, *gradients))
        stranded += away - _bytes_away(store)  # a page goes once its tensors are host tensors
        # What is still away has a holder in C++, which cannot be given a host tensor. So it has to
        # come back, even if others leave for it. Each is pinned for that, and so tried only once.
        unreachable = [page for page in store.away.values() if not page.pins]
        if not unreachable:
            return stranded
        for page in unreachable:
            _insist(mode, page)


def _bytes_away(store: Store) -> int:
    return sum(page.nbytes for page in store.away.values())


def _insist(mode: PagingMode, page: Page) -> None:
    """It stays pinned, so that it is asked for only once."""
    page.pins += 1
    with suppress(torch.OutOfMemoryError), host.using_the_reserve():
        mode.retries.insist_on(page)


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
        return store.on_host(tensor), tensor.device

    def is_away(tensor: Tensor) -> bool:
        return host.is_array(tensor) and store.on_host(tensor) is not None

    for node in graph.walk(map(graph.node_of, tensors)):
        internals.replace_saved(node, pack, lambda kept: kept[0].to(kept[1]), is_away)
