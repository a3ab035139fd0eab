"""Outputs that stand in for a split call's tensors until it is clear what they are needed for.

If that is a known loss, forward, loss and backward run once for each micro-batch. Any other use
turns the placeholder object into the real tensor.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn, Protocol

import torch
from torch import Tensor

from jupyter_gpu.fitting import batching
from jupyter_gpu.fitting.batching import Chunk, Spread, Step, Symbol
from jupyter_gpu.fitting.utils import host, internals, modes, pytree
from jupyter_gpu.fitting.utils.errors import mark_unrecoverable
from jupyter_gpu.fitting.utils.modes import Settings

_PROPERTIES = "shape dtype device ndim requires_grad layout is_cuda is_cpu is_meta is_sparse"
_METHODS = "size dim ndimension numel nelement __len__ is_floating_point is_complex element_size"
_WORTH_COPYING = 1 << 16
METADATA = frozenset(
    [getattr(Tensor, name).__get__ for name in _PROPERTIES.split()]
    + [getattr(Tensor, name) for name in _METHODS.split()]
    + [torch.is_floating_point, torch.is_complex, torch.numel]
)


class Source(Protocol):
    """The call that placeholders come from."""

    @property
    def chunks(self) -> list[Chunk]: ...

    def is_on_device(self, index: int) -> bool: ...

    def stored(self, index: int, chunk: Chunk) -> Tensor: ...

    def fetch(self, index: int) -> Tensor: ...

    def fuse(self, loss: Step, settings: Settings) -> Tensor | None: ...


class Value:
    """What a placeholder stands for. It outlives the placeholder's change into a tensor.

    The graph holds only the symbol, since the value holds the graph.
    """

    def __init__(self, source: Source, symbol: Symbol, roots: list[Output]) -> None:
        self.source, self.symbol, self.like, self._roots = source, symbol, symbol.like, roots
        self.real: Tensor | None = None
        self.version = 0
        self.label: Any = None  # for the tape
        self.on_real: Callable[[Tensor], object] | None = None
        self._placeholder: Callable[[], Lazy | None] = lambda: None

    def placeholder(self) -> Lazy:
        like = self.like
        lazy = internals.tensor_without_data(Lazy, like, self.symbol.device, like.requires_grad)
        lazy.value, self._placeholder = self, weakref.ref(lazy)
        if like.requires_grad:
            with internals.as_plain_tensors():
                lazy.register_hook(_strayed)  # type: ignore[no-untyped-call]
        return lazy

    def roots(self) -> list[Output]:
        return self._roots

    def _compute(self) -> Tensor:
        raise NotImplementedError

    def gathered(self, whole: Tensor) -> Tensor:
        """Fills a tensor with the values, chunk by chunk, from the outputs that the source kept."""
        for chunk in self.source.chunks:
            part = self.symbol.on_chunk(functools.partial(self.source.stored, chunk=chunk), chunk)
            self.symbol.spread.place(whole, part, chunk)
        return whole

    def get(self) -> Tensor:
        if self.real is None:
            with modes.inference(self.like.is_inference()):  # whatever mode its first use is in
                real = self._compute()
            if self.real is None:
                self.become(real)
        assert self.real is not None
        return self.real

    def become(self, real: Tensor) -> None:
        lazy = self._placeholder()
        if lazy is not None and type(real) is Tensor and internals.become(lazy, real):
            real = lazy
        self.real, self.version = real, internals.version(real)
        if self.on_real:
            self.on_real(real)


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
            _check_unchanged(operands)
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
            _check_unchanged(self._operands + [(p.get(), p.version) for p in self._parents])
            with self._settings.applied():
                result: Tensor = function(*args, **kwargs)
            return result
        return self.gathered(torch.empty_like(self.like, device=self.symbol.device))


def _check_unchanged(versions: list[tuple[Tensor, int]]) -> None:
    if any(internals.version(tensor) != version for tensor, version in versions):
        raise mark_unrecoverable(
            None,
            "a tensor was changed in place after it had been combined with the output of a "
            "split model, and before the result was used. Work on a clone of it.",
        )


def _strayed(_: Tensor) -> NoReturn:
    raise mark_unrecoverable(
        None,
        "the output of a split model went to compiled code before it had been computed. "
        "Call `output.data_ptr()` first, which computes it.",
    )


def materialize(value: Any) -> Any:
    """Plain containers with each placeholder's real tensor."""
    return pytree.swap(value, Lazy, lambda lazy: lazy.value.get() if type(lazy) is Lazy else lazy)


def values_of(tensor: Tensor) -> Tensor:
    """Its values, on the host if the device has no room for them."""
    if type(tensor) is not Lazy:
        return tensor
    value = tensor.value
    return value.gathered(host.empty(value.like.shape, value.like.dtype))


class Lazy(Tensor):
    """The placeholder itself: a tensor with a shape and no data."""

    value: Value

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in METADATA:
            with internals.as_plain_tensors():
                return func(*args, **kwargs)
        if func in batching.KNOWN and (result := _postpone(func, args, kwargs)) is not None:
            return result
        args, kwargs = materialize((args, kwargs))
        with internals.as_plain_tensors():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = pytree.swap((args, kwargs or {}), Lazy, lambda x: x.value.get().detach())
        return func(*args, **kwargs)


def _as_it_is_now(operand: Tensor) -> Tensor:
    """A small operand is copied, as the user may reuse it. A large one's version is checked."""
    small = host.is_dense(operand) and operand.nbytes < _WORTH_COPYING
    return operand.clone() if small and not operand.requires_grad else operand


def _postpone(function: Any, args: Any, kwargs: Any) -> Tensor | None:
    parents: list[Value] = []

    def unwrap(lazy: Lazy) -> Value:
        parents.append(lazy.value)
        return lazy.value

    first = args[0] if args else None
    args, kwargs = pytree.swap((args, kwargs), Lazy, unwrap)
    source = parents[0].source
    roots = [root for parent in parents for root in parent.roots()]
    if any(root.source is not source for root in roots) or any(
        value.real is not None for value in (*parents, *roots)
    ):
        return None
    args, kwargs = pytree.swap((args, kwargs), Tensor, _as_it_is_now)
    step = batching.follow(
        function, *pytree.swap((args, kwargs), Value, lambda value: value.symbol)
    )
    if step is None:
        return None
    if step.like is None:
        return source.fuse(step, Settings.now())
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
