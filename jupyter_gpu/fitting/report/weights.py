"""Tells when the weights are why a cell was refused, and what would make them lighter."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from jupyter_gpu import ram
from jupyter_gpu.fitting.utils import heap, host, pytree
from jupyter_gpu.fitting.utils.errors import Figures, has_tag, operator_in, reason_of
from jupyter_gpu.units import format_bytes

_WORTH_NAMING = 1 << 20  # bytes
_NEARLY_ALL = 0.85  # of the device's memory
_SMALL_BATCH = 0.1  # of the weights with their gradients. A smaller one would free next to nothing


def optimizers_of(weights: Iterable[Tensor]) -> list[Optimizer]:
    ids = set(map(id, weights))
    return [
        optimizer
        for optimizer in heap.optimizers()
        if any(id(weight) in ids for group in optimizer.param_groups for weight in group["params"])
    ]


def too_large_to_move(model: nn.Module, figures: Figures, is_alone: bool) -> str:
    """With `is_alone`, nothing else has been found to take much of the device."""
    weights: list[Tensor] = [*model.parameters(), *model.buffers()]
    whole = f" of {format_bytes(figures.capacity)}" if figures.capacity and is_alone else ""
    size = format_bytes(_bytes(weights))
    text = f"the weights of {type(model).__name__} ({size}) found no room on the device{whole}."
    return f"{text} {_advice(weights)}" if is_alone else text


def fit_nowhere(model: nn.Module, size: int, rooms: dict[str, int]) -> str:
    """`rooms` has the bytes that each place could take, by its name."""
    places = ", ".join(
        f"{format_bytes(room)} {name}" for name, room in rooms.items() if room > _WORTH_NAMING
    )
    return (
        f"the weights of {type(model).__name__} would take {format_bytes(size)}, and there is room "
        f"for no more than {places or 'a few of them'}. Nothing was moved. "
        f"{advice_for([*model.parameters()])} Or free some disk space."
    )


def advice_for(weights: list[Tensor]) -> str:
    return _advice(weights, _bytes(w for w in weights if w.grad is not None))


def as_a_cause(models: list[nn.Module], error: BaseException, batch: int | None) -> str | None:
    """None if they are not the cause. `batch` is the bytes of the batch's activations, if known."""
    figures = Figures.of(error)
    weights: list[Tensor] = [weight for model in models for weight in model.parameters()]
    weights = [weight for weight in weights if weight.is_cpu != torch.cuda.is_initialized()]
    if not weights or not figures.capacity:
        return None
    size, capacity = _bytes(weights), format_bytes(figures.capacity)
    if size > _NEARLY_ALL * figures.capacity:
        return f"the weights alone take {format_bytes(size)} of {capacity}. {_advice(weights)}"

    trained = [weight for weight in weights if weight.requires_grad]
    optimizers = optimizers_of(trained)
    gradients = _bytes(trained) if optimizers else 0
    if size + gradients > figures.capacity:
        return (
            f"the weights ({format_bytes(size)}) and their gradients ({format_bytes(gradients)}) "
            f"alone do not fit in {capacity}. {_advice(weights, gradients)}"
        )

    state = _bytes(pytree.tensors_in([list(each.state.values()) for each in optimizers]))
    if any("Adam" in type(optimizer).__name__ for optimizer in optimizers):
        state = max(state, 2 * _bytes(trained))
    parts = f"weights take {format_bytes(size)}"
    if optimizers:
        parts += f", gradients {format_bytes(gradients)}"
        parts += f" and the optimizer's state {format_bytes(state)},"
    # Optimizer state can stay on the host, so it counts only if that has no room.
    if has_tag(error, "host") and size + gradients + state >= _NEARLY_ALL * figures.capacity:
        return (
            f"weights and optimizer state alone do not fit: {parts} of {capacity}, and host memory "
            f"has no room to page to. {_advice(weights, gradients, state)}"
        )

    hindrance = obstacle(error)
    if batch is None or (reason_of(error) and not hindrance):  # then memory is not the whole story
        return None
    # A request of a weight's size is for its gradient or a cast of it, whatever the batch.
    largest = max(weight.numel() * max(weight.itemsize, 4) for weight in weights)
    requested = figures.requested or 0
    batch += requested if requested > largest else 0
    fill_much = 2 * (size + gradients + state) > figures.capacity
    if batch > _SMALL_BATCH * (size + gradients) or not fill_much:
        return None
    return (
        f"{hindrance or 'there was no room'}. The batch takes next to nothing, but {parts} of "
        f"{capacity}. {_advice(weights, gradients, state if has_tag(error, 'host') else 0)}"
    )


def obstacle(error: BaseException) -> str | None:
    """Why paging did not overcome this OOM, if it was tried."""
    if has_tag(error, "host"):
        free, reserve = format_bytes(ram.available()), format_bytes(host.reserve())
        return f"host memory has no room to page to ({free} is free, and {reserve} must stay so)"
    if operator := operator_in(error):
        return f"one operator, {operator}, does not fit by itself"
    return None


def _advice(weights: list[Tensor], gradients: int = 0, state: int = 0) -> str:
    """Only what has not been done yet, and would save much."""
    size = _bytes(weights)
    cures = []
    if gradients > _SMALL_BATCH * size:
        cures.append("freeze layers or use LoRA")
    if state > _SMALL_BATCH * size:
        cures.append("use an optimizer with less state")
    if host.are_mostly_wide(weights):
        cures.append("load the weights in bfloat16")
    is_quantized = 2 * _bytes(weight for weight in weights if weight.itemsize == 1) > size
    if not is_quantized and gradients <= _SMALL_BATCH * size:  # quantized weights do not train
        cures.append("quantize them" if host.are_mostly_wide(weights) else "quantize the weights")
    text = ", ".join([*cures, "or take a smaller model."]) if cures else "take a smaller model."
    return text[0].upper() + text[1:]


def _bytes(tensors: Iterable[Tensor]) -> int:
    distinct = {id(tensor): tensor for tensor in tensors}.values()
    return sum(tensor.nbytes for tensor in distinct if host.is_array(tensor))
