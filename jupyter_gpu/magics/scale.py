"""`%gpu scale`."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from IPython.core.error import UsageError
from IPython.display import display

from jupyter_gpu import standby
from jupyter_gpu.magics.extension import Command, Extension
from jupyter_gpu.units import format_bytes
from jupyter_gpu.views.answer import Answer, Table
from jupyter_gpu.views.words import UNKNOWN

if TYPE_CHECKING:
    from jupyter_gpu.advice.scale.capacity import Fit
    from jupyter_gpu.advice.scale.measure import Scaling

_USAGE = "scale [--inference] model(xb)"
_FLAG = re.compile(r"^\s*(--\S*)|\s(--[A-Za-z]\S*)\s*$")  # before or after the expression


def install(extension: Extension) -> None:
    extension.commands["scale"] = Command(
        partial(_scale, extension),
        _USAGE,
        "Memory and speed by batch size, and the largest batch that fits each card, for training "
        "or, with --inference, for prediction. The expression may include the loss, or be a "
        "whole training step. The model, its optimizers and the random generators are left as "
        "they were.",
        completions=("--inference",),
        takes_variables=True,
        expand=False,
    )


def _scale(extension: Extension, line: str) -> None:
    flags = [before or after for before, after in _FLAG.findall(line)]
    expression = _FLAG.sub("", line).strip()
    if unknown := [flag for flag in flags if flag.lower() != "--inference"]:
        raise UsageError(f"%gpu scale: {unknown[0]!r} is not an option. Usage: %gpu {_USAGE}")
    if not expression:
        raise UsageError(f"%gpu scale: there is nothing to measure. Usage: %gpu {_USAGE}")

    from jupyter_gpu.advice.scale.capacity import fits
    from jupyter_gpu.advice.scale.expression import ScaleError
    from jupyter_gpu.advice.scale.measure import measure

    output = display(Answer("Measuring…"), display_id=True)

    def progress(stage: str) -> None:
        output.update(Answer(f"Measuring {stage}…"))

    try:
        with standby.held():
            scaling = measure(expression, extension.shell.user_ns, not flags, progress)
    except BaseException as error:
        if hasattr(extension.shell, "kernel"):  # a terminal cannot take a line back
            output.update(Answer())
        if isinstance(error, ScaleError):
            raise UsageError(f"%gpu scale: {error}") from None
        raise
    output.update(_answer(scaling, fits(scaling, extension.sampler.sample())))


def _answer(scaling: Scaling, fits: list[Fit]) -> Answer:
    from jupyter_gpu.views.scale_plot import scale_plot

    memory = scaling.memory
    peaks = {size: memory.peak(size) for size in scaling.sizes}
    speeds = {"CPU": scaling.cpu} | ({"GPU": scaling.gpu} if scaling.gpu else {})
    rows = [
        [
            f"{size:,}" + (" (yours)" if size == scaling.batch else ""),
            format_bytes(peak),
            *(_rate(rates[size]) if size in rates else UNKNOWN for rates in speeds.values()),
        ]
        for size, peak in peaks.items()
    ]
    bends = {*peaks, *range(1, max(peaks), max(peaks) // 32)}
    return Answer(
        scaling.batch_note,
        *_memory_lines(scaling),
        *_fit_lines(fits),
        _speed_line(scaling),
        *scaling.notes,
        scale_plot(memory.fixed, {size: memory.peak(size) for size in bends}, speeds),
        Table(["Batch", "Predicted peak", *(f"{name} samples/s" for name in speeds)], rows),
    )


def _rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"


def _memory_lines(scaling: Scaling) -> Iterator[str]:
    memory = scaling.memory
    task = "Training" if scaling.train else "Inference"
    growth = (
        "Memory grows linearly with the batch."
        if memory.is_linear
        else "Memory grows faster than linearly: part of it goes with the square of the batch."
    )
    yield (
        f"{task} with `{scaling.expression}` needs {format_bytes(memory.fixed)} fixed and "
        f"{format_bytes(memory.per_sample)} per sample. {growth}"
    )
    parts = [f"weights {format_bytes(memory.weights)}"]
    if optimizer := memory.optimizer:
        name = f"{optimizer.name}, assumed" if optimizer.assumed else optimizer.name
        parts.append(f"gradients {format_bytes(memory.gradients)}")
        parts.append(f"optimizer state {format_bytes(optimizer.state)} ({name})")
    yield f"Fixed: {', '.join(parts)}."
    flat = memory.largest_batch(memory.peak(1))
    if optimizer and optimizer.scratch and flat > 1:
        yield (
            f"Up to batch {flat:,} the peak is the optimizer's update, which briefly takes "
            f"{format_bytes(optimizer.scratch)} more."
        )


def _fit_lines(fits: list[Fit]) -> Iterator[str]:
    def batch(fit: Fit) -> str:
        return f"{fit.batch:,}" if fit.batch else "none"

    supposed = [f"{batch(fit)} on {fit.room // 2**30} GiB" for fit in fits if fit.gpu is None]
    if supposed:
        yield f"No GPU to ask. Largest batch that fits an empty card: {'; '.join(supposed)}."
    for fit in fits:
        if fit.gpu is not None:
            card = f"GPU {fit.gpu.index} ({fit.gpu.name}, {format_bytes(fit.room)} available)"
            yield f"Largest batch that fits {card}: {batch(fit)}."


def _speed_line(scaling: Scaling) -> str | None:
    if scaling.gpu_name is None:
        return "Speed is for the CPU only: torch finds no CUDA device."
    both = sorted(scaling.cpu.keys() & scaling.gpu.keys())
    if not both:
        return None
    top, gpu = both[-1], f"The GPU ({scaling.gpu_name})"
    if scaling.break_even is None:
        return f"No break-even. {gpu} is no faster than the CPU at batch {top:,}."
    lead = f"{scaling.gpu[top] / scaling.cpu[top]:.1f}× at batch {top:,}"
    return f"Break-even at batch {scaling.break_even:,}. {gpu} is faster from there on: {lead}."
