"""Predicts a step's peak memory at any batch size from traces of three small batches."""

from __future__ import annotations

import bisect
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch

from jupyter_gpu import ram
from jupyter_gpu.advice.scale.expression import ScaleError, Step
from jupyter_gpu.advice.scale.optimizers import OptimizerMemory
from jupyter_gpu.advice.scale.running import run_step
from jupyter_gpu.advice.scale.sandbox import WriteGuard, borrowed, random_state_kept
from jupyter_gpu.advice.scale.tracing import Tracer
from jupyter_gpu.advice.variables import bytes_by_device
from jupyter_gpu.oom import is_out_of_memory

_LARGEST_BATCH = 2**40

_Curve = tuple[float, float, float]  # a + b·n + c·n² bytes at batch size n


@dataclass(frozen=True)
class MemoryModel:
    weights: int
    gradients: int
    optimizer: OptimizerMemory | None
    # One curve for each moment of the step. Which moment is the peak depends on the batch size:
    # the optimizer's update for small batches, the start of the backward for large ones.
    curves: tuple[_Curve, ...]
    backwards: int  # that the expression runs itself

    @property
    def fixed(self) -> int:
        return self.weights + self.gradients + (self.optimizer.state if self.optimizer else 0)

    @property
    def per_sample(self) -> int:
        return round(max(slope for _, slope, _ in self.curves))

    @property
    def is_linear(self) -> bool:
        return not any(square for _, _, square in self.curves)

    def peak(self, batch: int) -> int:
        during = max(a + b * batch + c * batch**2 for a, b, c in self.curves)
        if self.optimizer is None:
            return round(self.weights + during)
        update = self.gradients + self.optimizer.scratch
        return round(self.weights + self.optimizer.state + max(during, update))

    def largest_batch(self, capacity: int) -> int:
        """0 when not even one sample fits."""
        return bisect.bisect_right(range(1, _LARGEST_BATCH), capacity, key=self.peak)


def measure_memory(
    step: Step,
    device: torch.device,
    train: bool,
    guard: WriteGuard,
    progress: Callable[[str], None],
) -> MemoryModel | None:
    """None when fewer than two batch sizes fit on `device`. The optimizers are left out."""
    timelines: dict[int, list[int]] = {}
    gradients = backwards = 0
    # A batch of one takes shortcuts, and BatchNorm rejects it: it is only the last resort.
    for size in (2, 3, 4, 1):
        if size == 1 and len(timelines) != 1:
            break
        if size > 2 and not (size - 1 in timelines and _host_has_room(timelines, size, device)):
            continue
        progress(f"memory at batch {size}")
        try:
            timelines[size], gradients, backwards = _trace(step, size, device, train, guard)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
    if len(timelines) < 2:
        return None

    weights = list(dict.fromkeys(w for module in step.modules for w in module.parameters()))
    buffers = [buffer for module in step.modules for buffer in module.buffers()]
    held = bytes_by_device([tensor.detach() for tensor in (*weights, *buffers)]).total()
    return MemoryModel(held, gradients, None, _fit(timelines), backwards)


def _trace(
    step: Step, size: int, device: torch.device, train: bool, guard: WriteGuard
) -> tuple[list[int], int, int]:
    """The timeline, the bytes of the gradients, and the expression's own backward passes."""
    gradients = 0
    end = None  # what follows the last backward is the update, which is measured apart

    def after_backward() -> None:
        nonlocal gradients, end
        end = len(tracer.timeline)
        gradients = max(gradients, bytes_by_device([weight.grad for weight in weights]).total())

    # The same sample and the same random draws each time, so that only the size differs.
    gpus = [device.index] if device.type == "cuda" else []
    with random_state_kept(gpus), borrowed(step.modules, device, train) as weights:
        if train and not any(weight.requires_grad for weight in weights):
            raise ScaleError("the model has no weights to train: add --inference")
        with Tracer(guard.before_write) as tracer:
            inputs = step.inputs(size, device, alike=True)
            tracer.timeline.clear()
            backwards = run_step(step, inputs, weights, train, after_backward)
    return tracer.timeline[:end] or [tracer.live.now], gradients, backwards


def _host_has_room(timelines: dict[int, list[int]], size: int, device: torch.device) -> bool:
    """A host that runs out of memory kills the kernel rather than raising."""
    needed = max(timelines[size - 1]) * size / (size - 1)
    return device.type != "cpu" or needed < 0.8 * ram.available()


def _fit(timelines: dict[int, list[int]]) -> tuple[_Curve, ...]:
    sizes = sorted(timelines)
    rows = [timelines[size] for size in sizes]
    aligned = len({len(row) for row in rows}) == 1
    if not aligned:  # a loop over the samples: only the peaks can be compared
        rows = [[max(row)] for row in rows]
    y = np.array(rows, dtype=np.float64)
    steps = np.diff(y, axis=0)  # the sizes are consecutive
    square = np.zeros_like(y[0])
    if aligned and len(sizes) == 3:
        square = np.maximum((steps[1] - steps[0]) / 2, 0)
    last = sizes[-1]
    slope = np.maximum(steps[-1] - square * (2 * last - 1), 0)
    base = y[-1] - slope * last - square * last**2
    return tuple(set(zip(base.tolist(), slope.tolist(), square.tolist(), strict=True)))
