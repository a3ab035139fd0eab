"""Switches inference mode and the compiler for a while."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from jupyter_gpu.fitting.utils import internals
from jupyter_gpu.patching import Undo


def inference(enabled: bool) -> AbstractContextManager[Any]:
    same = torch.is_inference_mode_enabled() == enabled
    return nullcontext() if same else torch.inference_mode(enabled)


@contextmanager
def _eager() -> Iterator[None]:
    stances: list[Any] = []
    with Undo(lambda: stances and stances[0].__exit__(None, None, None)):
        stances.append(torch.compiler.set_stance("force_eager"))  # takes effect at once
        yield


def uncompiled() -> AbstractContextManager[Any]:
    """Compiled code cannot be looked into, and would be compiled again for each size.

    Any forward may call a compiled function, which a dispatch mode would disable for good.
    """
    return _eager() if internals.compiler_is_loaded() else nullcontext()
