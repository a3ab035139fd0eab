"""The RAM that this process may use: the machine's, within the limits of its container.

On Linux a limit belongs to a control group, and that of any group above it applies too. The system
takes back the page cache before it kills a process, so the cache does not count as used.
"""

from __future__ import annotations

import ctypes
import functools
import math
import mmap
import os
import sys
import time
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import psutil

_LIMITS_EVERY_S = 30  # they seldom change
_LONGEST_FILE = 1 << 14


@dataclass(frozen=True, slots=True)
class Ram:
    used: int
    total: int
    room: int  # what can still be taken before a process is killed: free RAM, and swap


@dataclass(frozen=True, slots=True)
class _Version:
    """The names in one version of control groups."""

    mount: str
    limit: str
    usage: str
    cache: tuple[str, ...]  # keys of memory.stat
    swap_limit: str
    swap_usage: str
    swap_includes_ram: bool


# By the controller that /proc/self/cgroup names, which is none in version 2.
_VERSIONS = {
    "": _Version(
        mount="sys/fs/cgroup",
        limit="memory.max",
        usage="memory.current",
        cache=("active_file", "inactive_file", "slab_reclaimable"),
        swap_limit="memory.swap.max",
        swap_usage="memory.swap.current",
        swap_includes_ram=False,
    ),
    "memory": _Version(
        mount="sys/fs/cgroup/memory",
        limit="memory.limit_in_bytes",
        usage="memory.usage_in_bytes",
        cache=("total_active_file", "total_inactive_file"),
        swap_limit="memory.memsw.limit_in_bytes",
        swap_usage="memory.memsw.usage_in_bytes",
        swap_includes_ram=True,
    ),
}


@dataclass(frozen=True, slots=True)
class _Group:
    folder: str  # joining paths with pathlib would cost as much as reading them
    version: _Version
    limit: int

    def read(self, swap_free: int) -> tuple[int, int]:
        """The group's free RAM, and how much of the machine's free swap it may take."""
        names = self.version
        usage = int(_text(f"{self.folder}/{names.usage}"))
        cache = sum(_counters(f"{self.folder}/memory.stat", names.cache).values())
        swap_limit = _limit(f"{self.folder}/{names.swap_limit}") if swap_free else None
        if swap_limit is not None:
            allowed = swap_limit - int(_text(f"{self.folder}/{names.swap_usage}"))
            if names.swap_includes_ram:
                allowed -= self.limit - usage
            swap_free = min(swap_free, max(allowed, 0))
        return min(max(self.limit - usage + cache, 0), self.limit), swap_free


class RamMeter:
    """Reads /proc and /sys under `root`."""

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root
        self._meminfo = str(root / "proc/meminfo")
        self._groups: list[_Group] = []
        self._expires = -math.inf

    def read(self) -> Ram | None:
        try:
            return self._read_linux() if sys.platform == "linux" else _read_elsewhere()
        except (OSError, ValueError, KeyError, psutil.Error):
            self._expires = -math.inf  # a group may be gone
            return None

    def available(self) -> int:
        """Without swap. Unlike `read`, it always has an answer, and may give up the GIL."""
        machine = psutil.virtual_memory()
        free: int = machine.available
        try:
            for group in self._groups_below(machine.total):
                free_in_group, _ = group.read(swap_free=0)
                free = min(free, free_in_group)
        except (OSError, ValueError):
            self._expires = -math.inf  # a group may be gone
        return free

    def _read_linux(self) -> Ram:
        machine = _counters(self._meminfo, ("MemTotal:", "MemAvailable:", "SwapFree:"))
        total = machine["MemTotal:"] * 1024
        free = machine["MemAvailable:"] * 1024
        swap_free = machine.get("SwapFree:", 0) * 1024
        room = free + swap_free
        for group in self._groups_below(total):
            free_in_group, swap_of_group = group.read(swap_free)
            total = min(total, group.limit)
            free = min(free, free_in_group)
            room = min(room, free_in_group + swap_of_group)
        return Ram(total - free, total, room)

    def _groups_below(self, total: int) -> list[_Group]:
        """Those whose limit is less than the machine's RAM."""
        if time.monotonic() >= self._expires:
            self._groups = [group for group in self._find_groups() if group.limit < total]
            self._expires = time.monotonic() + _LIMITS_EVERY_S
        return self._groups

    def _find_groups(self) -> list[_Group]:
        """Those with a limit. A container may see only the top, which is then its own group."""
        listing = self._root / "proc/self/cgroup"
        groups = []
        for line in listing.read_text().splitlines() if listing.exists() else ():
            _, controllers, path = line.split(":", 2)
            own = PurePosixPath(path.lstrip("/"))
            for controller in _VERSIONS.keys() & controllers.split(","):
                version = _VERSIONS[controller]
                for place in (own, *own.parents):
                    folder = self._root / version.mount / place
                    if limit := _limit(str(folder / version.limit)):
                        groups.append(_Group(str(folder), version, limit))
        return groups


_meter = RamMeter()  # which remembers the limits


def available() -> int:
    """The RAM that can still be taken, without swap."""
    return _meter.available()


def resident() -> int:
    """The bytes of this process that are in RAM."""
    if sys.platform != "linux":
        return psutil.Process().memory_info().rss
    return int(_text("/proc/self/statm").split()[1]) * mmap.PAGESIZE


def give_back_freed() -> None:
    """glibc keeps what a process has freed in the middle of its heap, until it is asked for it.

    The system counts that as used. So call this before concluding that the RAM has run out.
    It keeps the GIL, so that no Python takes more meanwhile. On a large heap that takes 0.1 s.
    """
    if sys.platform == "linux" and hasattr(_libc(), "malloc_trim"):
        _libc().malloc_trim(0)


def _read_elsewhere() -> Ram:
    memory = psutil.virtual_memory()
    return Ram(memory.total - memory.available, memory.total, memory.available)


def _limit(path: str) -> int | None:
    try:
        return int(_text(path))
    except (OSError, ValueError):  # no such group, or "max"
        return None


def _counters(path: str, names: tuple[str, ...]) -> dict[str, int]:
    """Those of the names that begin a line of the file, each with the number after it."""
    lines = (line.split() for line in _text(path).splitlines() if line.startswith(names))
    return {name: int(number) for name, number, *_ in lines if name in names}


def _text(path: str) -> str:
    """Reads one of the system's small files without giving up the GIL.

    Python's own `open` gives it up five times. A cell that is filling the RAM would get it each
    time, and the reading would be hundreds of megabytes old by the time it was complete.
    """
    libc = _libc()
    descriptor = libc.open(os.fsencode(path), os.O_RDONLY | os.O_CLOEXEC)
    if descriptor < 0:
        raise OSError(f"cannot open {path}")
    try:
        buffer = ctypes.create_string_buffer(_LONGEST_FILE)
        libc.read(descriptor, buffer, ctypes.c_size_t(_LONGEST_FILE))
        return buffer.value.decode()
    finally:
        libc.close(descriptor)


@functools.cache
def _libc() -> ctypes.PyDLL:
    return ctypes.PyDLL(None)  # unlike a CDLL, it keeps the GIL during a call
