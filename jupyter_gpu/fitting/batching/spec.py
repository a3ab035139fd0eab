"""How calls of one signature are split, and what a sample costs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

import torch

from jupyter_gpu.fitting.batching.chunking import InDims
from jupyter_gpu.fitting.batching.losses import Formula
from jupyter_gpu.fitting.batching.ragged import Ragged
from jupyter_gpu.fitting.utils.pytree import Maker

# Joined along that dimension or those entries, alike in every micro-batch, or added up.
OutDim = int | Ragged | Literal["same", "total"]


@dataclass(frozen=True)
class Cost:
    """Bytes. All but `fixed` and `weight` are per unit of the call's work."""

    fixed: float
    weight: int  # the largest one
    peak: float
    saved: float
    largest: float
    outputs: float
    main_output: float  # the largest one
    width: float  # the work per sample that this was measured at
    shares: dict[torch.device, float]  # of the activations, on each device other than the CPU


@dataclass(frozen=True)
class ChunkSpec:
    """How to split calls of one signature."""

    in_dims: InDims
    out_dims: tuple[OutDim | Formula, ...]  # for each leaf of the result
    terms: int
    main_term: int | None  # the only one that has a gradient
    figures: frozenset[int]  # the sums and means that are terms, by their order in the forward
    makers: tuple[Maker, ...]  # of the outputs that are more than their values
    has_head: bool  # whether it computes logits in tiles
    state: frozenset[tuple[int, str]]  # attributes that the forward sets
    cost: Cost
    eps: float
    batchnorm: bool
    random: bool
    float16: bool
    leaves: frozenset[int] | None  # the ids of outside ones, if the forward also makes its own
    linear: bool  # whether the backward may start from any multiple of the true gradient
