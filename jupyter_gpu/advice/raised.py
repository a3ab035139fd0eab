"""Counts torch's out-of-memory errors, without importing it."""

from __future__ import annotations

import sys

from jupyter_gpu.patching import Patch


class RaisedErrors:
    """Counts the OutOfMemoryErrors that reach Python, whoever catches them.

    torch's own `num_ooms` also counts each workspace that cuDNN asks for and then does without.
    """

    def __init__(self) -> None:
        self.count = 0
        self._patch: Patch | None = None
        self._closed = False

    def watch(self) -> None:
        """Starts counting, if torch has been imported by now."""
        if self._patch or self._closed:
            return
        kind = vars(sys.modules.get("torch", sys)).get("OutOfMemoryError")
        if kind is None or "__init__" in vars(kind):
            return

        def counted(error: RuntimeError, *args: object) -> None:
            self.count += 1
            RuntimeError.__init__(error, *args)

        self._patch = Patch(kind, "__init__", counted)
        self._patch.apply()

    def close(self) -> None:
        self._closed = True
        if self._patch:
            self._patch.take_back()
