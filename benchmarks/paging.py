"""What a settled step costs that is only paged. The simulated card counts copies and waits."""

from __future__ import annotations

import contextlib
import io
import itertools
import statistics
import subprocess
import sys

from tests.support import card

CARD = card.plug_in() if __name__ == "__main__" else None  # before torch is imported

import torch

import jupyter_gpu
from benchmarks import tables
from benchmarks.devices import settled
from benchmarks.training import Settings, Training
from tests.fitting.harness import only_paged

MODELS = "transformer", "conv_net", "hugging_face", "batchnorm_net"
SHARES = 0.8, 0.5  # of what a step needs beyond weights, gradients and optimizer state
STEPS = 5
SCALE = 3  # of the batch, so that the allocator's blocks are small beside the shortfall


def costs() -> None:
    """In a process of its own, since the card has to be there from the start."""
    if reason := card.why_unavailable():
        print(f"\nNo figures for paging: {reason}")
    else:
        subprocess.run([sys.executable, "-m", "benchmarks.paging"], check=True)


def _last_of_some_steps(training: Training) -> dict[str, int]:
    for _ in range(STEPS):
        before = CARD.counters()
        training.step()
    return {name: count - before[name] for name, count in CARD.counters().items()}


def _row(model: str, share: float, to_the_byte: bool) -> int:
    """Otherwise the card itself is too small, so that the allocator's gaps count."""
    training = Training(Settings("cuda", (), 0, SCALE), model)
    training.step()
    torch.cuda.empty_cache()
    base = settled("cuda")
    plain = _last_of_some_steps(training)
    peak = CARD.peak() if to_the_byte else torch.cuda.max_memory_reserved()
    shortfall, limit = int((1 - share) * (peak - base)), CARD.cap if to_the_byte else CARD.resize
    torch.cuda.empty_cache()
    limit(peak - shortfall)
    with contextlib.redirect_stderr(io.StringIO()), only_paged(), jupyter_gpu.fitbatch() as fit:
        paged = _last_of_some_steps(training)
    limit(card.TOTAL)
    assert {size.method for size in fit.report.sizes} == {"offload"}, fit.report
    each_way = (paged["copied"] - plain["copied"]) // 2
    tables.row(
        *("To the byte" if to_the_byte else "The card's size", model),
        *(f"{share:.0%}", tables.mebibytes(shortfall), tables.mebibytes(each_way)),
        f"{each_way / shortfall:.2f}×",
        *(paged["syncs"] - plain["syncs"], len(fit.report.ooms)),
    )
    return len(fit.report.ooms)


def main() -> None:
    tables.header(
        "A settled step that is paged, on the simulated card",
        *("Limit", "Model", "Room", "Shortfall", "Copied each way", "Ratio"),
        *("Extra waits", "OOMs"),
    )
    rows = itertools.product((True, False), MODELS, SHARES)
    median = statistics.median([_row(model, share, exact) for exact, model, share in rows])
    print(f"\nMedian of the OOMs: {median:g}")


if __name__ == "__main__":
    main()
