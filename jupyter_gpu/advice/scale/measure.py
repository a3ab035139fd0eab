"""The whole measurement behind `%gpu scale`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from jupyter_gpu import ram
from jupyter_gpu.advice.scale.cutting import find_batch
from jupyter_gpu.advice.scale.expression import ScaleError, Step, one_line, parse_step
from jupyter_gpu.advice.scale.finding import optimizers_of
from jupyter_gpu.advice.scale.memory import MemoryModel, measure_memory
from jupyter_gpu.advice.scale.optimizers import optimizer_memory
from jupyter_gpu.advice.scale.sandbox import WriteGuard, random_state_kept
from jupyter_gpu.advice.scale.speed import break_even, measure_speed
from jupyter_gpu.advice.scale.updates import Updates
from jupyter_gpu.advice.variables import bytes_by_device
from jupyter_gpu.patching import Undo

_CPU = torch.device("cpu")
_HOST_SHARE = 0.5  # of the available RAM; a host that runs out kills the kernel


@dataclass(frozen=True)
class Scaling:
    expression: str
    train: bool
    batch: int
    sizes: tuple[int, ...]
    memory: MemoryModel
    resident: dict[str, int]  # by device: the part of the fixed memory that is allocated already
    cpu: dict[int, float]  # samples per second by batch size
    gpu: dict[int, float]
    gpu_name: str | None
    notes: tuple[str, ...]
    batch_note: str | None = None

    @property
    def break_even(self) -> int | None:
        return break_even(self.cpu, self.gpu)


def measure(
    expression: str,
    namespace: dict[str, Any],
    train: bool = True,
    progress: Callable[[str], None] = lambda _: None,
    timed: bool = True,
) -> Scaling:
    """Raises ScaleError, with one line for the user, when the expression cannot be measured."""
    updates = Updates(namespace)
    started = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    # The operands may draw, as in model(next(iter(loader))), and may call an optimizer.
    with random_state_kept(started), updates.held_back():
        step = parse_step(expression, namespace)
    step = replace(step, on_backward=updates.note_training_step)
    weights: list[torch.Tensor] = [w for module in step.modules for w in module.parameters()]
    homes = {weight.device for weight in weights}
    if len(homes) > 1 or any(home.type == "meta" for home in homes):
        places = " and ".join(sorted(map(str, homes)))
        raise ScaleError(f"the model's weights are on {places}: they must be on one real device")
    home = next((home for home in homes if home.type == "cuda"), _CPU)
    gpu = home if home.type == "cuda" else _default_gpu()
    notes: list[str] = []
    rates: dict[torch.device | None, dict[int, float]] = {}

    guard = WriteGuard()
    with contextlib.ExitStack() as cleanup:
        cleanup.enter_context(random_state_kept([gpu.index] if gpu else []))
        if gpu is not None:
            cleanup.callback(_empty_cache, gpu)
        cleanup.enter_context(Undo(guard.restore))
        cleanup.enter_context(updates.held_back())
        progress("the batch's shape")
        step, note = find_batch(step, home, train, guard)
        sizes = _sizes(step.batch)
        with _explained(expression):
            memory = measure_memory(step, home, train, guard, progress)
            if memory is None and home != _CPU and _host_holds(step):
                memory = measure_memory(step, _CPU, train, guard, progress)
        if memory is None:
            raise ScaleError(
                f"two samples do not fit on {home}: try `%gpu free`, or smaller inputs"
            )
        # Only now, since a training step may have shown an optimizer that no variable leads to.
        optimizers = optimizers_of(weights, updates.candidates()) if train else []
        if train:
            needed = optimizer_memory(optimizers, list(dict.fromkeys(weights)), gpu is not None)
            memory = replace(memory, optimizer=needed)
        # Timing is not traced, so the guard would not see what a step writes after its backward.
        step = replace(step, backwards=memory.backwards)

        for device in (_CPU, gpu) if timed else ():
            if device is None:
                continue
            room = _HOST_SHARE * ram.available()
            allowed = [size for size in sizes if device != _CPU or memory.peak(size) < room]
            try:
                if allowed:
                    rates[device] = measure_speed(step, device, train, allowed, progress)
                if not rates.get(device):
                    notes.append(f"Not timed on {device}: the smallest batch does not fit.")
            except Exception as error:  # such as a kernel that exists for one device only
                notes.append(f"Not timed on {device}: {one_line(error)}")

    state = [list(optimizer.state.values()) for optimizer in optimizers]
    return Scaling(
        expression=expression,
        train=train,
        batch=step.batch,
        sizes=sizes,
        memory=memory,
        resident=dict(bytes_by_device([weights, state])),
        cpu=rates.get(_CPU, {}),
        gpu=rates.get(gpu, {}),
        gpu_name=torch.cuda.get_device_name(gpu) if gpu else None,
        notes=tuple(notes),
        batch_note=note,
    )


def _default_gpu() -> torch.device | None:
    return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else None


def _empty_cache(gpu: torch.device) -> None:
    """The largest batch may have filled the card, which other notebooks share."""
    with torch.cuda.device(gpu):
        torch.cuda.empty_cache()


def _host_holds(step: Step) -> bool:
    return 2 * bytes_by_device(step.modules).total() < _HOST_SHARE * ram.available()


def _sizes(batch: int) -> tuple[int, ...]:
    """Powers of two, to 256 or four times the user's batch, and the user's own."""
    top = max(256, 4 * batch)
    return tuple(sorted({batch, *(2**power for power in range(top.bit_length()))}))


@contextlib.contextmanager
def _explained(expression: str) -> Iterator[None]:
    try:
        yield
    except ScaleError:
        raise
    except Exception as error:
        raise ScaleError(f"{expression!r} failed on a smaller batch: {one_line(error)}") from None
