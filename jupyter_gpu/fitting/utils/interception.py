"""Tells the patches when the engine itself, or a model that it has called, is running."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager

# The thread whose calls are to be intercepted right now, or 0. It is read on every module call.
listener = 0


@contextmanager
def interception_disabled() -> Iterator[None]:
    global listener
    before = listener
    if before != threading.get_ident():
        yield
        return
    try:
        listener = 0
        yield
    finally:
        listener = before
