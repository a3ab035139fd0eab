"""Which storages are pages, and what the operators have made and lacked."""

from __future__ import annotations

import threading
from collections.abc import Hashable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor

from jupyter_gpu.fitting.operators import (
    Operator,
    is_for_a_subclass,
    results_in,
)
from jupyter_gpu.fitting.paging.room import Room
from jupyter_gpu.fitting.paging.store import WEIGHTS, Page, Store, Tier
from jupyter_gpu.fitting.paging.weights import Weights
from jupyter_gpu.fitting.utils import cards, host, internals

_CPU = torch.device("cpu")
_RNG_STATE = 1 << 13  # bytes at most


class Above(Protocol):
    """What sees each operator before the pager does, and may put it off."""

    @property
    def can_take_over(self) -> bool:
        """Whether it has a better way than tiles for an operator that is too large."""

    def dispatch(self, func: Any, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any: ...
    def is_empty(self, storage: torch.UntypedStorage) -> bool: ...
    def expose(self, tensors: Iterable[Tensor], may_write: bool) -> None: ...
    def around_function(
        self, kind: type, is_backward: bool, scope: AbstractContextManager[None]
    ) -> AbstractContextManager[None]: ...


class _Pins(threading.local):
    """The pages that this thread has pinned."""

    operator: list[Page] | None = None  # for the one that is running
    scope: list[Page] | None = None  # for native code
    saving: list[Page] | None = None  # for `torch.save`
    serves_a_kernel = False  # whether a kernel has started the thread, with its operands pinned


class Books:
    """Threads share them, and keep them under `lock`."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.store = Store()
        self.room = Room(self.store)
        self.weights = Weights(self.store, self.room)
        self.local = _Pins()
        self.above: Above | None = None
        self.adopts_older = True
        self.is_in_a_step = False  # or else a model may be loading
        self.shortfall = 0  # the most bytes that have been lacking, since that was last reset
        self.was_short = False  # since that was last reset, counting the pages that are away
        self.peak = 0  # of the bytes that were made under the mode, since that was last reset
        self.recent_peak = 0  # the same, within one model call

    def page_of(self, tensor: Tensor, tier: Tier = Tier.OLDER, made: bool = False) -> Page | None:
        """Its storage's page, which is added to that tier if there is none yet."""
        if (tensor.is_cpu and self.is_the_host(_CPU)) or not host.is_array(tensor):
            return None
        if type(tensor) is not Tensor and is_for_a_subclass((type(tensor),)):
            return None
        storage = internals.storage_of(tensor)
        page = self.store.find(storage)
        if page is None:
            if internals.is_zero_tensor(tensor) or (self.above and self.above.is_empty(storage)):
                return None
            # A generator reads its state past the dispatcher.
            if tensor.is_cpu and tensor.dtype is torch.uint8 and storage.nbytes() <= _RNG_STATE:
                tier = Tier.FIXED
            page = self.store.add(storage, tier if made or self.adopts_older else Tier.FIXED, made)
        is_weight = type(tensor) is not Tensor and isinstance(tensor, torch.nn.Parameter)
        if is_weight and page.tier not in WEIGHTS and not self.weights.take(page):
            self.store.fix(page)
        return page

    def is_the_host(self, device: torch.device) -> bool:
        """Until CUDA starts, the CPU's tensors are the ones to page."""
        return device == _CPU and torch.cuda.is_initialized() and _CPU not in self.room.limits

    def unpin(self, pages: list[Page]) -> None:
        """Empties the list."""
        with self.lock if pages else nullcontext():
            while pages:
                pages.pop().pins -= 1

    def forbid_older(self) -> None:
        self.adopts_older = False
        self.weights.may_move &= any(self.store.weights_gone.values())  # then it is too late
        for page in list(self.store.pages.values()):
            if page.tier is Tier.OLDER or (page.tier in WEIGHTS and not self.weights.may_move):
                self.store.fix(page)

    def note(
        self,
        operator: Operator,
        operands: list[Tensor],
        pages: list[Page],
        result: Any,
        key: Hashable | None,
    ) -> int:
        """Keeps the books after an operator. Returns the bytes that it added."""
        store, results, made = self.store, results_in(result), 0
        # A collective goes on after it has returned, and a sparse tensor hides its storages.
        unseen = "c10d" in operator.name or not all(
            x.is_meta or host.is_array(x) for x in operands + results
        )
        unseen = unseen or (bool(pages) and cards.is_capturing())
        with self.lock:
            for page in pages:
                if (
                    operator.writes
                    and page.copy is None
                    and (storage := page.storage()) is not None
                ):
                    store.measure(page, storage.nbytes())
                if unseen:
                    store.fix(page)
                else:
                    store.place(page, Tier.IDLE_STATE if page.tier is Tier.DUE_STATE else page.tier)
            for tensor in results:
                new = self.page_of(tensor, Tier.FIXED if unseen else Tier.MADE, made=True)
                if new and new not in pages:
                    if operator.name == "_to_copy" and tensor.device != operands[0].device:
                        self._note_move(new, operands[0])
                    made += new.size
                    self.count(new.device)
                    if (scope := self.local.scope) is not None:
                        new.pins += 1
                        scope.append(new)
            self.room.made(key, made)
        return made

    def _note_move(self, page: Page, source: Tensor) -> None:
        if self.weights.may_move and source.is_cpu and page.device.type == "cuda":
            page.was_loaded = not self.is_in_a_step
            if page.was_loaded and page.nbytes == source.nbytes:
                page.origin = self.store.places.files.origin_of(source)
        if isinstance(source, torch.nn.Parameter) and not self.weights.take(page):
            self.store.fix(page)

    def count(self, device: torch.device) -> None:
        """Towards the peaks, once a page has been added there."""
        made = self.store.held[device] - self.store.older[device]
        self.peak = max(self.peak, made)
        self.recent_peak = max(self.recent_peak, made)

    def lacked(self, size: int) -> None:
        if size > 0:
            self.shortfall = max(self.shortfall, size)
            self.was_short = True
