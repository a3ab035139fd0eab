"""Outputs that stand in for a split call's tensors until it is clear what they are needed for.

If that is a known loss, forward, loss and backward run once for each micro-batch. Any other use
turns the placeholder object into the real tensor.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any, Protocol

import torch
from torch import Tensor

from jupyter_gpu.fitting import batching
from jupyter_gpu.fitting.batching import Chunk, Rows, Spread, Step, Symbol
from jupyter_gpu.fitting.utils import host, internals, placeholder, pytree
from jupyter_gpu.fitting.utils.modes import Settings
from jupyter_gpu.fitting.utils.placeholder import Lazy, check_unchanged


class Source(Protocol):
    """The call that placeholders come from."""

    @property
    def chunks(self) -> list[Chunk]: ...

    def is_on_device(self, index: int) -> bool: ...

    def stored(self, index: int, chunk: Chunk) -> Tensor: ...

    def fetch(self, index: int) -> Tensor: ...

    def fuse(self, loss: Step, settings: Settings) -> Tensor | None: ...


class Figure(placeholder.Value):
    """A figure for the whole batch that the call returns, such as a loss that nobody may read."""

    def __init__(self, like: Tensor, device: torch.device, compute: Callable[[], Tensor]) -> None:
        super().__init__(like, device)
        self._finish = compute

    def _compute(self) -> Tensor:
        return self._finish()


class Value(placeholder.Value):
    """A tensor with the call's samples. It holds the graph, which may hold only its symbol."""

    def __init__(self, source: Source, symbol: Symbol, roots: list[Output]) -> None:
        super().__init__(symbol.like, symbol.device)
        self.source, self.symbol, self._roots = source, symbol, roots

    def postpone(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return _postpone(function, args, kwargs) if function in batching.KNOWN else None

    def on_host(self) -> Tensor:
        return self.gathered(host.empty(self.like.shape, self.like.dtype))

    def roots(self) -> list[Output]:
        return self._roots

    def gathered(self, whole: Tensor) -> Tensor:
        """Fills a tensor with the values, chunk by chunk, from the outputs that the source kept."""
        for chunk in self.source.chunks:
            part = self.symbol.on_chunk(functools.partial(self.source.stored, chunk=chunk), chunk)
            self.symbol.spread.place(whole, part, chunk)
        return whole


class Output(Value):
    """One of the call's own outputs."""

    def __init__(
        self, source: Source, index: int, like: Tensor, spread: Spread, device: torch.device
    ) -> None:
        super().__init__(source, Symbol(like, spread, device, lambda found, _: found(index)), [])
        self.index = index

    def roots(self) -> list[Output]:
        return [self]

    def _compute(self) -> Tensor:
        return self.source.fetch(self.index)


class _Derived(Value):
    """The result of an operation on placeholders that keeps the samples apart."""

    def __init__(self, step: Step, whole: tuple[Any, Any, Any], parents: list[Value]) -> None:
        assert step.like is not None and step.spread
        settings = self._settings = Settings.now()
        operands = self._operands = [(t, internals.version(t)) for t in pytree.tensors_in(whole)]

        def on_chunk(outputs: Callable[[int], Tensor], chunk: Chunk) -> Any:
            check_unchanged(operands)
            with settings.applied():
                return step.on_chunk(outputs, chunk)

        roots = [root for parent in parents for root in parent.roots()]
        symbol = Symbol(step.like, step.spread, parents[0].symbol.device, on_chunk)
        if settings.autocast and whole[0] not in batching.KEEP_DTYPE:
            symbol = replace(symbol, like=step.like.to(_dtype_under_autocast(symbol, roots)))
        super().__init__(parents[0].source, symbol, roots)
        self._whole, self._parents = whole, parents

    def _compute(self) -> Tensor:
        source = self.source
        if self.like.requires_grad or all(source.is_on_device(r.index) for r in self.roots()):
            function, args, kwargs = self._whole
            args, kwargs = pytree.swap((args, kwargs), Value, Value.get)
            check_unchanged(self._operands + [(p.get(), p.version) for p in self._parents])
            with self._settings.applied():
                result: Tensor = function(*args, **kwargs)
            return result
        return self.gathered(torch.empty_like(self.like, device=self.symbol.device))


def _symbol_of(rows: Rows) -> Symbol | None:
    """Logits whose hidden states are all placeholders, with their samples alike."""
    operands = rows.recipe.by_row
    hidden: list[Any] = [operand.tensor for operand in operands]
    symbols = [tensor.value.symbol for tensor in hidden if _is_ours(tensor)]
    spread = symbols[0].spread if symbols else None
    if len(symbols) < len(operands) or any(symbol.spread != spread for symbol in symbols):
        return None
    if not (spread and spread.dim < len(rows.shape) and (parts := rows.taken_apart())):
        return None
    template = parts[0]
    return Symbol(
        rows.like,
        spread._replace(dim=spread.dim + (spread.dim >= rows.form.dim)),
        rows.device,
        lambda outputs, chunk: template.make([x.on_chunk(outputs, chunk) for x in symbols]),
    )


def _is_ours(tensor: Any) -> bool:
    return type(tensor) is Lazy and isinstance(tensor.value, Value)


def _postpone(function: Any, args: Any, kwargs: Any) -> Any:
    lazies = [x for x in pytree.tensors_in((args, kwargs)) if type(x) is Lazy]
    parents: list[Any] = [lazy.value for lazy in lazies if _is_ours(lazy)]
    symbols = {value: value.symbol for value in parents}
    for lazy in lazies:
        if not _is_ours(lazy):
            rows = batching.rows_of(lazy) if function in batching.BUILTIN_LOSSES else None
            if rows is None or (symbol := _symbol_of(rows)) is None:
                return None
            symbols[rows] = symbol
            parents += [operand.tensor.value for operand in rows.recipe.by_row]  # type: ignore[attr-defined]

    first, source = args[0] if args else None, parents[0].source
    roots = [root for parent in parents for root in parent.roots()]
    if any(root.source is not source for root in roots) or any(
        value.real is not None for value in (*parents, *roots)
    ):
        return None
    args, kwargs = pytree.swap((args, kwargs), Lazy, lambda lazy: lazy.value)
    args, kwargs = pytree.swap((args, kwargs), Tensor, placeholder.as_it_is_now)
    step = batching.follow(function, *pytree.swap((args, kwargs), placeholder.Value, symbols.get))
    if step is None:
        return None
    if step.like is None:
        return source.fuse(step, Settings.now())
    if not all(map(_is_ours, lazies)):
        return None
    if step.like is parents[0].like:  # nothing to do, as for .float() on floats
        return first
    trained = torch.is_grad_enabled() and any(parent.like.requires_grad for parent in parents)
    if trained and step.like.is_floating_point() and function not in batching.DETACHING:
        step = step._replace(like=step.like.detach().requires_grad_())
    derived = _Derived(step, (function, args, kwargs), parents)
    return derived.placeholder() if derived.like.is_floating_point() else derived.get()


def _dtype_under_autocast(symbol: Symbol, roots: list[Output]) -> torch.dtype:
    """Meta tensors know nothing of autocast, so the operation is tried on one sample of zeros."""
    chunk = Chunk(0, 1, len(symbol.spread.starts) - 1)

    def zeros(index: int) -> Tensor:
        root = next(root.symbol for root in roots if root.index == index)
        shape = root.spread.take(root.like, root.spread.dim, chunk).shape
        return torch.zeros(shape, dtype=root.like.dtype, device=root.device)

    return symbol.on_chunk(zeros, chunk).dtype
