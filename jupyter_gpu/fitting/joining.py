"""Puts the outputs of the cuts together, and marks them so that a replay can be checked."""

from __future__ import annotations

import torch
from torch import Tensor

from jupyter_gpu.fitting import errors, host, precision, rows
from jupyter_gpu.fitting.errors import CannotSplit
from jupyter_gpu.fitting.job import Job
from jupyter_gpu.fitting.probe import Rule
from jupyter_gpu.fitting.rows import Cut


def joined_form(part: Tensor, axis: int, cut: Cut) -> tuple[list[int], list[int]]:
    """The whole output's shape, and the order of its axes in memory."""
    shape = list(part.shape)
    shape[axis] = shape[axis] // cut.size * cut.rows
    order = sorted(range(part.dim()), key=lambda index: -part.stride()[index])
    return shape, sorted(order) if part.is_contiguous() or host.overlaps(part) else order


def join(
    job: Job, values: dict[int, Tensor], index: int, part: Tensor, cut: Cut, on_host: bool
) -> None:
    rule = job.rules[index]
    if not isinstance(rule, int):
        if index not in values:
            values[index] = part.detach().clone()
        elif rule == "total":
            values[index] += part
        elif precision.distance(part, values[index]) > precision.tolerance(job.eps):
            raise CannotSplit("an output without rows differs between micro-batches")
        return
    if index not in values and part.dim() > rule:
        shape, order = joined_form(part, rule, cut)
        try:
            values[index] = (
                host.empty(shape, part.dtype)
                if on_host
                else torch.empty_permuted(shape, order, dtype=part.dtype, device=part.device)
            )
        except RuntimeError as error:
            errors.tag(error, "outputs")
            raise
    place = rows.take(values[index], rule, cut) if index in values else None
    if place is None or place.shape != part.shape or place.dtype != part.dtype:
        raise CannotSplit("the shape of its output depends on the rows that it is given")
    place.copy_(part)


def fingerprint(output: Tensor, rule: Rule, cut: Cut) -> Tensor:
    """For each row, a few of its values and its sum, at a cost that does not matter."""
    output = output.detach()
    # Named, or else autocast would choose it in the forward and not in the backward.
    wide = torch.promote_types(output.dtype, torch.float32)
    if not isinstance(rule, int):
        return output.sum(dtype=wide).reshape(1, 1)
    table = output.unflatten(rule, (cut.size, -1)).movedim(rule, 0)
    sums = table.sum(tuple(range(1, table.dim())), dtype=wide).unsqueeze(1)
    corner = table[(slice(None), *[slice(-1, None)] * (table.dim() - 2), slice(0, 8))]
    return torch.cat([sums / table[0].numel() ** 0.5, corner.reshape(cut.size, -1).to(wide)], 1)
