"""Stops a cell with a `MemoryError` just before Linux would kill its kernel for RAM.

The error is raised by a handler of SIGINT, the signal of an interrupt. So it ends a wait for a
DataLoader, and code that holds interrupts back, as a paged `optimizer.step()` does, holds it back
too. One native call that takes all the RAM cannot be stopped, since a handler runs only after it.

A loop that skips bad batches with `except Exception` catches that error too. If the RAM goes on
falling, the next stop is a `ForcedStop`, which such a loop lets through.
"""

from __future__ import annotations

import logging
import math
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from types import FrameType
from typing import Any

from jupyter_gpu.advice import growth
from jupyter_gpu.monitor.pressure import Pressure, PressureWatch
from jupyter_gpu.units import format_bytes

_log = logging.getLogger(__name__)

# A cell is stopped with between these two left, sooner the faster it grows. Both are well below
# the 512 MiB that the engine's paging leaves free, so paging alone never stops a cell.
_LEAST_ROOM = 96 << 20
_MOST_ROOM = 256 << 20
_REACTION_S = 0.2
_GROWN = 24 << 20  # less than this is no growth: a host that is full but steady stops nothing
_SHARE_FOR_TRIMS = 0.1  # of the time of a cell that goes on after a stop
_MOST_NAMED = 3
_WORTH_NAMING = 0.1  # of all the growth
_MANY_ITEMS = 8


class ForcedStop(KeyboardInterrupt):
    """Has the text of the `MemoryError` that should take its place once it has left the cell."""


