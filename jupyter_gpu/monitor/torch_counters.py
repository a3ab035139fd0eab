"""torch's own counters, read only if the user has imported it and started CUDA.

Nearly everything else in `torch.cuda` would start CUDA or create a context.
"""

from __future__ import annotations

import sys
from dataclasses import dataclass
from functools import lru_cache
from typing import Any


@dataclass(frozen=True, slots=True)
class Counters:
    tensors: int
    cache: int
    tensors_peak: int


def started() -> bool:
    """Whether torch has started CUDA in this process."""
    try:
        return bool(sys.modules["torch"].cuda.is_initialized())
    except Exception:  # not imported, or being imported on another thread
        return False


def uuids() -> tuple[str, ...] | None:
    """Those of cuda:0, cuda:1 and so on, without their "GPU-" prefix."""
    try:
        return _uuids(sys.modules["torch"]) if started() else None
    except Exception:
        return None


@lru_cache(maxsize=1)  # they are fixed once CUDA has started
def _uuids(torch: Any) -> tuple[str, ...]:
    devices = range(torch.cuda.device_count())
    return tuple(str(torch.cuda.get_device_properties(device).uuid) for device in devices)


def read_all() -> dict[int, Counters]:
    """By CUDA's index."""
    found = {index: read(index) for index in range(len(uuids() or ()))}
    return {index: counters for index, counters in found.items() if counters is not None}


def read(cuda_index: int) -> Counters | None:
    if not started():
        return None
    try:
        stats = sys.modules["torch"].cuda.memory_stats_as_nested_dict(cuda_index)
        allocated, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]
        cache = max(reserved["current"] - allocated["current"], 0)
        return Counters(allocated["current"], cache, allocated["peak"])
    except Exception:  # a custom allocator keeps no statistics
        return None
