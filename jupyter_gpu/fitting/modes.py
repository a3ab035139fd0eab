"""Switches autograd for a while, in a way that an interrupt cannot leave in place."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from jupyter_gpu.fitting import internals
from jupyter_gpu.fitting.undo import Undo


class _Switched(Undo):
    def __init__(self, put: Callable[[bool], object], before: bool, value: bool) -> None:
        super().__init__(lambda: put(before))
        self._put, self._value = put, value

    def __enter__(self) -> None:
        super().__enter__()
        self._put(self._value)


def grad(enabled: bool) -> Undo:
    return _Switched(torch.set_grad_enabled, torch.is_grad_enabled(), enabled)


def one_thread() -> Undo:
    """Two device threads must not replay at once: both would set the generators."""
    return _Switched(torch.autograd.set_multithreading_enabled, internals.is_multithreaded(), False)


def inference(enabled: bool) -> AbstractContextManager[Any]:
    same = torch.is_inference_mode_enabled() == enabled
    return nullcontext() if same else torch.inference_mode(enabled)
