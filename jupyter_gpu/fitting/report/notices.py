"""The words for how a step was run."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable

from torch import nn

from jupyter_gpu.fitting.options import Options
from jupyter_gpu.fitting.paging import Whereabouts
from jupyter_gpu.fitting.report import weights
from jupyter_gpu.fitting.report.journal import Journal, unchanged
from jupyter_gpu.fitting.steps import Step, models
from jupyter_gpu.fitting.utils import cards
from jupyter_gpu.units import format_bytes


def step_ended(
    journal: Journal, step: Step, sent: int, options: Options, called: Iterable[nn.Module]
) -> None:
    """`sent` is what the pager has moved in it."""
    splits = [(plan.size, plan.samples) for plan in step.plans if plan.size and plan.samples]
    means = []
    if any(plan.recomputes for plan in step.plans):
        means.append("some of its activations are computed once more in the backward")
    if any(plan.has_tiles for plan in step.plans):
        means.append("its largest tensors are computed a few rows at a time")

    topic = step.model, step.training, *means
    assurance = unchanged(step.training)
    if splits:
        size, batch = min(splits)
        count = math.ceil(batch / size)
        journal.ran(step.model, step.training, "split", batch, count, size)
        subject = f"{'A' if step.training else 'An evaluation'} batch of {batch}"
        chunks = micro_batches(batch, count, size)
        text = f"{subject} does not fit in {memory()}, so it runs as {chunks}"
        if size == options.micro_batch:
            text = f"{subject} runs as {chunks}, as asked"
        journal.tell(topic, ", and ".join([text, *means]) + ".", count, assurance)
    elif means:
        journal.ran(step.model, step.training, "recompute")
        text = f"{_not_split(step, called)} To fit in {memory()}, {', and '.join(means)}."
        journal.tell((*topic, "whole"), text, assurance=assurance)
    elif sent:
        journal.ran(step.model, step.training, "offload")
        if not step.began_for_real:
            journal.will_page(topic, _not_split(step, called))
    elif step.plans and options.micro_batch and (step.batch or 0) > options.micro_batch:
        journal.tell((*topic, "asked"), f"{_not_split(step, called)} It runs whole.")
    journal.paged(sent, step.training)
    journal.flush()


def streamed(
    journal: Journal,
    subject: str,
    training: bool,
    size: int | None,
    whereabouts: Callable[[], Whereabouts],
    called: Iterable[nn.Module],
) -> None:
    """After `subject`, such as a model's step, has fetched `size` bytes or all that is away."""
    topic = "streamed", subject
    journal.counts[topic] += 1
    if journal.counts[topic] != (2 if size else 1):  # a first step fetches more than later ones
        return
    away = whereabouts().weights_in_use
    advice = weights.advice_for([weight for model in called for weight in model.parameters()])
    text = (
        f"The weights do not all fit in GPU memory, so each {subject} fetches "
        f"{format_bytes(size or away.total())} of them from {_places(away)}, which takes time. "
        f"To avoid that, {advice[0].lower()}{advice[1:]}"
    )
    journal.tell(topic, text, assurance=unchanged(training))


def _places(sizes: Counter[str]) -> str:
    *others, last = [place for place, _ in sizes.most_common()] or ["host memory"]
    return f"{', '.join(others)} and {last}" if others else last


def weights_ended(
    journal: Journal, away: Whereabouts, staying: Whereabouts | None, size: int
) -> None:
    """With what was `away` as the cell ended, what is `staying` so, and all that was streamed."""
    journal.streamed_bytes = size
    if staying and (left := staying.weights_in_use + staying.idle_weights):
        text = (
            f"The GPU has no room for all weights, so {format_bytes(left.total())} of them wait in "
            f"{_places(left)}. Later code can use them as usual, also without the magic."
        )
        journal.tell("weights", text)
    elif idle := away.idle_weights:
        text = f"{format_bytes(idle.total())} of weights that were not in use made room"
        journal.tell("weights", f"{text} in {_places(idle)}, and are back on the GPU.")
    for place, borrowed in away.others.items():
        if "cuda" in place:
            text = f"{format_bytes(borrowed)} that found no room on the GPU were kept on {place}"
            journal.tell(
                place, text + (", and stay there." if staying and staying.others[place] else ".")
            )


def _not_split(step: Step, called: Iterable[nn.Module]) -> str:
    text = f"{step.model} is not split into micro-batches"
    if step.batch == 1:
        return f"{text}, since its batch has a single sample."
    if models.use_batch_statistics(called):
        return f"{text}, since its BatchNorm needs the statistics of the whole batch."
    return f"{text}, since that would be slower, or save too little."


def micro_batches(batch: int, count: int, size: int) -> str:
    return f"{count} micro-batches of {'' if count * size == batch else 'at most '}{size}"


def memory() -> str:
    return "GPU memory" if cards.current().type == "cuda" else "memory"
