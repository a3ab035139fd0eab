"""What the dispatch mode does not see, or must keep out of."""

from __future__ import annotations

from contextlib import nullcontext
from typing import Any

import torch

from jupyter_gpu.fitting.session import functions
from jupyter_gpu.fitting.session.patches.running import (
    hidden,
    is_compiling,
    listening,
    patch,
    sessions,
)
from jupyter_gpu.fitting.utils import internals


def apply() -> None:
    patch(torch.inference_mode, "__exit__", _leave_inference_mode)
    patch(*internals.trace_check(), _check_trace)
    patch(internals.FUNCTION_CONTEXT, "__init__", _make_context)


def _make_context(real: Any) -> Any:
    def make(ctx: Any) -> None:
        real(ctx)
        if sessions and not sessions[-1].is_off:
            forwards.meet(ctx)

    return hidden(make)


@hidden
def _around_function(kind: type, args: Any) -> Any:
    return sessions[-1].pager.around_function(kind, args) if sessions else nullcontext()


forwards = functions.Forwards(_around_function)


def _leave_inference_mode(real: Any) -> Any:
    def leave(*args: Any) -> None:
        real(*args)
        if not is_compiling():
            internals.refresh_dispatch_keys()

    return leave


def _check_trace(real: Any) -> Any:
    """`torch.jit.trace` compares two traces, which have to be made alike."""

    def check(*args: Any, **kwargs: Any) -> Any:
        with session.aside() if (session := listening()) else nullcontext():
            return real(*args, **kwargs)

    return check
