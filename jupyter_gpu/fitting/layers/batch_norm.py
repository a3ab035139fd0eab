"""BatchNorm in fixed groups of samples, which is what it sees under accumulation by hand.

The groups do not depend on the plan, so the outputs that the user reads and the gradient belong
together.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from jupyter_gpu.fitting.layers import by_sample
from jupyter_gpu.fitting.layers.by_sample import KERNELS, SHARED, Kernel, Layer


def batch_norm_in_groups(
    batch: int,
    size: int,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor | None:
    """For groups of `size` of the `batch` samples. The running statistics advance once."""
    affine = [each for each in (weight, bias) if each is not None]
    if not training or size >= batch or len(x) % batch or not by_sample.are_plain([x, *affine]):
        return None
    while batch % size == 1 and x[0, 0].numel() == 1:  # a single value has no variance
        size += 1
    rows = max(size * len(x) // batch, 1 + (x[0, 0].numel() == 1))
    options = rows, weight is not None, bias is not None, float(eps), cudnn_enabled
    dims = [0] + [SHARED] * len(affine)
    result, sums = Layer("batch_norm", options, dims, [0, SHARED], rows, 0, x.nbytes)(x, *affine)
    for running, total in zip((running_mean, running_var), sums.detach(), strict=True):
        if running is not None:
            running.data.lerp_((total / len(x)).to(running.dtype), momentum)
    return result


def _run(
    inputs: list[Tensor], rows: int, has_weight: bool, has_bias: bool, eps: float, cudnn: bool
) -> list[Tensor]:
    """With the groups' means and variances, summed over the rows."""
    x = inputs[0]
    weight = inputs[1] if has_weight else None
    bias = inputs[-1] if has_bias else None
    results, sums = [], _sums_for(x).zero_()
    for group in x.split(rows):
        found = torch.zeros_like(sums, dtype=inputs[-1].dtype)
        # With a momentum of 1, the running statistics become the group's own.
        results.append(
            torch.ops.aten.batch_norm(group, weight, bias, *found, True, 1.0, eps, cudnn)
        )
        sums.add_(found, alpha=len(group))
    return [torch.cat(results) if len(results) > 1 else results[0], sums]


def _sums_for(x: Tensor) -> Tensor:
    return x.new_empty(2, x.shape[1], dtype=torch.promote_types(x.dtype, torch.float32))


def _shapes(inputs: list[Tensor], *_: Any) -> list[Tensor]:
    return [torch.empty_like(inputs[0]), _sums_for(inputs[0])]


KERNELS["batch_norm"] = Kernel(_run, _shapes)
