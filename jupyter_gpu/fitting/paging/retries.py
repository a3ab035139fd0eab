"""Brings an operator's operands to the card, makes room for it, and runs it again after an OOM."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from jupyter_gpu.fitting.operators import (
    Operator,
    bytes_of_results,
    device_of,
    results_in,
)
from jupyter_gpu.fitting.paging import extensions
from jupyter_gpu.fitting.paging.books import Books
from jupyter_gpu.fitting.paging.compaction import compact
from jupyter_gpu.fitting.paging.foresight import look_ahead
from jupyter_gpu.fitting.paging.headroom import Headroom
from jupyter_gpu.fitting.paging.room import key_of
from jupyter_gpu.fitting.paging.starts import Start
from jupyter_gpu.fitting.paging.store import WEIGHTS, Page, Tier
from jupyter_gpu.fitting.paging.tiles import Oversized
from jupyter_gpu.fitting.utils import cards, errors, internals
from jupyter_gpu.fitting.utils.errors import Figures, forget, is_oom

_ADD = torch.ops.aten.add.Tensor
_CPU = torch.device("cpu")
_MOST_FAILURES = 32  # by which everything has been asked to leave
_SHARE_FOR_MARGIN = 1 / 8  # of what is on the card, up to which the margin doubles
_LARGE = 1 << 20  # bytes, beside which asking the allocator takes little time


class Retries:
    """An operator runs outside the books' lock, unless it is oversized."""

    def __init__(self, books: Books, on_oom: Callable[[BaseException], bool]) -> None:
        """`on_oom` hears of each, and returns whether it has freed memory."""
        self.on_oom = on_oom
        self.evicts = True  # or else it stands by, and an operator that does not fit raises
        self.headroom = Headroom(books.store, books.lock)
        self._books = books
        self._lock = books.lock
        self._store = books.store
        self._room = books.room
        self._weights = books.weights
        self._last_was_a_product = False

    def run(
        self,
        func: Any,
        operator: Operator,
        args: Any,
        kwargs: dict[str, Any],
        operands: list[Tensor],
        pages: list[Page],
    ) -> Any:
        """Sends pages away and runs the operator, as often as it takes."""
        room, key, failures = self._room, None, 0
        need = 0  # the bytes to make room for
        free = 0  # those that were free when it last failed
        needed = 0  # those, and the ones that it then asked for
        device = pages[0].device if pages and "device" not in kwargs else None
        device = device or device_of(operator.bind(args, kwargs))
        takes_room = not operator.writes
        # As in `cpu()`, where only the operands need room.
        if pages and self._books.is_the_host(device):
            device, takes_room = pages[0].device, False
        start = Start(operator, args, kwargs, device) if Start.matters(operator) else None
        runs_once = bool(operator.writes) and extensions.is_an_extensions(operator)
        first: Any = None  # the first OOM
        # Under any mode, autograd adds gradients up out of place, and so does `linear` its bias.
        is_a_copy = func is _ADD and (self._last_was_a_product or internals.in_backward())
        self._last_was_a_product = operator.is_a_product
        if device in room.limits:
            key = key_of(func, args, kwargs, operands)
            need = room.need(key, lambda: _bytes(func, operator, args, kwargs)) if takes_room else 0
        # Even while it stands by, weights that are idle or streamed give way.
        may_evict = self.evicts or (self._store.has_sent and self._store.has_weights_to_spare())
        if not (may_evict or any(page.copy is not None for page in pages)):
            if device in room.limits and need > room.free(device):
                raise errors.foreseen(need)
            if self._store.has_sent:
                self._store.follow_stream(device)
            result = func(*args, **kwargs)
            self._books.note(operator, operands, pages, result, None)
            return result
        while True:
            has_begun = False  # or else it is an operand or a copy that has found no room
            try:
                if (room.limits or self._store.away) and not self.bring(pages, device, need, key):
                    with suppress(NotImplementedError):
                        given = operator.bind(args, kwargs)
                        result = self._run_oversized(func, given, pages, key, is_a_copy)
                        forget(first)
                        return result
                    self.bring(pages, device, insist=True)  # only the allocator can tell for sure
                if self._store.away and device.type == "cuda" and device in room.limits:
                    with self._lock:
                        spare = need + room.margin(device, key)
                        look_ahead(self._store, room, self._weights, device, spare, pages)
                if start:
                    start.keep()
                has_begun = True
                result = self._run_once(func, args, kwargs) if runs_once else func(*args, **kwargs)
            except RuntimeError as error:
                if not is_oom(error) or self._books.is_the_host(device):
                    raise
                if is_a_copy:
                    errors.tag(error, "ours")
                has_freed = self.on_oom(error)
                first, failures, figures = first or error, failures + 1, Figures.of(error)
                if has_begun and (runs_once or _writes_to_several(operator, args)):
                    raise errors.half_done(error, operator.name) from None
                if start:
                    start.restore()
                if errors.is_the_drivers(error) and self.headroom.make_way(device, failures):
                    continue
                asked = figures.requested or need or 1
                # It may also have been somebody else's memory, for a moment.
                if has_freed or (failures == 1 and (figures.free or 0) >= asked):
                    continue
                key = key_of(func, args, kwargs, operands)
                with self._lock:
                    self.headroom.keep(device)
                    free = room.ran_out(device, figures)
                    self._weights.review(device)
                    need = max(2 * need * (failures > 1), need, free + asked)
                    if any(page.tier in WEIGHTS and page.copy is not None for page in pages):
                        room.found_gaps(device, free)  # which tells nothing of the operator
                    else:
                        needed = free + asked
                        room.failed(key, needed if free >= asked else asked, free >= asked)
                    if self._store.evict(device, need - room.free(device)):
                        continue
                    if not self._last_resort(device, asked):
                        break
                    room.look_again()
            else:
                made = self._books.note(operator, operands, pages, result, key)
                if needed and free >= made:  # so it takes a workspace, or found only gaps
                    room.failed(key, needed, has_gaps=True)
                    room.margins[device] = max(room.margins[device], needed - made)
                if device in room.limits:
                    own = made if is_a_copy else 0
                    self._books.lacked(max(room.shortfall(device) - own, needed > 0 and not own))
                forget(first)
                return result
        given = operator.bind(args, kwargs)
        with suppress(NotImplementedError):
            result = self._run_oversized(func, given, pages, key, is_a_copy)
            forget(first)
            return result
        raise errors.too_large(first, func, given, self._store.host_is_full)

    def _run_once(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """An extension's kernel. What it makes stays until its end, since it has the addresses."""
        pins = list[Page]()

        def run_and_pin(*call: Any) -> Any:
            result = self._within_a_kernel(*call)
            with self._lock:
                for tensor in results_in(result):
                    if page := self._books.page_of(tensor, Tier.MADE, made=True):
                        pins.append(page)
                        page.pins += 1
            return result

        try:
            return extensions.run_through(run_and_pin, func, args, kwargs)
        finally:
            self._books.unpin(pins)

    def _within_a_kernel(self, func: Any, operator: Operator, args: Any, kwargs: Any) -> Any:
        """For an operator that an extension's kernel calls."""
        if _writes_to_several(operator, args):
            return func(*args, **kwargs)
        device = device_of(operator.bind(args, kwargs))
        start = Start(operator, args, kwargs, device) if Start.matters(operator) else None

        def attempt() -> Any:
            if start:
                start.restore()
                start.keep()
            return func(*args, **kwargs)

        return self.call(attempt, device)

    def call(
        self,
        allocate: Callable[[], Any],
        card: torch.device | None = None,
        is_on: Callable[[], bool] = lambda: True,
    ) -> Any:
        """For code that is safe to repeat, and whose results are no pages yet."""
        failures = 0
        while True:
            try:
                return allocate()
            except torch.OutOfMemoryError as error:
                # An operator's OOM has been through `run`, which found no way.
                if errors.operator_in(error) or not is_on():
                    raise
                failures += 1
                if not self.make_room(error, failures, card):
                    raise

    def _last_resort(self, device: torch.device, size: int) -> bool:
        """When nothing more can leave. Returns whether there is more room all the same."""
        if self.headroom.give_up() or compact(self._store, device, size):
            return True
        above = self._books.above
        return not (above and above.can_take_over) and self._weights.stream(device, size)

    def make_room(
        self, error: BaseException, failures: int, card: torch.device | None = None
    ) -> bool:
        """After that many OOMs of one request that no operator made. Whether to try it again."""
        self.on_oom(error)
        figures = Figures.of(error)
        card = cards.current() if card is None or card.index is None else card
        store, room = self._store, self._room
        with internals.no_modes(), self._lock:
            store.sweep()
            if errors.is_the_drivers(error) and self.headroom.make_way(card, failures):
                return True
            if failures > _MOST_FAILURES:
                return False
            asked = figures.requested or 1
            room.ran_out(card, figures)
            self._weights.review(card)
            self._books.lacked(max(room.shortfall(card), 0) + asked)
            # The next such request should find its room. There may be hundreds, as in `torch.load`.
            doubled = min(2 * room.margins[card], int(_SHARE_FOR_MARGIN * store.resident(card)))
            room.margins[card] = max(room.margins[card], doubled, asked)
            # More after each failure, since what came free may have been gaps.
            wanted = (asked + room.margins[card]) << (failures - 1)
            if store.evict(card, wanted):
                return True
            if store.host_is_full:
                errors.tag(error, "host")
            return self._last_resort(card, asked)

    def bring(
        self,
        pages: list[Page],
        device: torch.device,
        need: int = 0,
        key: Hashable = None,
        insist: bool = False,
    ) -> bool:
        """Fetches these pinned pages, with room for `need` more. False if that should not fit."""
        store, room = self._store, self._room
        with self._lock:
            if store.has_sent:
                store.follow_stream(device)
            away = [page for page in dict.fromkeys(pages) if page.copy is not None]
            if device in room.limits:
                need += sum(store.need_of(page) for page in away if page.device == device)
                if need >= _LARGE or room.drifts:
                    room.recount(device)
                store.evict(device, need + room.margin(device, key) - room.free(device), Tier.MADE)
                if need > room.free(device):
                    store.evict(device, need - room.free(device))
                if need > max(room.free(device), 0) and not insist:
                    return False
            for page in away:
                store.fetch(page) if page.device == device else self.insist_on(page)
        return True

    def insist_on(self, page: Page) -> None:
        """Fetches a pinned page outside any operator, or raises the OOM."""
        while page.copy is not None:
            try:
                self.bring([page], page.device, insist=True)
            except RuntimeError as error:
                if not is_oom(error):
                    raise
                self.on_oom(error)
                self._room.ran_out(page.device, Figures.of(error))
                if self._store.evict(page.device, page.size):
                    continue
                if not self._last_resort(page.device, page.size):
                    raise

    def _run_oversized(
        self, func: Any, given: dict[str, Any], pages: list[Page], key: Hashable, is_a_copy: bool
    ) -> Any:
        """Raises NotImplementedError if there is no way."""
        if self._books.above and self._books.above.can_take_over and not is_a_copy:
            raise NotImplementedError
        store, room, card = self._store, self._room, device_of(given)
        card = pages[0].device if pages and card == _CPU else card
        with self._lock:
            if not store.host_is_full:
                for page in pages:
                    page.pins -= 1
                try:
                    store.evict(card, math.inf)
                finally:
                    for page in pages:
                        page.pins += 1
            free = room.free(card) if card in room.limits else 0
            is_loading = (
                self._weights.may_move and card.type == "cuda" and not self._books.is_in_a_step
            )
            try:
                oversized = Oversized(store, func, given, room.need(key, lambda: 0), is_loading)
                result = oversized.run(free, self.on_oom)
                room.made(key, oversized.need)
            except RuntimeError as error:
                if is_oom(error):
                    raise NotImplementedError from None
                raise
            for tensor in results_in(result):
                self._books.page_of(tensor, Tier.MADE, made=True)
            self._books.count(card)
            if not is_a_copy:
                self._books.lacked(max(room.shortfall(card), 1) if card in room.limits else 1)
        return result


def _writes_to_several(operator: Operator, args: Any) -> bool:
    """One after the other, so that it cannot be run again."""
    return bool(operator.is_over_lists and operator.writes and len(args[0]) > 1)


def _bytes(func: Any, operator: Operator, args: Any, kwargs: dict[str, Any]) -> int | None:
    return bytes_of_results(func, operator.bind(args, kwargs))
