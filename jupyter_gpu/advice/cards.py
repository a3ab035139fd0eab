"""Which cards a cell's work is on."""

from __future__ import annotations

from jupyter_gpu.monitor.readings import Gpu, Sample


def reserved(gpu: Gpu) -> int:
    """What this process's torch has taken from the card, tensors and cache together."""
    return (gpu.tensors or 0) + (gpu.cache or 0)


def in_use(sample: Sample) -> tuple[Gpu, ...]:
    """Those on which torch holds memory. Other libraries do not tell: then all that it can see."""
    return tuple(filter(reserved, sample.gpus)) or sample.shown
