"""The process behind a run, and whether it still lives."""

from __future__ import annotations

import functools
import os
import platform
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_SAME_START_S = 1.0
_LONGEST_SILENCE_S = 60  # six missed writes


@dataclass(frozen=True, slots=True)
class Owner:
    machine: str  # where its PID has a meaning
    pid: int
    born: float  # tells it from a later process with the same PID

    @classmethod
    def this_process(cls) -> Owner:
        return cls(this_machine(), os.getpid(), _birth(os.getpid()) or 0)

    def is_alive(self, silence: float) -> bool:
        """Of a process on another machine, only the seconds since it last wrote are known."""
        if self.machine != this_machine():
            return silence < _LONGEST_SILENCE_S
        born = _birth(self.pid)
        return born is not None and abs(born - self.born) < _SAME_START_S


@functools.cache
def this_machine() -> str:
    """A home folder may be shared by machines and containers, and PIDs start anew at each boot."""
    parts = [platform.node()]
    with suppress(OSError):  # they exist on Linux only
        parts.append(Path("/proc/sys/kernel/random/boot_id").read_text().strip())
        parts.append(os.readlink("/proc/self/ns/pid"))
    return " ".join(parts)


def _birth(pid: int) -> float | None:
    """None if there is no such process of this user's."""
    import psutil

    # Linux gives a start as the time of boot plus an offset, and the first moves with the clock.
    origin = psutil.boot_time() if sys.platform == "linux" else 0
    try:
        process = psutil.Process(pid)
        return None if process.status() == psutil.STATUS_ZOMBIE else process.create_time() - origin
    except psutil.Error:
        return None
