"""Looks into the kernel of an extension's operator, which must not be run twice.

PyTorch's own kernels allocate before they write. An extension's may have changed an operand by the
time that it runs out of memory. But it allocates through PyTorch's operators, in C++ as in Python.
So the one of those that has failed is run again, and the kernel notices nothing.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from jupyter_gpu.fitting.operators import (
    Operator,
    device_of,
    flat_tensors,
    is_foreign,
    operator_of,
)
from jupyter_gpu.fitting.utils import host, internals

# Runs one of the operators that a kernel calls.
Runner = Callable[[Any, Operator, Any, dict[str, Any]], Any]


def is_an_extensions(operator: Operator) -> bool:
    """A collective has no kernel in that sense, and goes on after it has returned."""
    return is_foreign(operator.name) and "c10d" not in operator.name


def run_through(runner: Runner, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Calls an extension's operator, and hands each that its kernel calls to the `runner`."""
    operands = flat_tensors((*args, *kwargs.values()))
    on_cards = [tensor.device for tensor in operands if tensor.is_cuda]
    device = on_cards[0] if on_cards else device_of(operator_of(func).bind(args, kwargs))
    if device.type not in ("cpu", "cuda") or not all(map(host.is_dense, operands)):
        return func(*args, **kwargs)  # only the dispatcher knows which kernel that takes
    with internals.under_mode(_Within(runner)):
        return internals.run_kernel(func, device, *args, **kwargs)


class _Within(internals.DispatchMode):
    def __init__(self, runner: Runner) -> None:
        super().__init__()
        self._runner = runner

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """A kernel may call compiled code."""
        return True

    @internals.hidden_from_the_compiler
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if internals.is_symbolic():
            return func(*args, **kwargs)
        operator = operator_of(func)
        if operator.is_composite:
            return internals.decompose(self, func, args, kwargs)
        if is_an_extensions(operator):
            return run_through(self._runner, func, args, kwargs)
        return self._runner(func, operator, args, kwargs)
