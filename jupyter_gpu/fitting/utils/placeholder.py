"""Tensors that have a shape and no data yet. A use that needs the data makes one a tensor."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from jupyter_gpu.fitting.utils import host, internals, modes, pytree
from jupyter_gpu.fitting.utils.errors import mark_unrecoverable

_PROPERTIES = """shape dtype device ndim requires_grad layout is_cuda is_cpu is_mps is_meta
    is_sparse is_nested is_quantized nbytes itemsize"""
_METHODS = "size dim ndimension numel nelement __len__ is_floating_point is_complex element_size"
_WORTH_COPYING = 1 << 16
METADATA = frozenset(
    [getattr(Tensor, name).__get__ for name in _PROPERTIES.split()]
    + [getattr(Tensor, name) for name in _METHODS.split()]
    + [torch.is_floating_point, torch.is_complex, torch.numel]
)


class Value:
    """What a placeholder stands for. It outlives the placeholder's change into a tensor."""

    def __init__(self, like: Tensor, device: torch.device) -> None:
        self.like, self.device = like, device  # `like` is on the meta device
        self.real: Tensor | None = None
        self.version = 0
        self.label: Any = None  # for the tape
        self.on_real: Callable[[Tensor], object] | None = None
        self._placeholder: Callable[[], Lazy | None] = lambda: None

    def placeholder(self) -> Lazy:
        like = self.like
        lazy = internals.tensor_without_data(Lazy, like, self.device, like.requires_grad)
        lazy.value, self._placeholder = self, weakref.ref(lazy)
        if like.requires_grad:
            with internals.as_plain_tensors():
                lazy.register_hook(_strayed)  # type: ignore[no-untyped-call]
        return lazy

    def postpone(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The result of a torch function on its placeholder, or None if that needs the data."""
        return None

    def on_host(self) -> Tensor:
        """Its values, for which the device may have no room."""
        return self.get().detach().cpu()

    def _compute(self) -> Tensor:
        raise NotImplementedError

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


class Lazy(Tensor):
    """The placeholder itself."""

    value: Value

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in METADATA:
            with internals.as_plain_tensors():
                return func(*args, **kwargs)
        lazies = [x for x in pytree.tensors_in((args, kwargs)) if type(x) is Lazy]
        for value in {type(lazy.value): lazy.value for lazy in lazies}.values():
            if (result := value.postpone(func, args, kwargs)) is not None:
                return result
        args, kwargs = materialize((args, kwargs))
        if any(kind is not Lazy and kind is not Tensor for kind in types) and lazies:
            return func(*args, **kwargs)  # for another subclass to see
        with internals.as_plain_tensors():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = pytree.swap((args, kwargs or {}), Lazy, lambda x: x.value.get().detach())
        return func(*args, **kwargs)


def materialize(value: Any) -> Any:
    """Plain containers with each placeholder's real tensor."""
    return pytree.swap(value, Lazy, lambda lazy: lazy.value.get() if type(lazy) is Lazy else lazy)


def values_of(tensor: Tensor) -> Tensor:
    """Its values, on the host if the device has no room for them."""
    return tensor.value.on_host() if type(tensor) is Lazy else tensor


def as_it_is_now(operand: Tensor) -> Tensor:
    """A small operand is copied, as the user may reuse it. A large one's version is checked."""
    small = host.is_dense(operand) and operand.nbytes < _WORTH_COPYING
    return operand.clone() if small and not operand.requires_grad else operand


def check_unchanged(versions: list[tuple[Tensor, int]]) -> None:
    if any(internals.version(tensor) != version for tensor, version in versions):
        raise mark_unrecoverable(
            None,
            "a tensor was changed in place after it had been combined with the output of a "
            "model, and before the result was used. Work on a clone of it.",
        )


def _strayed(_: Tensor) -> NoReturn:
    raise mark_unrecoverable(
        None,
        "the output of a model went to compiled code before it had been computed. "
        "Call `output.data_ptr()` first, which computes it.",
    )
