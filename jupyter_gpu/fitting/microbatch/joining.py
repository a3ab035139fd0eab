"""Puts the outputs of the micro-batches together."""

from __future__ import annotations

import torch
from torch import Tensor

from jupyter_gpu.fitting import batching
from jupyter_gpu.fitting.batching import Chunk, Ragged
from jupyter_gpu.fitting.microbatch.job import Job
from jupyter_gpu.fitting.utils import errors, host, tolerances
from jupyter_gpu.fitting.utils.errors import CannotSplit


def joined_form(part: Tensor, dim: int, chunk: Chunk) -> tuple[list[int], list[int]]:
    """The whole output's shape, and the order of its dimensions in memory."""
    shape = list(part.shape)
    shape[dim] = shape[dim] // chunk.size * chunk.samples
    order = sorted(range(part.dim()), key=lambda index: -part.stride()[index])
    return shape, sorted(order) if part.is_contiguous() or host.overlaps(part) else order


def join(
    job: Job, values: dict[int, Tensor], index: int, part: Tensor, chunk: Chunk, on_host: bool
) -> None:
    out_dim = job.out_dims[index]
    if isinstance(out_dim, Ragged):
        return _join_entries(values, index, out_dim, part, chunk)
    if not isinstance(out_dim, int):
        if index not in values:
            values[index] = part.detach().clone()
        elif out_dim == "total":
            values[index] += part
        elif not tolerances.agree(part, values[index], job.eps):
            raise CannotSplit("an output without samples differs between micro-batches")
        return None
    if index not in values and part.dim() > out_dim:
        shape, order = joined_form(part, out_dim, chunk)
        try:
            values[index] = (
                host.empty(shape, part.dtype)
                if on_host
                else torch.empty_permuted(shape, order, dtype=part.dtype, device=part.device)
            )
        except RuntimeError as error:
            errors.tag(error, "outputs")
            raise
    place = batching.take(values[index], out_dim, chunk) if index in values else None
    if place is None or place.shape != part.shape or place.dtype != part.dtype:
        raise CannotSplit("the shape of its output depends on the samples that it is given")
    place.copy_(part)
    return None


def _join_entries(
    values: dict[int, Tensor], index: int, out_dim: Ragged, part: Tensor, chunk: Chunk
) -> None:
    if index not in values:
        shape = list(part.shape)
        shape[out_dim.dim] = out_dim.layout.sizes[out_dim.entries]
        values[index] = part.new_empty(shape)
    if values[index][out_dim.index(chunk)].shape != part.shape:
        raise CannotSplit("the shape of its output depends on the samples that it is given")
    values[index][out_dim.index(chunk)] = part