class RamGuard:
    """Guards its block. It does nothing off the main thread, and on systems that kill nothing."""

    def __init__(
        self,
        watch: PressureWatch,
        variables: Callable[[], Mapping[str, object]],
        may_stop: Callable[[], bool],
    ) -> None:
        """`may_stop` says whether the main thread is in the user's code at this moment."""
        self._watch = watch
        self._variables = variables
        self._may_stop = may_stop
        self._cleanup = ExitStack()
        self._lock = threading.Lock()  # so that no signal is sent once the block is left
        self._is_active = False
        self._alarm: Pressure | None = None  # for which a signal is under way
        self._last: Pressure | None = None
        self._room = -math.inf  # the most that there has been since the last alarm
        self._has_stopped = False  # and no memory has come back since
        self._room_at_stop = 0
        self._next_trim = -math.inf

    def __enter__(self) -> None:
        from jupyter_gpu.ram import resident  # it imports psutil

        is_main = threading.current_thread() is threading.main_thread()
        self._previous: Any = signal.getsignal(signal.SIGINT)
        if sys.platform != "linux" or not is_main or not callable(self._previous):
            return
        self._before = self._measure({})
        try:
            self._least_own = resident()
            self._started_before = _held_by_children()
        except Exception:
            _log.debug("The cell runs without a guard", exc_info=True)
            return
        signal.signal(signal.SIGINT, self._on_signal)
        self._is_active = True
        self._cleanup.callback(self._restore_handler)
        self._cleanup.callback(self._watch.subscribe(self._on_pressure))

    def __exit__(self, *_: object) -> None:
        self._is_active = False  # first, since the handler must not raise while the lock is held
        with self._lock:
            self._cleanup.close()

    def _restore_handler(self) -> None:
        """One that the cell has set stays. If that calls ours, ours passes the signal on."""
        if signal.getsignal(signal.SIGINT) == self._on_signal:
            signal.signal(signal.SIGINT, self._previous)
        self._alarm = None

    def _on_pressure(self, ram: Pressure) -> None:
        """On the watch's thread. It sends no second signal before the first has been handled."""
        ram = self._with_the_latest_growth(ram)
        if self._has_stopped and (began := time.monotonic()) >= self._next_trim:
            ram = _without_what_is_freed(ram)  # has the cell freed memory, or ignored the error?
            self._next_trim = began + (time.monotonic() - began) / _SHARE_FOR_TRIMS
        self._room = max(self._room, ram.room)
        self._least_own = min(self._least_own, ram.own)  # a cell may first free its last results
        if ram.room > self._room_at_stop + _GROWN:
            self._has_stopped = False
        if not _is_nearly_full(ram) or self._room - ram.room < _GROWN:
            return
        with self._lock:
            if self._is_active and not self._alarm and callable(signal.getsignal(signal.SIGINT)):
                self._alarm, self._room = ram, ram.room
                signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)

    def _with_the_latest_growth(self, ram: Pressure) -> Pressure:
        """A cell that has been reusing freed memory starts to grow at full speed, all at once."""
        last, self._last = self._last, ram
        if last is None or ram.time <= last.time:
            return ram
        latest = (last.room - ram.room) / (ram.time - last.time)
        return replace(ram, growth=max(ram.growth, latest))

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if (ram := self._alarm) is None:  # the user's own interrupt
            self._previous(number, frame)
            return
        try:
            if not (self._is_active and self._may_stop()):
                return
            # Here and not before the signal, since here the cell stands still.
            ram = _without_what_is_freed(ram)
            if _is_nearly_full(ram) and (text := self._explain(ram, frame)):
                was_ignored = self._has_stopped
                self._room_at_stop = ram.room
                self._has_stopped = True
                self._room = -math.inf  # only what the cell takes from now on calls for another
                raise ForcedStop(text) if was_ignored else MemoryError(text)
        finally:
            self._alarm = None  # only now, or a second signal could strike while this one explains

    def _explain(self, ram: Pressure, frame: FrameType | None) -> str | None:
        """None if it is another program that grew, which stopping this cell would not help."""
        own = max(ram.own - self._least_own, 0)
        started = max(_held_by_children() - self._started_before, 0)
        if own + started < _GROWN:
            return None
        grown = self._grown_variables(frame, own)
        if started > _WORTH_NAMING * (own + started):
            size = format_bytes(started)
            grown.append(f"the processes that it started, such as DataLoader workers, by {size}")
        if not grown:
            grown.append(
                f"the kernel by {format_bytes(own)}, in no variable that could be measured"
            )
        return (
            f"the cell was stopped with {format_bytes(ram.room)} of the host's "
            f"{format_bytes(ram.total)} of RAM left, before the system would kill the kernel. "
            f"What grew: {'; '.join(grown)}. The notebook's variables are still there. Delete what "
            "you do not need with %gpu free NAME, and keep less in each step."
        )

    def _grown_variables(self, frame: FrameType | None, total: int) -> list[str]:
        """In words, largest first. `total` is by how much the kernel itself has grown."""
        if total < _GROWN:
            return []
        now = self._measure(growth.users_locals(frame))
        changes = {name: now[name].since(self._before.get(name)) for name in now}
        names = [name for name, change in changes.items() if change.size > _WORTH_NAMING * total]
        names.sort(key=lambda name: -changes[name].size)
        if not names:  # what the items hold may not show, as a graph does not
            names = [name for name, change in changes.items() if change.items >= _MANY_ITEMS]
            names.sort(key=lambda name: -changes[name].items)
            return [f"{name} by {changes[name].items:,} items" for name in names[:_MOST_NAMED]]
        return [
            f"{name} by about {format_bytes(changes[name].size)}" for name in names[:_MOST_NAMED]
        ]

    def _measure(self, more: Mapping[str, object]) -> dict[str, growth.Extent]:
        try:
            return growth.measure({**self._variables(), **more})
        except Exception:  # another thread may change a container meanwhile
            _log.debug("The variables could not be measured", exc_info=True)
            return {}


def _is_nearly_full(ram: Pressure) -> bool:
    return ram.room < min(_LEAST_ROOM + max(ram.growth, 0) * _REACTION_S, _MOST_ROOM)


def _without_what_is_freed(ram: Pressure) -> Pressure:
    """The reading once glibc has given back what the cell has freed, which looked used in it."""
    from jupyter_gpu.ram import give_back_freed, resident

    give_back_freed()
    freed = max(ram.own - resident(), 0)
    return replace(ram, room=ram.room + freed, own=ram.own - freed)


def _held_by_children() -> int:
    """A forked worker shares most of its pages, so only its proportional share of those counts."""
    import psutil

    held = 0
    for child in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):  # it has ended
            held += child.memory_full_info().pss
    return held
