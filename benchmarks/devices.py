"""The clock and the allocator of the device under test, behind one interface."""

from __future__ import annotations

import functools
import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tests.support.capped import CappedCpu, CudaCounters


def clock(device: str) -> float:
    """Wall time on CUDA. On the CPU, this process's CPU time, which other programs disturb less."""
    if device == "cpu":
        return time.process_time()
    torch.cuda.synchronize()
    return time.perf_counter()


class CappedCuda(CudaCounters):
    """CUDA's caching allocator, with the methods of `CappedCpu`."""

    def cap(self, capacity: int | None) -> None:
        torch.cuda.empty_cache()
        total = torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(min(1.0, (capacity or total) / total))

    def failures(self) -> int:
        return torch.cuda.memory_stats().get("num_ooms", 0)


@functools.cache
def allocator(device: str) -> CappedCpu | CappedCuda:
    return CappedCpu() if device == "cpu" else CappedCuda()


def settled(device: str) -> int:
    """The bytes in use once garbage is gone. The peak starts again from there."""
    gc.collect()
    allocator(device).reset_peak()
    return allocator(device).live()


def freeze_heap() -> None:
    """Keeps what was imported out of later collections, which would dwarf a short job's time."""
    gc.collect()
    gc.freeze()


@contextmanager
def capped(device: str, capacity: int | None) -> Iterator[None]:
    allocator(device).cap(capacity)
    try:
        yield
    finally:
        allocator(device).cap(None)
