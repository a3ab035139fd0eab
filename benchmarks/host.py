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
from typing import Any, NamedTuple
from unittest import mock

from tests.support import card

CARD = card.plug_in() if __name__ == "__main__" else None  # before torch is imported

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

import jupyter_gpu
from benchmarks import tables, workloads
from benchmarks.devices import freeze_heap
from jupyter_gpu.fitting.execution import Executor

STEPS, BATCH = 12, 16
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


def _llama() -> tuple[nn.Module, tuple[Tensor, Tensor]]:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=50, num_hidden_layers=12, use_cache=False, **sizes)
    x, y = torch.randint(50, (2, BATCH, 24 + STEPS)).cuda()
    return LlamaForCausalLM(config).cuda(), (x, y)


def llama_focal() -> Built:
    model, batch = _llama()
    return model, batch, lambda x, y: workloads.focal(model(input_ids=x).logits, y)


def llama_contrastive() -> Built:
    model, batch = _llama()

    def loss(x: Tensor, _: Tensor) -> Tensor:
        features = model(input_ids=x).logits.mean(1)
        return (features @ features.T).logsumexp(1).mean()

    return model, batch, loss


def llama_read_early() -> Built:
    model, batch, focal = llama_focal()

    def loss(x: Tensor, y: Tensor) -> Tensor:
        value = focal(x, y)
        assert value.isfinite()
        return value

    return model, batch, loss


def bert() -> Built:
    from transformers import BertConfig, BertForSequenceClassification

    config = BertConfig(vocab_size=50, hidden_size=16, num_attention_heads=2, intermediate_size=32)
    model = BertForSequenceClassification(config).cuda().train()
    batch = torch.randint(50, (BATCH, 24)).cuda(), torch.randint(2, (BATCH,)).cuda()
    return model, batch, lambda x, y: model(input_ids=x, labels=y).loss


class Case(NamedTuple):
    label: str
    build: Callable[[], Built]
    parts: int = 1
    has_new_lengths: bool = False


CASES = [
    *(Case("Nothing runs out", build) for build in (resnet, bert, llama_focal)),
    *(Case("4 micro-batches", build, 4) for build in (llama_focal, bert, resnet)),
    *(Case("4, in two passes", build, 4) for build in (llama_contrastive, llama_read_early)),
    Case("8 micro-batches", llama_focal, 8),
    Case("4, and a new length in each step", llama_focal, 4, has_new_lengths=True),
]


class Cost(NamedTuple):
    """The medians over a run's steps, and the seconds of the whole run."""

    step: float
    waits: float
    launches: float
    run: float


def _now() -> tuple[float, int, int]:
    counts = CARD.counters()
    return time.process_time() - counts["kernel_ns"] / 1e9, counts["syncs"], counts["launches"]


def measure(case: Case, fit: bool) -> Cost:
    torch.manual_seed(0)
    model, batch, loss = case.build()
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    parts = 1 if fit else case.parts
    size = BATCH // case.parts if case.parts > 1 else None
    marks = [_now()]
    with (
        contextlib.redirect_stderr(io.StringIO()),
        jupyter_gpu.fitbatch(micro_batch=size) if fit else contextlib.nullcontext(),
    ):
        for step in range(STEPS):
            optimizer.zero_grad()
            now = [x[:, step:].contiguous() for x in batch] if case.has_new_lengths else batch
            for part in zip(*(tensor.chunk(parts) for tensor in now), strict=True):
                (loss(*part) / parts).backward()
            optimizer.step()
            marks.append(_now())
    run = _now()[0] - marks[0][0]
    steps = [[b - a for a, b in zip(*pair, strict=True)] for pair in itertools.pairwise(marks)]
    return Cost(*map(statistics.median, zip(*steps, strict=True)), run)


class _Idle(TorchDispatchMode):
    """The least that anything costs which sees each operator in Python."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return func(*args, **(kwargs or {}))


def _profile(rounds: int) -> None:
    """Of the Llama's step in 4 micro-batches, beside what no recording in Python can go below."""
    case, whole, replays = Case("", llama_focal, 4), Case("", llama_focal), []
    real = Executor.run

    def timed(*args: Any) -> Any:
        start, result = _now()[0], real(*args)
        replays.append(_now()[0] - start)
        return result

    rows = []
    for _ in range(rounds):
        replays.clear()
        with mock.patch.object(Executor, "run", timed):
            ours = measure(case, fit=True).step
        replay = statistics.median(sorted(replays)[-STEPS:])
        with _Idle():
            idle = measure(whole, fit=False).step
        plain, by_hand = (measure(each, fit=False).step for each in (whole, case))
        rows.append(
            [part / by_hand for part in (plain, idle - plain, ours - replay - idle, replay)]
        )
    columns = "Python and autograd, once", "A mode that does nothing", "Recording", "The replay"
    tables.header("The parts of a split step, against accumulation by hand", *columns)
    tables.row(*(f"{statistics.median(column):.2f}×" for column in zip(*rows, strict=True)))


def main(rounds: int) -> None:
    torch.set_num_threads(1)
    tables.header(
        f"The host's share of {STEPS} steps, on the simulated card",
        *("Case", "Model", "Baseline step", "Settled step", "Whole run", "Launches", "Extra waits"),
    )
    for case in CASES:
        measure(case, fit=True)  # which loads everything
        freeze_heap()
        pairs = [[measure(case, fit) for fit in (False, True)] for _ in range(rounds)]
        ratios = (
            statistics.median(getattr(ours, name) / getattr(base, name) for base, ours in pairs)
            for name in ("step", "run", "launches")
        )
        tables.row(
            *(case.label, case.build.__name__),
            f"{1000 * statistics.median(base.step for base, _ in pairs):.0f} ms",
            *(f"{ratio:.2f}×" for ratio in ratios),
            f"{pairs[0][1].waits - pairs[0][0].waits:g}",
        )
    _profile(rounds)


if __name__ == "__main__":
    main(int(sys.argv[1]))
