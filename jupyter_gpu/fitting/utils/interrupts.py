"""Makes an interrupt wait for work that must not stop half way.

On CUDA a plain `optimizer.step()` is over in a few calls. A paged one moves a weight at a time, and
takes long enough for an interrupt to land in its middle.
"""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from jupyter_gpu.patching import Undo

_PATIENCE_S = 10  # after that, a second interrupt goes through: the work may be hanging


class Hold:
    """From `start` to `release`, signals with a handler in Python are noted and not handled."""

    def __init__(self, is_at_work: Callable[[FrameType | None], bool] = lambda _: True) -> None:
        """`is_at_work` is asked at each signal, for work that an error may have ended unseen."""
        self.was_broken = False  # whether an interrupt has gone through in mid-work
        self._is_at_work = is_at_work
        self._handlers: dict[int, Any] = {}
        self._waiting: dict[int, float] = {}  # each signal, with the time at which it first came

    def start(self) -> None:
        """Safe to repeat. Only the main thread ever handles a signal."""
        if self._handlers or threading.current_thread() is not threading.main_thread():
            return
        for number in signal.valid_signals():
            if callable(handler := signal.getsignal(number)):
                self._handlers[number] = handler
                signal.signal(number, self._note)

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self._is_at_work(frame):
            now = time.monotonic()
            if now - self._waiting.setdefault(number, now) < _PATIENCE_S:
                return
            self.was_broken |= number == signal.SIGINT
        self._waiting.pop(number, None)
        self._handlers[number](number, frame)

    def release(self) -> None:
        """Safe to repeat. It raises what the handlers of the waiting signals raise."""
        handlers = dict(self._handlers)
        for number, handler in handlers.items():
            if signal.getsignal(number) == self._note:  # or else the work has set one of its own
                signal.signal(number, handler)
        self._handlers.clear()
        while self._waiting:
            number, _ = self._waiting.popitem()
            signal.raise_signal(number)


class held_back(Undo):
    """A `Hold` for the length of a block."""

    def __init__(self) -> None:
        self._hold = Hold()
        super().__init__(self._hold.release)

    def __enter__(self) -> None:
        super().__enter__()
        self._hold.start()
