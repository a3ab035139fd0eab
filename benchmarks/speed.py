"""The time of a step under `fitbatch`, against the same step without it.

Each contender has a process of its own, so that the baseline runs on an unpatched torch while the
other stays inside one long `with fitbatch()` block. They take turns, a step at a time, and each
figure is the median of the ratios of neighbouring steps.
"""

from __future__ import annotations

import multiprocessing
import os
import statistics
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from dataclasses import dataclass, replace
from io import StringIO
from multiprocessing.connection import Connection
from unittest import mock

import torch

from benchmarks import tables
from benchmarks.devices import allocator, capped, clock, settled
from benchmarks.training import Settings, Training
from jupyter_gpu import fitbatch
from tests.fitting.harness import only_paged

PARTS = 4
WARM_TURNS = 5
_WITH_BLOCKS = "transformer", "conv_net"
TINY_STEPS = 50  # in one turn, since one is too short for the clock
# glibc keeps freed memory, as CUDA's allocator does. Otherwise page faults drown small differences.
_KEEP_FREED = {"MALLOC_TRIM_THRESHOLD_": str(2**32), "MALLOC_MMAP_MAX_": "0"}


@dataclass(frozen=True)
class Contender:
    model: str
    loss: str = "built-in"
    fit: bool = False
    split: bool = False  # into PARTS micro-batches: by fitbatch if `fit`, or else by hand
    memory: float | None = None  # a share of the plain step's peak
    checkpoints: bool = False  # on every block of the step that is not under fitbatch
    pages: bool = False  # whether no step is recorded


def _turns(settings: Settings, contender: Contender) -> Iterator[float]:
    """Yields the seconds that a step took, for as long as it is asked."""
    device = settings.device
    if contender.memory:
        allocator(device)
    training = Training(settings, contender.model, contender.loss)
    size = training.batch // PARTS if contender.split else None
    steps = TINY_STEPS if contender.model == "tiny_mlp" else 1
    with ExitStack() as stack:
        if contender.checkpoints:
            training.checkpoint_blocks()
        if contender.memory:
            training.step()
            settled(device)
            training.step()
        if contender.fit:
            for module in training.model.modules():
                vars(module).pop("forward", None)
            if contender.memory:
                stack.enter_context(
                    capped(device, int(contender.memory * allocator(device).peak()))
                )
            if contender.pages:
                stack.enter_context(only_paged())
            stack.enter_context(redirect_stderr(StringIO()))
            fit = stack.enter_context(fitbatch(micro_batch=size))
        while True:
            start = clock(device)
            for _ in range(steps):
                training.step(None if contender.fit else size)
            took = clock(device) - start
            if contender.fit:
                report, pressed = fit.report, contender.split or contender.memory
                assert report.exact and bool(report.sizes) == bool(pressed), report
            yield took / steps


def _serve(pipe: Connection, settings: Settings) -> None:
    torch.set_num_threads(1)
    turns = None
    while (request := pipe.recv()) != "stop":
        if request == "turn":
            pipe.send(next(turns))
        else:
            if turns:
                turns.close()
            turns = _turns(settings, request)
    if turns:
        turns.close()


@contextmanager
def _two_workers(settings: Settings) -> Iterator[list[Connection]]:
    context, pipes, workers = multiprocessing.get_context("spawn"), [], []
    with mock.patch.dict(os.environ, _KEEP_FREED):
        for _ in range(2):
            ours, theirs = context.Pipe()
            workers.append(context.Process(target=_serve, args=(theirs, settings), daemon=True))
            workers[-1].start()
            theirs.close()
            pipes.append(ours)
    try:
        yield pipes
    finally:
        for pipe, worker in zip(pipes, workers, strict=True):
            if worker.is_alive():
                pipe.send("stop")
            worker.join()


def _race(pipes: list[Connection], pairs: int, *contenders: Contender) -> list[str]:
    """The cells of a row: both times, the median ratio, and its quartiles."""
    times: list[list[float]] = [[], []]
    for pipe, contender in zip(pipes, contenders, strict=True):
        pipe.send(contender)
    for turn in range(WARM_TURNS + pairs):
        for side in (0, 1) if turn % 2 else (1, 0):
            pipes[side].send("turn")
            times[side].append(pipes[side].recv())
    baseline, ours = (side[WARM_TURNS:] for side in times)
    ratios = [b / a for a, b in zip(baseline, ours, strict=True)]
    low, ratio, high = statistics.quantiles(ratios, n=4)
    medians = [f"{1000 * statistics.median(side):.3g} ms" for side in (baseline, ours)]
    return [*medians, f"{ratio:.2f}×", f"{low:.2f}–{high:.2f}"]


_COLUMNS = "Baseline", "fitbatch", "Ratio", "Quartiles"


def steps(settings: Settings) -> None:
    tables.header("Time of a warm step", "Case", "Model", *_COLUMNS)
    cases = [  # the label, the loss, and whether it is split
        ("Nothing runs out", "built-in", False),
        ("Split, built-in loss", "built-in", True),
        ("Split, other loss", "other", True),
    ]
    with _two_workers(settings) as pipes:
        for label, loss, split in cases:
            for model in settings.models:
                pair = (Contender(model, loss, fit, split) for fit in (False, True))
                tables.row(label, model, *_race(pipes, settings.pairs, *pair))
        plain = Contender(settings.models[0])
        noise = _race(pipes, settings.pairs, plain, plain)
        tables.row("Noise: plain against plain", plain.model, *noise)


def recomputation(settings: Settings) -> None:
    title = "A BatchNorm net, against the plain step"
    tables.header(title, "Method", "Cap", *_COLUMNS)
    with _two_workers(settings) as pipes:
        for label, share in ("Paged", 0.75), ("Paged", 0.5), ("Recomputed", 0.75):
            plain = Contender("batchnorm_net", memory=share, pages=label == "Paged")
            cells = _race(pipes, settings.pairs, plain, replace(plain, fit=True))
            tables.row(label, f"{share:.0%} of the plain peak", *cells)
        title = "Against a checkpoint on every block, with that one's memory"
        tables.header(title, "Model", *_COLUMNS)
        for model in (*(m for m in settings.models if m in _WITH_BLOCKS), "batchnorm_net"):
            peer = Contender(model, memory=1, checkpoints=True)
            tables.row(model, *_race(pipes, settings.pairs, peer, replace(peer, fit=True)))
