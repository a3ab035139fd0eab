"""Follows the host's RAM while a cell runs, more closely the less of it is left.

A sample a second is too slow for that: a cell can take a gigabyte in between. It has a thread of
its own, since the sampler's may hang in the driver.
"""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from jupyter_gpu.monitor import clock

_log = logging.getLogger(__name__)

_LOW_SHARE = 0.1
_LOW_AT_LEAST = 256 << 20
_LOW_AT_MOST = 4 << 30
_SOON_S = 3  # RAM that would be gone within this time is running out, however much is left
_FASTEST_GROWTH = 4 << 30  # bytes a second; the next look comes before that could use up the room
_SHORTEST_WAIT_S = 0.03
_LONGEST_WAIT_S = 1.0
_GROWTH_OVER_S = 0.5


def is_low(free: int, total: int) -> bool:
    """Less than a tenth is free, within bounds that suit very small and very large hosts."""
    return free < min(max(total * _LOW_SHARE, _LOW_AT_LEAST), _LOW_AT_MOST)


@dataclass(frozen=True, slots=True)
class Pressure:
    time: float
    used: int
    total: int
    room: int  # free RAM and swap
    growth: float  # bytes a second, of late
    own: int  # of the used bytes, this process's

    @property
    def is_running_out(self) -> bool:
        return is_low(self.room, self.total) or self.room < self.growth * _SOON_S


class PressureWatch:
    """Reads while anyone subscribes, and sleeps otherwise. The thread starts on first use."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._subscribers: list[Callable[[Pressure], object]] = []
        self._thread = threading.Thread(target=self._run, name="jupyter_gpu ram", daemon=True)
        self._closed = threading.Event()

    def subscribe(self, callback: Callable[[Pressure], object]) -> Callable[[], None]:
        """Calls back on the watch's thread, latest subscriber first. Returns what ends it."""
        with self._changed:
            self._subscribers.insert(0, callback)
            if self._thread.ident is None:
                self._thread.start()
            self._changed.notify_all()

        def unsubscribe() -> None:
            with self._changed:
                self._subscribers.remove(callback)

        return unsubscribe

    def close(self) -> None:
        with self._changed:
            self._closed.set()
            self._changed.notify_all()
        if self._thread.is_alive():
            self._thread.join(timeout=5)

    def _run(self) -> None:
        from jupyter_gpu.ram import RamMeter, resident  # loading need not wait for them

        meter = RamMeter()
        recent: deque[tuple[float, int]] = deque()  # the time and the room
        wait = _SHORTEST_WAIT_S
        while not self._closed.wait(wait):
            with self._changed:
                if not self._subscribers:
                    self._changed.wait_for(lambda: self._subscribers or self._closed.is_set())
                    recent.clear()
                    wait = _SHORTEST_WAIT_S  # most cells are over by then
                    continue
            try:
                ram, own = meter.read(), resident()
            except OSError:  # as when the process has run out of file descriptors
                ram = None
            if ram is None:
                wait = _LONGEST_WAIT_S
                continue
            growth = _growth(recent, ram.room)
            self._tell(Pressure(clock.now(), ram.used, ram.total, ram.room, growth, own))
            wait = min(max(ram.room / _FASTEST_GROWTH, _SHORTEST_WAIT_S), _LONGEST_WAIT_S)

    def _tell(self, pressure: Pressure) -> None:
        for callback in list(self._subscribers):
            try:
                callback(pressure)
            except Exception:
                _log.debug("A subscriber failed", exc_info=True)


def _growth(recent: deque[tuple[float, int]], room: int) -> float:
    """How fast the room has shrunk. Adds this reading to the recent ones."""
    now = time.monotonic()
    while len(recent) > 1 and now - recent[0][0] > _GROWTH_OVER_S:
        recent.popleft()
    recent.append((now, room))
    then, room_then = recent[0]
    return (room_then - room) / (now - then) if now > then else 0.0
