"""A host as small as Colab's, in proportion to the card."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import psutil

RESERVE = 512 << 20  # what the product leaves alone. It is reported as free, and not to be used


class _Heap(ctypes.Structure):
    """glibc's `mallinfo2`."""

    _names = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = [(name, ctypes.c_size_t) for name in _names.split()]


def _allocated() -> int:
    read = ctypes.CDLL(None).mallinfo2
    read.restype = _Heap
    heap = read()
    return heap.uordblks + heap.hblkhd


def _shared() -> int:
    """The mappings that `mmap.mmap(-1, size)` makes."""
    total = 0
    for line in Path("/proc/self/maps").read_text().splitlines():
        if "/dev/zero" in line:
            start, end = line.split()[0].split("-")
            total += int(end, 16) - int(start, 16)
    return total


class SmallHost:
    """Has `psutil` report what is left of it. The card's own memory does not count.

    Nothing stops a process that takes more, so a test compares `peak` with `size`.
    """

    def __init__(self, size: int, pinned_by_torch: Callable[[], int]) -> None:
        self.size = size
        self.peak = 0  # of `used`, at the times when anyone asked
        self._pinned_by_torch = pinned_by_torch
        self._start = self.total()
        self._real = psutil.virtual_memory()
        self._patch = mock.patch.object(psutil, "virtual_memory", self._report)

    def total(self) -> int:
        return _allocated() + _shared() + self._pinned_by_torch()

    def used(self) -> int:
        used = self.total() - self._start
        self.peak = max(self.peak, used)
        return used

    def _report(self):
        total = self.size + RESERVE
        return self._real._replace(total=total, available=total - self.used())

    def __enter__(self) -> SmallHost:
        self._patch.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.used()
        self._patch.stop()
