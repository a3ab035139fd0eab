"""The largest batch that fits each card."""

from __future__ import annotations

from dataclasses import dataclass

from jupyter_gpu.advice.cards import reserved
from jupyter_gpu.advice.scale.measure import Scaling
from jupyter_gpu.monitor.readings import Gpu, Sample

HEADROOM = 0.1  # for fragmentation, and the workspaces of cuDNN and cuBLAS
_CONTEXT = 500 * 2**20  # an allowance for CUDA's own share of a card that is not yet in use
_COMMON_GIB = (8, 16, 24, 80)


@dataclass(frozen=True)
class Fit:
    gpu: Gpu | None  # None for a card that is only supposed
    room: int  # what the step could have, or the size of a supposed card
    batch: int


def fits(scaling: Scaling, sample: Sample | None) -> list[Fit]:
    """For the cards that this kernel can see or, without any, for empty ones of common sizes."""

    def largest(room: int) -> int:
        return scaling.memory.largest_batch(int(room * (1 - HEADROOM)))

    found = []
    for gpu in sample.shown if sample else ():
        free = gpu.usable.memory_free
        if sample and gpu.shares_ram and sample.host.memory_total and sample.host.memory_used:
            free = sample.host.memory_total - sample.host.memory_used
        if free is not None:
            own = (gpu.cache or 0) + scaling.resident.get(f"cuda:{gpu.cuda_index}", 0)
            room = max(free + own - (0 if reserved(gpu) else _CONTEXT), 0)
            found.append(Fit(gpu, room, largest(room)))
    return found or [Fit(None, n * 2**30, largest(n * 2**30 - _CONTEXT)) for n in _COMMON_GIB]
