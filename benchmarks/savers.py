"""The least memory in which a step runs, beside PyTorch's own two ways to save some.

It runs on the simulated card, under a limit to the byte. A peer's least is its peak.
"""

from __future__ import annotations

import contextlib
import io
import subprocess
import sys

from tests.support import card

CARD = card.plug_in() if __name__ == "__main__" else None  # before torch is imported

import torch

import jupyter_gpu
from benchmarks import tables
from benchmarks.devices import settled
from benchmarks.training import Settings, Training

MODELS = "transformer", "conv_net", "batchnorm_net"
STEPS = 5
SHARES = 0.25, 0.5  # of what the better peer needs beyond weights, gradients and optimizer state


def compare() -> None:
    """In a process of its own, since the card has to be there from the start."""
    if reason := card.why_unavailable():
        print(f"\nNo figures for the least memory: {reason}")
    else:
        subprocess.run([sys.executable, "-m", "benchmarks.savers"], check=True)


def _warm(model: str) -> tuple[Training, int]:
    """With the bytes that it holds between two steps."""
    training = Training(Settings("cuda", (), 0, 1), model)
    training.step()
    return training, settled("cuda")


def _copied(training: Training, steps: int) -> int:
    """Each way, in the last of these steps."""
    for _ in range(steps):
        before = CARD.counters()["copied"]
        training.step()
    return (CARD.counters()["copied"] - before) // 2


def _peer(model: str, name: str) -> int:
    training, _ = _warm(model)
    if name == "checkpoint":
        training.checkpoint_blocks()
    CARD.reset_peak()
    with torch.autograd.graph.save_on_cpu() if name == "save_on_cpu" else contextlib.nullcontext():
        copied = _copied(training, 1)
    tables.row(model, name, tables.mebibytes(CARD.peak()), "–", tables.mebibytes(copied))
    return CARD.peak()


def _ours(model: str, limit: int, share: float) -> bool:
    """Returns whether it ran."""
    training, base = _warm(model)
    cap = int(base + share * (limit - base))
    CARD.cap(cap)
    try:
        with contextlib.redirect_stderr(io.StringIO()), jupyter_gpu.fitbatch() as fit:
            _copied(training, STEPS - 1)
            before = fit.report.sizes
            copied = _copied(training, 1)
            methods = {size.method for size in fit.report.sizes if size not in before}
    except torch.OutOfMemoryError:
        return False
    finally:
        CARD.cap(None)
    method = ", ".join(sorted(methods))
    tables.row(model, "fitbatch", tables.mebibytes(cap), method, tables.mebibytes(copied))
    return True


def main() -> None:
    torch.set_num_threads(1)
    tables.header(
        "The memory in which a step runs, on the simulated card",
        *("Model", "Tool", "Memory", "Method", "Copied each way"),
    )
    for model in MODELS:
        _peer(model, "plain")
        limits = [_peer(model, name) for name in ("checkpoint", "save_on_cpu")]
        for limit in limits:
            if not _ours(model, limit, 1):
                tables.row(model, "fitbatch", tables.mebibytes(limit), "refused", "–")
        if not any(_ours(model, min(limits), share) for share in SHARES):
            tables.row(model, "fitbatch", "less", "refused", "–")


if __name__ == "__main__":
    main()
