"""Whether the host's time and memory stay flat over a long run, and grow linearly with depth.

On the simulated card, with half of the memory that a step needs. Times are without the kernels'.
"""

from __future__ import annotations

import contextlib
import io
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

from tests.support import card

CARD = card.plug_in() if __name__ == "__main__" else None  # before torch is imported

import psutil
import torch
from torch import nn

import jupyter_gpu
from benchmarks import tables
from benchmarks.devices import freeze_heap, settled

STEPS, STRETCH = 3000, 500
DEPTHS = 24, 240
BATCH, WIDTH = 16, 8


def measure() -> None:
    """In a process of its own, since the card has to be there from the start."""
    if reason := card.why_unavailable():
        print(f"\nNo figures for growth: {reason}")
    else:
        subprocess.run([sys.executable, "-m", "benchmarks.growth"], check=True)


class Block(nn.Module):
    def __init__(self, norm: nn.Module) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Conv1d(WIDTH, WIDTH, 1), norm, nn.GELU(), nn.Dropout(0.1))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x + self.body(x)


def _steps(depth: int, method: str, lengths: list[int]) -> Iterator[float]:
    """Yields the host's seconds for each."""
    norms = (
        nn.GroupNorm(2, WIDTH) if method == "split" else nn.BatchNorm1d(WIDTH) for _ in range(depth)
    )
    model = nn.Sequential(*map(Block, norms)).cuda()
    optimizer = torch.optim.SGD(model.parameters(), 1e-6)

    def step(length: int) -> float:
        start = time.process_time() - CARD.counters()["kernel_ns"] / 1e9
        optimizer.zero_grad()
        model(torch.randn(BATCH, WIDTH, length, device="cuda")).square().mean().backward()
        optimizer.step()
        return time.process_time() - CARD.counters()["kernel_ns"] / 1e9 - start

    base = settled("cuda")
    step(min(lengths))
    CARD.cap((base + CARD.peak()) // 2)
    with contextlib.redirect_stderr(io.StringIO()), jupyter_gpu.fitbatch() as fit:
        yield from map(step, lengths)
    CARD.cap(None)
    assert fit.report.sizes[-1].method == method, fit.report


def main() -> None:
    torch.set_num_threads(1)
    list(_steps(8, "split", [64] * 3))  # which loads everything
    freeze_heap()
    title = f"{STEPS} split steps, each of a length from 200 to 600"
    tables.header(title, "Steps", "Median step", "The process's memory")
    draw, times = random.Random(0), []
    for seconds in _steps(4, "split", [draw.randint(200, 600) for _ in range(STEPS)]):
        times.append(seconds)
        if len(times) % STRETCH == 0:
            median = f"{1000 * statistics.median(times[-STRETCH:]):.1f} ms"
            tables.row(len(times), median, tables.mebibytes(psutil.Process().memory_info().rss))

    columns = "Paged step", "Planned step", "Settled step"
    tables.header(f"{DEPTHS[1]} blocks against {DEPTHS[0]}", "Method", *columns)
    for method in ("split", "recompute"):
        runs = [list(_steps(depth, method, [64] * 7)) for depth in DEPTHS]
        shallow, deep = ([*run[:2], statistics.median(run[2:])] for run in runs)
        tables.row(method, *(f"{b / a:.1f}×" for a, b in zip(shallow, deep, strict=True)))


if __name__ == "__main__":
    main()
