"""What a step costs the host, which is what a fast card waits for.

It runs on the simulated card, with models as deep as real ones and hardly any width. Host time is
the process's CPU time less that of the kernels. Waits and launches are exact counts.
"""

from __future__ import annotations

import contextlib
import io
import itertools
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import NamedTuple

from tests.support import card

CARD = card.plug_in() if __name__ == "__main__" else None  # before torch is imported

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import jupyter_gpu
from benchmarks import tables
from benchmarks.devices import freeze_heap

STEPS, BATCH, MICRO_BATCH = 12, 16, 4
Built = tuple[nn.Module, tuple[Tensor, Tensor], Callable[[Tensor, Tensor], Tensor]]


def costs(rounds: int) -> None:
    """In a process of its own, since the card has to be there from the start."""
    if reason := card.why_unavailable():
        print(f"\nNo figures for the host: {reason}")
    else:
        subprocess.run([sys.executable, "-m", "benchmarks.host", str(rounds)], check=True)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        stages = ((nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4), nn.ReLU()) for _ in range(3))
        self.body = nn.Sequential(*itertools.chain(*stages))

    def forward(self, x: Tensor) -> Tensor:
        return x + self.body(x)


def resnet() -> Built:
    blocks = (Block() for _ in range(16))
    model = nn.Sequential(*blocks, nn.Flatten(), nn.Linear(4 * 256, 5)).cuda()
    batch = torch.randn(BATCH, 4, 16, 16).cuda(), torch.randint(5, (BATCH,)).cuda()
    return model, batch, lambda x, y: F.cross_entropy(model(x), y)


def contrastive() -> Built:
    model, batch, _ = resnet()

    def loss(x: Tensor, _: Tensor) -> Tensor:
        features = model(x)
        return (features @ features.T).logsumexp(1).mean()

    return model, batch, loss


def bert() -> Built:
    from transformers import BertConfig, BertForSequenceClassification

    config = BertConfig(vocab_size=50, hidden_size=16, num_attention_heads=2, intermediate_size=32)
    model = BertForSequenceClassification(config).cuda().train()
    batch = torch.randint(50, (BATCH, 24)).cuda(), torch.randint(2, (BATCH,)).cuda()
    return model, batch, lambda x, y: model(input_ids=x, labels=y).loss


class Cost(NamedTuple):
    """The medians over a run's steps, and the seconds of the whole run."""

    step: float
    waits: float
    launches: float
    run: float


def _now() -> tuple[float, int, int]:
    counts = CARD.counters()
    return time.process_time() - counts["kernel_ns"] / 1e9, counts["syncs"], counts["launches"]


def measure(build: Callable[[], Built], split: bool, fit: bool) -> Cost:
    torch.manual_seed(0)
    model, batch, loss = build()
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    parts = BATCH // MICRO_BATCH if split and not fit else 1
    size = MICRO_BATCH if split else None
    marks = [_now()]
    with (
        contextlib.redirect_stderr(io.StringIO()),
        jupyter_gpu.fitbatch(micro_batch=size) if fit else contextlib.nullcontext(),
    ):
        for _ in range(STEPS):
            optimizer.zero_grad()
            for part in zip(*(tensor.chunk(parts) for tensor in batch), strict=True):
                (loss(*part) / parts).backward()
            optimizer.step()
            marks.append(_now())
    run = _now()[0] - marks[0][0]
    steps = [[b - a for a, b in zip(*pair, strict=True)] for pair in itertools.pairwise(marks)]
    return Cost(*map(statistics.median, zip(*steps, strict=True)), run)


def main(rounds: int) -> None:
    torch.set_num_threads(1)
    tables.header(
        f"The host's share of {STEPS} steps, on the simulated card",
        *("Case", "Model", "Baseline step", "Settled step", "Whole run", "Launches", "Extra waits"),
    )
    for split, build in itertools.product((False, True), (resnet, bert, contrastive)):
        measure(build, split, True)  # which loads everything
        freeze_heap()
        pairs = [[measure(build, split, fit) for fit in (False, True)] for _ in range(rounds)]
        ratios = (
            statistics.median(getattr(ours, name) / getattr(base, name) for base, ours in pairs)
            for name in ("step", "run", "launches")
        )
        tables.row(
            *("Split" if split else "Nothing runs out", build.__name__),
            f"{1000 * statistics.median(base.step for base, _ in pairs):.0f} ms",
            *(f"{ratio:.2f}×" for ratio in ratios),
            f"{pairs[0][1].waits - pairs[0][0].waits:g}",
        )


if __name__ == "__main__":
    main(int(sys.argv[1]))
