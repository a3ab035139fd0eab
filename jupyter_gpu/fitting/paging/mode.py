"""The dispatch mode that runs each operator with its operands on the device."""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from typing import Any, Protocol

import torch
from torch import Tensor

from jupyter_gpu.fitting.operators import (
    OPERATORS,
    Operator,
    bytes_of_results,
    device_of,
    flat_tensors,
    is_for_a_subclass,
    operator_of,
    results_in,
    view_without_data,
)
from jupyter_gpu.fitting.paging.compaction import compact
from jupyter_gpu.fitting.paging.foresight import look_ahead
from jupyter_gpu.fitting.paging.headroom import Headroom
from jupyter_gpu.fitting.paging.lists import one_at_a_time
from jupyter_gpu.fitting.paging.room import Room, key_of
from jupyter_gpu.fitting.paging.starts import Start
from jupyter_gpu.fitting.paging.store import WEIGHTS, Page, Store, Tier
from jupyter_gpu.fitting.paging.tiles import Oversized
from jupyter_gpu.fitting.paging.weights import Weights
from jupyter_gpu.fitting.utils import cards, errors, host, internals, pytree
from jupyter_gpu.fitting.utils.errors import Figures, forget, is_oom, mark_unrecoverable

_ADD = torch.ops.aten.add.Tensor
_TO_COPY = torch.ops.aten._to_copy.default
_CPU = torch.device("cpu")
_RNG_STATE = 1 << 13  # bytes at most
_LARGE = 1 << 20  # bytes, beside which asking the allocator takes little time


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
    serves_a_kernel = False  # whether a kernel has started the thread, with its operands pinned


