"""The peak memory of a split step, and how many micro-batches `fitbatch` takes under a cap."""

from __future__ import annotations

import math
from contextlib import redirect_stderr
from io import StringIO

import torch

from benchmarks import tables
from benchmarks.devices import allocator, capped, freeze_heap, settled
from benchmarks.speed import PARTS
from benchmarks.training import LOSSES, Settings, Training
from jupyter_gpu import fitbatch

SHARES = (0.5, 0.2)  # of what a plain step needs beyond weights, gradients and optimizer state


def _imported(settings: Settings) -> tuple[str, ...]:
    """The models' names, once everything that they need is loaded."""
    for model in settings.models:
        Training(settings, model)
    freeze_heap()
    return settings.models


def _peak(training: Training, device: str, micro_batch: int | None) -> int:
    """Of the second step, the first that runs beside the optimizer's state."""
    if not training.optimizer.state:
        training.step(micro_batch)
    settled(device)
    training.step(micro_batch)
    return allocator(device).peak()


def peaks(settings: Settings) -> None:
    device = settings.device
    tables.header(
        f"Peak memory in {PARTS} micro-batches, weights and optimizer included",
        *("Model", "Loss", "By hand", "fitbatch", "Ratio"),
    )
    for model in _imported(settings):
        for loss in LOSSES:
            others = settled(device)
            training = Training(settings, model, loss)
            size = training.batch // PARTS
            by_hand = _peak(training, device, size) - others
            with redirect_stderr(StringIO()), fitbatch(micro_batch=size):
                ours = max(_peak(training, device, None) for _ in range(3)) - others
            tables.row(
                model, loss, *map(tables.mebibytes, (by_hand, ours)), f"{ours / by_hand:.2f}×"
            )
            del training


def _fewest(training: Training, device: str) -> int | None:
    """The fewest micro-batches with which accumulation by hand gets through a step."""
    batch = training.batch
    for size in sorted({math.ceil(batch / count) for count in range(1, batch + 1)}, reverse=True):
        settled(device)
        try:
            training.step(size)
        except torch.OutOfMemoryError:
            continue
        return math.ceil(batch / size)
    return None


def _taken(training: Training) -> tuple[int, int]:
    """The micro-batches of the third step under `fitbatch`, and the OOMs until then."""
    with redirect_stderr(StringIO()), fitbatch() as fit:
        for _ in range(3):
            before = fit.report.sizes
            training.step()
    latest = [size.micro_batches for size in fit.report.sizes if size not in before]
    return max(latest, default=1), len(fit.report.ooms)


def sizes(settings: Settings) -> None:
    device = settings.device
    tables.header(
        "Micro-batches under a cap, against the fewest that fit by hand",
        *("Model", "Loss", "Room", "Fewest", "fitbatch", "OOMs"),
    )
    for model in _imported(settings):
        for loss in LOSSES:
            settled(device)
            training = Training(settings, model, loss)
            peak, floor = _peak(training, device, None), settled(device)
            for share in SHARES:
                with capped(device, int(floor + share * (peak - floor))):
                    fewest = _fewest(training, device)
                    settled(device)
                    if fewest is None:  # the optimizer's step is the peak, and no split helps
                        tables.row(model, loss, f"{share:.0%}", "none fits", "–", "–")
                        continue
                    taken, ooms = _taken(training)
                tables.row(model, loss, f"{share:.0%}", fewest, taken, ooms)
            del training
