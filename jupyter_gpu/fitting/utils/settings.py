"""PyTorch's global settings on which a kernel's result depends.

A block such as `with cudnn.flags(...)` may have ended by the time that a recorded operator runs.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from jupyter_gpu.fitting.utils import internals

Settings = tuple[Any, ...]


def current() -> Settings:
    return tuple([read() for read, _ in internals.global_settings()])


@contextmanager
def using(settings: Settings) -> Iterator[None]:
    before = current()
    try:
        _change_to(settings)
        yield
    finally:
        _change_to(before)


def _change_to(settings: Settings) -> None:
    for (read, write), value in zip(internals.global_settings(), settings, strict=True):
        if read() != value:
            write(value)