class PagingMode(internals.DispatchMode):
    """Threads share it. Its books are kept under a lock. Only an oversized operator runs there."""

    supports_higher_order_operators = True

    def __init__(self, on_oom: Callable[[BaseException], bool]) -> None:
        super().__init__()
        self.store, self.lock, self.is_on = Store(), threading.RLock(), True
        self.room = Room(self.store)
        self.weights = Weights(self.store, self.room)
        self.is_in_a_step = False  # or else a model may be loading
        self.shortfall = 0  # the most bytes that have been lacking, since that was last reset
        self.headroom = Headroom(self.store, self.lock)
        self.adopts_older = self.evicts = True
        self.was_short = False  # since that was last reset, counting the pages that are away
        self.peak = 0  # of the bytes that were made under it, since that was last reset
        self.recent_peak = 0  # the same, within one model call
        self.local = _Pins()
        self.above: Above | None = None
        self.on_oom = on_oom
        # Within it, those tensors have their data. The doors set it.
        self.around_native_code: Callable[[list[Tensor]], AbstractContextManager[Any]] = nullcontext
        self._last_was_a_product = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Or else Dynamo would compile nothing under it."""
        return True

    @internals.hidden_from_the_compiler
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and is_for_a_subclass(types):
            return func(*args, **(kwargs or {})) if internals.is_symbolic() else NotImplemented
        kwargs, operator = kwargs or {}, OPERATORS.get(id(func))
        if operator is None and internals.is_higher_order(func):
            return self._run_higher_order(func, args, kwargs)
        operator = operator or operator_of(func)
        if args and type(args[0]) is not Tensor and internals.is_unwrapped_number(func, args[0]):
            args = internals.wrap_number(args[0]), *args[1:]
        with internals.no_torch_function():
            if not self.is_on:
                return func(*args, **kwargs)
            if operator.is_composite:
                return internals.decompose(self, func, args, kwargs)
            if self.above:
                return self.above.dispatch(func, operator, args, kwargs)
            return self.run(func, operator, args, kwargs)

    def run(self, func: Any, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        """One operator that is not composite, with this mode off."""
        if operator.is_view and not self.store.away and args and host.is_dense(args[0]):
            try:
                return func(*args, **kwargs)
            except RuntimeError:
                if not self.store.away:  # or else another thread has just sent it away
                    raise
        if operator.is_over_lists:
            return self._over_lists(func, operator, args, kwargs)
        return self._run(func, operator, args, kwargs)

    def _run_higher_order(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Such as `flex_attention`. What it calls passes no mode, so it is like a native kernel."""
        if not self.is_on or internals.is_symbolic():
            return func(*args, **kwargs)
        operands = list(pytree.tensors_in((args, kwargs)))
        with self.around_native_code(operands):
            while True:
                try:
                    result = func(*args, **kwargs)
                    break
                except torch.OutOfMemoryError as error:
                    if not self.make_room(error):
                        raise
        with self.lock:
            for tensor in pytree.tensors_in(result):
                self.page_of(tensor, Tier.MADE, made=True)
        return result

    def nbytes_of(self, storage: torch.UntypedStorage) -> int:
        """Also while it is away."""
        page = self.store.find(storage)
        return page.nbytes if page and page.copy is not None else storage.nbytes()

    def is_pinned(self, storage: torch.UntypedStorage) -> bool:
        """Whether its address is in use."""
        page = self.store.find(storage)
        return bool(page and page.pins)

    @property
    def is_in_a_kernel(self) -> bool:
        return self.local.operator is not None

    def unpin(self, pages: list[Page]) -> None:
        """Empties the list."""
        with self.lock if pages else nullcontext():
            while pages:
                pages.pop().pins -= 1

    @property
    def is_in_a_scope(self) -> bool:
        """Whether native code on this thread may be using the address of whatever is made."""
        return self.local.scope is not None

    def leave_scope(self) -> None:
        """Ends the innermost early, where it has turned out to be needless."""
        self.unpin(self.local.scope or [])
        self.local.scope = None

    def discard(self, storage: torch.UntypedStorage) -> bool:
        """Empties a storage that an operator has made, unless its address may be known."""
        with self.lock:
            page = self.store.find(storage)
            return bool(page and page.tier is Tier.MADE and self.store.discard(page))

    def move_into(self, empty: torch.UntypedStorage, source: torch.UntypedStorage) -> None:
        """Gives an empty storage the data of another, which nobody else uses."""
        with self.lock:
            store, page, nbytes = self.store, self.store.find(source), self.nbytes_of(source)
            if not (page and page.copy is not None) and internals.hand_over(empty, source):
                if page:
                    store.measure(page, 0)
                store.adopt(empty, nbytes, None)
                return
            while page is None or page.copy is None:
                try:
                    store.grow(empty, nbytes)
                except torch.OutOfMemoryError as error:
                    if page and page.tier is not Tier.FIXED:  # there is no room for it twice
                        store.send_pageable(page)
                    if not ((page and page.copy is not None) or self.make_room(error)):
                        raise
                else:
                    empty.copy_(source)
                    break
            store.adopt(empty, nbytes, page.copy if page else None)

    @contextmanager
    def holding(self, operands: list[Tensor], size: int) -> Iterator[bool]:
        """For work past the pager. Gives whether the operands are here, with that much to spare."""
        pages = list[Page]()
        try:
            with self.lock:
                self.store.sweep()
                for page in filter(None, map(self.page_of, operands)):
                    pages.append(page)
                    page.pins += 1
            self.local.operator = pages
            card = cards.current()
            is_streamed = card in self.store.streaming and self.store.weights_gone[card]
            if not is_streamed:
                with self.lock:
                    self.weights.use([page for page in pages if page.tier in WEIGHTS])
            yield not is_streamed and self.bring(pages, card, size)
        finally:
            self.local.operator = None
            self.unpin(pages)

    def note_oom(self, error: BaseException) -> None:
        """For one that has struck past the pager."""
        self.on_oom(error)

    def wait_for_other_streams(self) -> None:
        """For work that was called on one stream and runs on another."""
        with self.lock:
            self.store.wait_if_many_streams()

    def page_of(self, tensor: Tensor, tier: Tier = Tier.OLDER, made: bool = False) -> Page | None:
        """Its storage's page, which is added to that tier if there is none yet."""
        if (tensor.is_cpu and self._is_the_host(_CPU)) or not host.is_array(tensor):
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

    def _is_the_host(self, device: torch.device) -> bool:
        """Until CUDA starts, the CPU's tensors are the ones to page."""
        return device == _CPU and torch.cuda.is_initialized() and _CPU not in self.room.limits

    def _run(self, func: Any, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        operands = flat_tensors((*args, *kwargs.values()) if kwargs else args)
        store, pages, written = self.store, list[Page](), list[Page]()
        try:
            self.local.operator = pages
            with self.lock:
                store.sweep()
                for tensor in operands:
                    if page := self.page_of(tensor):
                        pages.append(page)
                        page.pins += 1
                if operator.name == "set":  # the one operator that takes a storage
                    self._pin_storages(args, pages)
                if store.has_weights and not operator.is_view:
                    written = self.weights.before(operator, args, kwargs, pages)
            if operator.is_view and not (
                store.away and any(page.copy is not None for page in pages)
            ):
                result = func(*args, **kwargs)
                if all(map(host.is_array, operands)):
                    return result
                self._note(operator, operands, pages, result, None)
                return result
            if operator.is_view and _is_only_a_shape(func, operands):
                return view_without_data(func, operator.bind(args, kwargs))
            if func is _TO_COPY and store.away:
                found = self._off_the_card(operator.bind(args, kwargs))
                if found is not None:
                    return found
            return self._run_until_it_fits(func, operator, args, kwargs, operands, pages)
        finally:
            with self.lock if written else nullcontext():
                for page in written:
                    store.forget_backing(page)
            self.local.operator = None
            self.unpin(pages)

    def _off_the_card(self, options: dict[str, Any]) -> Tensor | None:
        """`cpu()` of a tensor that is away needs no room on the card, as when a model is saved."""
        source = options.pop("self")
        if options.get("device") != _CPU or not (source.is_cuda and host.is_array(source)):
            return None
        with self.lock:
            if (values := self.store.on_host(source)) is None:
                return None
            self.store.wait()
            result: Tensor = _TO_COPY(values, **options | {"non_blocking": False})
            return result

    def _pin_storages(self, args: Any, pages: list[Page]) -> None:
        for arg in args:
            if isinstance(arg, torch.UntypedStorage) and (page := self.store.find(arg)):
                pages.append(page)
                page.pins += 1

    def _run_until_it_fits(
        self,
        func: Any,
        operator: Operator,
        args: Any,
        kwargs: dict[str, Any],
        operands: list[Tensor],
        pages: list[Page],
    ) -> Any:
        """Sends pages away and runs the operator, as often as it takes."""
        room, key, failures = self.room, None, 0
        need = 0  # the bytes to make room for
        free = 0  # those that were free when it last failed
        needed = 0  # those, and the ones that it then asked for
        device = pages[0].device if pages and "device" not in kwargs else None
        device = device or device_of(operator.bind(args, kwargs))
        takes_room = not operator.writes
        if pages and self._is_the_host(device):  # as in `cpu()`, where only the operands need room
            device, takes_room = pages[0].device, False
        start = Start(operator, args, kwargs, device) if Start.matters(operator) else None
        first: Any = None  # the first OOM
        # Under any mode, autograd adds gradients up out of place, and so does `linear` its bias.
        is_a_copy = func is _ADD and (self._last_was_a_product or internals.in_backward())
        self._last_was_a_product = operator.is_a_product
        if device in room.limits:
            key = key_of(func, args, kwargs, operands)
            need = room.need(key, lambda: _bytes(func, operator, args, kwargs)) if takes_room else 0
        # Even while it stands by, weights that are idle or streamed give way.
        may_evict = self.evicts or (self.store.has_sent and self.store.has_weights_to_spare())
        if not (may_evict or any(page.copy is not None for page in pages)):
            if device in room.limits and need > room.free(device):
                raise errors.foreseen(need)
            if self.store.has_sent:
                self.store.follow_stream(device)
            result = func(*args, **kwargs)
            self._note(operator, operands, pages, result, None)
            return result
        while True:
            try:
                if (room.limits or self.store.away) and not self.bring(pages, device, need, key):
                    with suppress(NotImplementedError):
                        given = operator.bind(args, kwargs)
                        result = self._run_oversized(func, given, pages, key, is_a_copy)
                        forget(first)
                        return result
                    self.bring(pages, device, insist=True)  # only the allocator can tell for sure
                if self.store.away and device.type == "cuda" and device in room.limits:
                    with self.lock:
                        spare = need + room.margin(device, key)
                        look_ahead(self.store, room, self.weights, device, spare, pages)
                if start:
                    start.keep()
                result = func(*args, **kwargs)
            except RuntimeError as error:
                if not is_oom(error) or self._is_the_host(device):
                    raise
                if is_a_copy:
                    errors.tag(error, "ours")
                has_freed = self.on_oom(error)
                first, failures, figures = first or error, failures + 1, Figures.of(error)
                if operator.is_over_lists and operator.writes and len(args[0]) > 1:
                    raise mark_unrecoverable(error, f"{operator.name} may be half done.") from None
                if start:
                    start.restore()
                if errors.is_the_drivers(error) and self.headroom.make_way(device, failures):
                    continue
                asked = figures.requested or need or 1
                # It may also have been somebody else's memory, for a moment.
                if has_freed or (failures == 1 and (figures.free or 0) >= asked):
                    continue
                key = key_of(func, args, kwargs, operands)
                with self.lock:
                    self.headroom.keep(device)
                    free = room.ran_out(device, figures)
                    self.weights.review(device)
                    need = max(2 * need * (failures > 1), need, free + asked)
                    if any(page.tier in WEIGHTS and page.copy is not None for page in pages):
                        room.found_gaps(device, free)  # which tells nothing of the operator
                    else:
                        needed = free + asked
                        room.failed(key, needed if free >= asked else asked, free >= asked)
                    if self.store.evict(device, need - room.free(device)):
                        continue
                    if not self._last_resort(device, asked):
                        break
                    room.look_again()
            else:
                made = self._note(operator, operands, pages, result, key)
                if needed and free >= made:  # so it takes a workspace, or found only gaps
                    room.failed(key, needed, has_gaps=True)
                    room.margins[device] = max(room.margins[device], needed - made)
                if device in room.limits:
                    own = made if is_a_copy else 0
                    self._lacked(max(room.shortfall(device) - own, needed > 0 and not own))
                forget(first)
                return result
        given = operator.bind(args, kwargs)
        with suppress(NotImplementedError):
            result = self._run_oversized(func, given, pages, key, is_a_copy)
            forget(first)
            return result
        raise errors.too_large(first, func, given, self.store.host_is_full)

    def _last_resort(self, device: torch.device, size: int) -> bool:
        """When nothing more can leave. Returns whether there is more room all the same."""
        if self.headroom.give_up() or compact(self.store, device, size):
            return True
        return not (self.above and self.above.can_take_over) and self.weights.stream(device, size)

    def make_room(self, error: BaseException) -> bool:
        """After an OOM that no operator raised, as in `torch.tensor`. Whether anything left."""
        self.on_oom(error)
        figures, card = Figures.of(error), cards.current()
        with internals.no_modes(), self.lock:
            self.store.sweep()
            if errors.is_the_drivers(error) and self.headroom.make_way(card, 1):
                return True
            asked = figures.requested or 1
            self.room.ran_out(card, figures)
            self.room.margins[card] = max(2 * self.room.margins[card], asked)
            self._lacked(max(self.room.shortfall(card), 0) + asked)
            return bool(self.store.evict(card, self.room.margins[card]))

    def _lacked(self, size: int) -> None:
        if size > 0:
            self.shortfall = max(self.shortfall, size)
            self.was_short = True

    def bring(
        self,
        pages: list[Page],
        device: torch.device,
        need: int = 0,
        key: Hashable = None,
        insist: bool = False,
    ) -> bool:
        """Fetches these pinned pages, with room for `need` more. False if that should not fit."""
        store, room = self.store, self.room
        with self.lock:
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
                self.room.ran_out(page.device, Figures.of(error))
                if self.store.evict(page.device, page.size):
                    continue
                if not self._last_resort(page.device, page.size):
                    raise

    def forbid_older(self) -> None:
        self.adopts_older = False
        self.weights.may_move &= any(self.store.weights_gone.values())  # then it is too late
        for page in list(self.store.pages.values()):
            if page.tier is Tier.OLDER or (page.tier in WEIGHTS and not self.weights.may_move):
                self.store.fix(page)

    def _note(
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
                    self._count(new.device)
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

    def _count(self, device: torch.device) -> None:
        made = self.store.held[device] - self.store.older[device]
        self.peak = max(self.peak, made)
        self.recent_peak = max(self.recent_peak, made)

    def _run_oversized(
        self, func: Any, given: dict[str, Any], pages: list[Page], key: Hashable, is_a_copy: bool
    ) -> Any:
        """Raises NotImplementedError if there is no way."""
        if self.above and self.above.can_take_over and not is_a_copy:
            raise NotImplementedError
        store, room, card = self.store, self.room, device_of(given)
        card = pages[0].device if pages and card == _CPU else card
        with self.lock:
            if not store.host_is_full:
                for page in pages:
                    page.pins -= 1
                try:
                    store.evict(card, math.inf)
                finally:
                    for page in pages:
                        page.pins += 1
            free = room.free(card) if card in room.limits else 0
            is_loading = self.weights.may_move and card.type == "cuda" and not self.is_in_a_step
            try:
                oversized = Oversized(store, func, given, room.need(key, lambda: 0), is_loading)
                result = oversized.run(free, self.on_oom)
                room.made(key, oversized.need)
            except RuntimeError as error:
                if is_oom(error):
                    raise NotImplementedError from None
                raise
            for tensor in results_in(result):
                self.page_of(tensor, Tier.MADE, made=True)
            self._count(card)
            if not is_a_copy:
                self._lacked(max(room.shortfall(card), 1) if card in room.limits else 1)
        return result

    def _has_room_for_copies(self, tensors: list[Tensor]) -> bool:
        if not (tensors and tensors[0].device in self.room.limits):
            return True
        device = tensors[0].device
        with self.lock:
            self.store.sweep()
            self.room.recount(device)
            spare = self.room.free(device) - self.room.margin(device)
        return sum([tensor.numel() * tensor.itemsize for tensor in tensors]) <= spare

    def _over_lists(self, func: Any, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        """Once memory is short, a `_foreach_` or `_fused_` operator gets a part at a time.

        One that writes is then given single tensors, since half of a list cannot be done again.
        On the CPU that always holds: there each tensor's turn allocates, and is a call in any case.
        """
        tensors = args[0]
        is_short = self.store.away or not self._has_room_for_copies(tensors)
        whole = not is_short and not (operator.writes and tensors and tensors[0].is_cpu)
        if whole or len(tensors) < 2:
            return self._run(func, operator, args, kwargs)
        return one_at_a_time(functools.partial(self._run, func, operator), operator, args, kwargs)


def _bytes(func: Any, operator: Operator, args: Any, kwargs: dict[str, Any]) -> int | None:
    return bytes_of_results(func, operator.bind(args, kwargs))


def _is_only_a_shape(view: Any, operands: list[Tensor]) -> bool:
    """Not if it changes its operand's own shape, or a bit for conjugation is involved."""
    name = view.__name__.partition(".")[0]
    flagged = any(tensor.is_conj() or tensor.is_neg() for tensor in operands)
    return not (flagged or name.endswith("_") or name in ("_conj", "_neg_view"))
