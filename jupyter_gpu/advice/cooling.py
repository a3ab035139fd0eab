"""Pauses the main thread while a GPU is too hot."""

from __future__ import annotations

import re
import sys
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack

from jupyter_gpu.advice.cards import in_use
from jupyter_gpu.advice.pausing import call_in_main_thread
from jupyter_gpu.monitor.readings import Sample
from jupyter_gpu.monitor.sampler import Sampler

MARGIN = 5  # °C below the limit at which work resumes
_LOWEST, _HIGHEST = 30, 110
_STALE_S = 5.0  # without a reading for this long, work resumes
_GRACE_S = 10.0  # after an interrupt, so that clean-up and the traceback are not paused in turn
_DEGREES = re.compile(r"(\d+(?:\.\d+)?)\s*°?\s*c?", re.IGNORECASE)


def parse_temperature(value: str | float) -> float:
    match = _DEGREES.fullmatch(str(value).strip())
    if not match or not _LOWEST <= float(match[1]) <= _HIGHEST:
        raise ValueError(
            f"{value!r} is not a temperature limit: "
            f"use °C from {_LOWEST} to {_HIGHEST}, such as 80 or 80C"
        )
    return float(match[1])


def _print(line: str) -> None:
    print(line, file=sys.stderr, flush=True)


class Cooling:
    """`with Cooling(80):` pauses its block above 80 °C, and resumes it at 75 °C.

    It starts a sampler of its own unless it is given one. `say` gets a line for each change.
    """

    def __init__(
        self,
        limit: str | float,
        sampler: Sampler | None = None,
        say: Callable[[str], object] = _print,
    ) -> None:
        self.limit = parse_temperature(limit)
        self.pauses = 0
        self._given = sampler
        self._say = say
        self._cleanup = ExitStack()
        self._lock = threading.Lock()  # for marks; never taken while the main thread waits
        self._active = False
        self._reason = ""  # of the pause that is marked
        self._pending = False  # the main thread waits, or has been asked to
        self._hold_until = self._spared_until = 0.0

    @property
    def paused(self) -> bool:
        return self._pending

    def summary(self) -> str | None:
        if not self.pauses:
            return None
        times = "once" if self.pauses == 1 else f"{self.pauses} times"
        return f"Paused {times} to cool down from above {self.limit:g} °C."

    def __enter__(self) -> Cooling:
        if threading.current_thread() is not threading.main_thread():
            raise ValueError("a temperature limit can only pause the main thread")
        self._sampler = self._given or Sampler()
        with ExitStack() as cleanup:
            if self._given is None:
                cleanup.callback(self._sampler.close)
            first = self._sampler.latest or self._sampler.sample()
            if first is None or _hottest(first) is None:
                _print(f"No GPU reports its temperature: nothing pauses at {self.limit:g} °C.")
            cleanup.callback(self._sampler.subscribe(self._observe, first=True))
            self._cleanup = cleanup.pop_all()
        self._active = True
        return self

    def __exit__(self, *_: object) -> None:
        self._active = False
        with self._cleanup, self._lock:
            self._end_mark()

    def _observe(self, sample: Sample) -> None:
        """On the sampler's thread. Each hot reading extends the pause by a few seconds only."""
        hottest, now = _hottest(sample), time.monotonic()
        with self._lock:
            if not self._active:
                return
            if hottest is None or hottest[0] <= self.limit - MARGIN:
                self._hold_until = 0
                self._end_mark()
            elif self._pending:
                self._hold_until = now + _STALE_S
                self._mark(*hottest)
            else:
                self._end_mark()
                if hottest[0] > self.limit and now >= self._spared_until:
                    self._pause(*hottest)

    def _mark(self, degrees: float, index: int) -> None:
        """Again within a pause, whenever the temperature has changed."""
        reason = f"GPU {index} is at {degrees:g} °C, resuming at {self.limit - MARGIN:g} °C"
        if reason != self._reason:
            self._reason = reason
            self._sampler.history.mark("pause", reason)

    def _pause(self, degrees: float, index: int) -> None:
        self._mark(degrees, index)
        self._say(f"Paused: {self._reason}.")
        self._hold_until, self._pending = time.monotonic() + _STALE_S, True
        if not call_in_main_thread(self._wait):
            self._pending = False

    def _end_mark(self) -> None:
        if self._reason:
            self._reason = ""
            self._sampler.history.mark("resume")
            if self._active:
                self._say("Resumed.")

    def _wait(self) -> None:
        """On the main thread, between any two bytecodes: it must not take a lock or print."""
        waited = False
        try:
            while self._active and time.monotonic() < self._hold_until:
                waited = True
                time.sleep(0.05)
        except BaseException:
            self._spared_until = time.monotonic() + _GRACE_S
            raise
        finally:
            self.pauses += waited
            self._pending = False


def _hottest(sample: Sample) -> tuple[float, int] | None:
    readings = ((gpu.temperature, gpu.index) for gpu in in_use(sample))
    return max(((degrees, i) for degrees, i in readings if degrees is not None), default=None)
