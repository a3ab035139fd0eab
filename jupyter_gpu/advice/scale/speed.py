"""Measures samples per second by batch size."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from functools import partial

import torch

from jupyter_gpu.advice.scale.expression import Step, map_tensors
from jupyter_gpu.advice.scale.running import run_step
from jupyter_gpu.advice.scale.sandbox import borrowed
from jupyter_gpu.oom import is_out_of_memory

_SECONDS_PER_SIZE = 0.1
_SECONDS_PER_DEVICE = 5.0
_CLEAR_LEAD = 1.05  # less than this is within the noise of so short a measurement


def measure_speed(
    step: Step,
    device: torch.device,
    train: bool,
    sizes: Iterable[int],
    progress: Callable[[str], None],
) -> dict[int, float]:
    """Goes up through `sizes` until time or memory runs out.

    Each step starts from a batch on the host, as a loader or a request would hand it over.
    """
    rates: dict[int, float] = {}
    deadline = None
    try:
        with borrowed(step.modules, device, train) as weights:

            def once(batch: dict[str, object]) -> float:
                start = time.perf_counter()
                inputs = map_tensors(lambda tensor: tensor.to(device), batch)
                run_step(step, inputs, weights, train)
                if device.type == "cuda":
                    torch.cuda.synchronize(device)
                return time.perf_counter() - start

            for size in sizes:
                if deadline is not None and rates:
                    expected = 2 * size / rates[max(rates)]
                    if time.perf_counter() + expected > deadline:
                        break
                progress(f"speed on {device} at batch {size}")
                try:
                    seconds = _typical(partial(once, step.inputs(size, torch.device("cpu"))))
                except ValueError:
                    if size > 1:
                        raise
                    continue  # BatchNorm cannot train on one sample
                rates[size] = size / seconds
                deadline = deadline or time.perf_counter() + _SECONDS_PER_DEVICE
    except Exception as error:
        if not is_out_of_memory(error):
            raise
    return rates


def _typical(once: Callable[[], float]) -> float:
    once()  # picks kernels and fills the allocator's cache
    times = [once()]
    while sum(times) < _SECONDS_PER_SIZE and len(times) < 50:
        times.append(once())
    return statistics.median(times)


def break_even(cpu: Mapping[int, float], gpu: Mapping[int, float]) -> int | None:
    """The smallest batch from which the GPU is faster at every size measured on both."""
    found = None
    for size in sorted(cpu.keys() & gpu.keys(), reverse=True):
        if gpu[size] < _CLEAR_LEAD * cpu[size]:
            break
        found = size
    return found
