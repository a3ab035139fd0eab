"""The dispatch mode that runs each operator with its operands on the device."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from jupyter_gpu.fitting.operators import (
    OPERATORS,
    Operator,
    flat_tensors,
    is_for_a_subclass,
    operator_of,
    view_without_data,
)
from jupyter_gpu.fitting.paging.books import Books
from jupyter_gpu.fitting.paging.lists import one_at_a_time
from jupyter_gpu.fitting.paging.retries import Retries
from jupyter_gpu.fitting.paging.store import WEIGHTS, Page, Tier
from jupyter_gpu.fitting.utils import cards, host, internals, pytree

_TO_COPY = torch.ops.aten._to_copy.default
_CPU = torch.device("cpu")


class PagingMode(internals.DispatchMode):
    """Threads share it. It pins an operator's operands, and leaves the rest to `Retries`."""

    supports_higher_order_operators = True

    def __init__(self, on_oom: Callable[[BaseException], bool]) -> None:
        super().__init__()
        self.is_on = True
        self.books = books = Books()
        self.retries = Retries(books, on_oom)
        # The parts of the books that never change, for short.
        self.lock = books.lock
        self.store = books.store
        self.room = books.room
        self.weights = books.weights
        self.local = books.local
        self.unpin = books.unpin
        # Within it, those tensors have their data. The doors set it.
        self.around_native_code: Callable[[list[Tensor]], AbstractContextManager[Any]] = nullcontext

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
            if above := self.books.above:
                return above.dispatch(func, operator, args, kwargs)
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
            result = self.retrying(functools.partial(func, *args, **kwargs))
        with self.lock:
            for tensor in pytree.tensors_in(result):
                self.books.page_of(tensor, Tier.MADE, made=True)
        return result

    def retrying(self, allocate: Callable[[], Any]) -> Any:
        """For native code that passes no mode, as in `torch.tensor`, and is safe to repeat."""
        return self.retries.call(allocate, is_on=lambda: self.is_on)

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
            failures = 0
            while page is None or page.copy is None:
                try:
                    store.grow(empty, nbytes)
                except torch.OutOfMemoryError as error:
                    if page and page.tier is not Tier.FIXED:  # there is no room for it twice
                        store.send_pageable(page)
                    failures += 1
                    has_left = page and page.copy is not None
                    if not (has_left or self.retries.make_room(error, failures)):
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
                for page in filter(None, map(self.books.page_of, operands)):
                    pages.append(page)
                    page.pins += 1
            self.local.operator = pages
            card = cards.current()
            is_streamed = card in self.store.streaming and self.store.weights_gone[card]
            if not is_streamed:
                with self.lock:
                    self.weights.use([page for page in pages if page.tier in WEIGHTS])
            yield not is_streamed and self.retries.bring(pages, card, size)
        finally:
            self.local.operator = None
            self.unpin(pages)

    def note_oom(self, error: BaseException) -> None:
        """For one that has struck past the pager."""
        self.retries.on_oom(error)

    def wait_for_other_streams(self) -> None:
        """For work that was called on one stream and runs on another."""
        with self.lock:
            self.store.wait_if_many_streams()

    def _run(self, func: Any, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        operands = flat_tensors((*args, *kwargs.values()) if kwargs else args)
        store, pages, written = self.store, list[Page](), list[Page]()
        try:
            self.local.operator = pages
            with self.lock:
                store.sweep()
                for tensor in operands:
                    if page := self.books.page_of(tensor):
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
                self.books.note(operator, operands, pages, result, None)
                return result
            if operator.is_view and _is_only_a_shape(func, operands):
                return view_without_data(func, operator.bind(args, kwargs))
            if func is _TO_COPY and store.away:
                found = self._off_the_card(operator.bind(args, kwargs))
                if found is not None:
                    return found
            return self.retries.run(func, operator, args, kwargs, operands, pages)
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


def _is_only_a_shape(view: Any, operands: list[Tensor]) -> bool:
    """Not if it changes its operand's own shape, or a bit for conjugation is involved."""
    name = view.__name__.partition(".")[0]
    flagged = any(tensor.is_conj() or tensor.is_neg() for tensor in operands)
    return not (flagged or name.endswith("_") or name in ("_conj", "_neg_view"))
