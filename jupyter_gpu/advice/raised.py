"""Counts torch's out-of-memory errors, without importing it."""

from __future__ import annotations

import sys
from typing import Any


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
