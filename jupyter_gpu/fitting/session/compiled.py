"""Runs the code that Inductor has generated under the pager, with its kernels unchanged.

That code is Python which allocates buffers, and hands them to kernels, both past the dispatcher.
For one call its names are bound anew: a buffer comes from an operator, and a kernel's operands stay
on the card while it runs. So the step in which a compiled model runs out ends like any other.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jupyter_gpu.fitting.paging import Pager
from jupyter_gpu.fitting.utils import internals
from jupyter_gpu.patching import Replaced

_READING_ADDRESSES = "cpp_fused", "copy_if_misaligned"  # how their names begin


def run_graph(pager: Pager, real: Callable[..., Any], graph: Any, inputs: Any) -> Any:
    names = internals.generated_names(graph)
    if names is None:
        with pager.around_kernel(inputs), internals.no_modes():
            return real(graph, inputs)
    changes: list[Any] = []
    for name, value in names.items():
        if name in ("empty_strided_cuda", "empty_strided_cpu"):
            device = name.removeprefix("empty_strided_")
            changes.append((names, name, functools.partial(_allocate, device)))
        elif name.startswith(_READING_ADDRESSES) or _is_a_launcher(value):
            changes.append((names, name, _Kernel(pager, value)))
    with Replaced(changes):
        return real(graph, inputs)


def _is_a_launcher(value: object) -> bool:
    """Of one of Triton's kernels."""
    return type(value).__module__.startswith("torch._inductor") and hasattr(type(value), "run")


def _allocate(device: str, size: Any, stride: Any, dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(size, stride, dtype=dtype, device=device)


class _Kernel:
    def __init__(self, pager: Pager, kernel: Any) -> None:
        self._pager = pager
        self._kernel = kernel

    def __getattr__(self, name: str) -> Any:
        return getattr(self._kernel, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with self._pager.around_kernel(args):
            return self._kernel(*args, **kwargs)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        with self._pager.around_kernel(args):
            return self._kernel.run(*args, **kwargs)
