"""The accuracy of `%gpu scale`, and what the per-cell records cost.

Run `python -m benchmarks.advice` from the repository's root.
"""

from __future__ import annotations

import gc

import torch

from benchmarks.workloads import WORKLOADS
from jupyter_gpu.advice.scale.measure import measure
from tests.support.capped import CappedCpu


def peaks(allocator: CappedCpu, name: str, batch: int, train: bool) -> tuple[int, int]:
    """The peak that `%gpu scale model(x)` predicts, and the allocator's in a real loop."""
    gc.collect()
    baseline = allocator.live()
    work = WORKLOADS[name](batch=batch)
    optimizer = torch.optim.AdamW(work.model.parameters())
    names = {"model": work.model, "x": work.x, "optimizer": optimizer}
    predicted = measure("model(x)", names, train, timed=False).memory.peak(batch)
    gc.collect()
    allocator.reset_peak()
    if train:
        for _ in range(2):  # the second step runs beside the optimizer's state
            optimizer.zero_grad()
            work.loss(work.model, work.x, work.y).backward()
            optimizer.step()
    else:
        with torch.no_grad():
            work.model.eval()(work.x)
    return predicted, allocator.peak() - baseline
