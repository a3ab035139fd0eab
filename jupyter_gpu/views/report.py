"""The reply of `%fitbatch`."""

from __future__ import annotations

from collections import Counter

from jupyter_gpu.fitting.report import Oom, Report, Size, micro_batches
from jupyter_gpu.units import format_bytes
from jupyter_gpu.views.answer import Answer, Bar, Table

_MOST_OOMS = 3
_METHODS = {
    "split": "",
    "recompute": "recomputed in the backward",
    "offload": "partly kept in host memory",
    "rerun": "the cell's own accumulation",
}


class _Reply(Answer):
    """Its plain text is the report's, which programs may read."""

    plain = ""

    def __repr__(self) -> str:
        return self.plain


def answer(report: Report) -> Answer:
    memory = report.memory
    bar = Bar(
        [
            ("Weights", memory.weights),
            ("Gradients", memory.gradients),
            ("Optimizer state", memory.optimizer_state),
            ("Activations", memory.activations),
            ("The rest", memory.rest),
        ]
    )
    total = sum(size for _, size in bar.parts)
    where = f"Where the memory goes, for the whole batch ({format_bytes(total)}):"
    columns = ["Model", "Phase", "Batch", "Ran as", "Calls"]
    reply = _Reply(
        _headline(report),
        Table(columns, list(map(_row, report.sizes)), words=(0, 1, 3)) if report.sizes else None,
        _ooms(report.ooms) if report.ooms else None,
        f"In all, {format_bytes(report.paged_bytes)} went to host memory and back."
        if report.paged_bytes
        else None,
        f"In all, {format_bytes(report.streamed_bytes)} of weights were streamed to the GPU."
        if report.streamed_bytes
        else None,
        where if total else None,
        bar if total else None,
    )
    reply.plain = f"{report}\n  Memory: {bar.text()}" if total else str(report)
    return reply


def _headline(report: Report) -> str:
    steps = f"{report.steps:,} training step{'s' * (report.steps != 1)}."
    if report.refusal:
        return f"{steps} {report.refusal}"
    if report.has_failed:
        return f"{steps} Then the cell failed with {report.error}."
    if report.error:
        steps += " Then the cell was interrupted."
    if not (report.sizes or report.ooms or report.streamed_bytes):
        return f"{steps} Everything fit, so nothing was split."
    if report.exact:
        return f"{steps} The result is the same as with enough memory, up to rounding."
    ways = " and ".join(report.differences)
    return f"{steps} The result differs from a plain run's, through {ways}."


def _row(size: Size) -> list[str]:
    how = [_METHODS[size.method]]
    if size.batch and size.micro_batch and size.micro_batches > 1:
        how.insert(0, micro_batches(size.batch, size.micro_batches, size.micro_batch))
    else:
        how.insert(0, "the whole batch")
    phase = "training" if size.training else "evaluation"
    return [
        size.model,
        phase,
        str(size.batch or ""),
        ", ".join(filter(None, how)),
        f"{size.calls:,}",
    ]


def _ooms(ooms: tuple[Oom, ...]) -> str:
    places = Counter(f"the {oom.where} of step {oom.step}" for oom in ooms)
    named = list(places)[:_MOST_OOMS] + ["later"] * (len(places) > _MOST_OOMS)
    times = {1: "once", 2: "twice"}.get(len(ooms), f"{len(ooms)} times")
    listed = " and ".join(filter(None, [", ".join(named[:-1]), named[-1]]))
    return f"Memory ran out {times}, in {listed}."
