"""The words for how a step was run."""

from __future__ import annotations

import math
from collections.abc import Iterable

from torch import nn

from jupyter_gpu.fitting.options import Options
from jupyter_gpu.fitting.report.journal import Journal, unchanged
from jupyter_gpu.fitting.steps import Step, models
from jupyter_gpu.fitting.utils import cards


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
