"""Recognises an out-of-memory error of any library, without importing one, and counts torch's."""

from __future__ import annotations

import sys
from typing import Any

_TYPES = {"OutOfMemoryError", "ResourceExhaustedError", "MemoryError"}
_SIGNS = ("out of memory", "can't allocate memory", "_alloc_failed")


def is_out_of_memory(error: BaseException | None) -> bool:
    if any(kind.__name__ in _TYPES for kind in type(error).__mro__):
        return True
    if not isinstance(error, RuntimeError) or not error.args or not isinstance(error.args[0], str):
        return False
    return any(sign in error.args[0].lower() for sign in _SIGNS)


class RaisedErrors:
    """Counts the OutOfMemoryErrors that reach Python, whoever catches them.

    torch's own `num_ooms` also counts each workspace that cuDNN asks for and then does without.
    """

    def __init__(self) -> None:
        self.count = 0
        self._kind: Any = None
        self._closed = False

    def watch(self) -> None:
        """Starts counting, if torch has been imported by now."""
        if self._kind or self._closed:
            return
        kind: Any = vars(sys.modules.get("torch", sys)).get("OutOfMemoryError")
        if kind is None or "__init__" in vars(kind):
            return

        def counted(error: RuntimeError, *args: object) -> None:
            self.count += 1
            RuntimeError.__init__(error, *args)

        self._kind, kind.__init__ = kind, counted

    def close(self) -> None:
        kind, self._kind, self._closed = self._kind, None, True
        if kind:
            del kind.__init__
