"""The sessions that are running, and the patches that are on for them."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable
from threading import get_ident
from typing import Any

import torch

from jupyter_gpu.fitting.session.session import Session
from jupyter_gpu.fitting.utils import internals
from jupyter_gpu.patching import Patch

is_compiling = torch.compiler.is_compiling
hidden = internals.hidden_from_the_compiler

sessions: list[Session] = []  # of nested blocks. Only the last is open
patched: dict[tuple[Any, str], Patch] = {}


def patch(owner: Any, name: str, wrap: Callable[[Any], Any]) -> None:
    """Until the last session stops. A static or class method stays one, for subclasses too."""
    if (owner, name) in patched:
        return
    found = inspect.getattr_static(owner, name, None)
    if isinstance(found, staticmethod | classmethod):
        new = type(found)(_wrapper(wrap, found.__func__))
    else:
        new = _wrapper(wrap, getattr(owner, name))
    patched[owner, name] = Patch(owner, name, new)
    patched[owner, name].apply()


@functools.lru_cache(maxsize=64)
def _wrapper(wrap: Callable[[Any], Any], real: Any) -> Any:
    return functools.wraps(real)(hidden(wrap(real), with_callees=False))


@hidden
def listening() -> Session | None:
    """Not within a backward: a checkpoint calls modules there, and may start another."""
    session = sessions[-1] if sessions else None
    if session is None or session.thread != get_ident():
        return None
    return None if internals.in_backward() or internals.is_symbolic() else session
