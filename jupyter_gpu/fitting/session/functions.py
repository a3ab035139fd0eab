"""Wraps the forward of each custom autograd Function that runs while the mode is on.

To patch `apply` would miss every alias such as `f = F.apply`. But each call first makes its `ctx`,
and only then looks `forward` up. So that is where a Function is met.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch

from jupyter_gpu.fitting.utils import internals

_is_compiling = torch.compiler.is_compiling


class Forwards:
    def __init__(self, around: Callable[[type, Any], AbstractContextManager[None]]) -> None:
        """`around` is given the class and the arguments of each forward."""
        self._around = around
        self._lock = threading.Lock()
        # Weakly, since a class may be defined anew in each step.
        self._wrapped: weakref.WeakSet[Any] = weakref.WeakSet()

    def meet(self, ctx: Any) -> None:
        bases = internals.function_of(type(ctx)).__mro__
        kind: Any = next(base for base in bases if "forward" in vars(base))
        with self._lock:
            if kind not in self._wrapped and not internals.is_checkpoint(kind):
                self._wrapped.add(kind)
                kind.forward = self._wrapper(kind, vars(kind)["forward"])

    def _wrapper(self, kind: type, own: Any) -> Any:
        real = getattr(own, "__func__", own)

        @functools.wraps(real)
        def forward(*args: Any, **kwargs: Any) -> Any:
            if _is_compiling():
                return real(*args, **kwargs)
            with self._around(kind, (args, kwargs)):
                return real(*args, **kwargs)

        internals.hidden_from_the_compiler(forward, with_callees=False)
        wrapper = classmethod(forward) if isinstance(own, classmethod) else staticmethod(forward)
        vars(wrapper)["_fitbatch_own"] = own
        return wrapper

    def unwrap_all(self) -> None:
        """Safe to repeat."""
        for kind in list(self._wrapped):
            found = vars(kind)["forward"]
            kind.forward = getattr(found, "_fitbatch_own", found)
            self._wrapped.discard(kind)
