"""BatchNorm in fixed groups of samples, which is what it sees under accumulation by hand.

The groups do not depend on the plan, so the outputs that the user reads and the gradient belong
together.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from jupyter_gpu.fitting.layers import by_sample
from jupyter_gpu.fitting.layers.by_sample import KERNELS, SHARED, Kernel, Layer

_BACKWARD = torch.ops.aten.native_batch_norm_backward.default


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
    if (
        not training
        or size >= batch
        or (bias is not None and weight is None)
        or len(x) % batch
        or not by_sample.are_plain([x, *affine])
    ):
        return None
    is_flat = x.shape[2:].numel() == 1
    while batch % size == 1 and is_flat:  # a single value has no variance
        size += 1
    rows = max(size * len(x) // batch, 1 + is_flat)
    options = rows, weight is not None, bias is not None, float(eps)
    dims = [0] + [SHARED] * len(affine)
    result, sums = Layer("batch_norm", options, dims, [0, SHARED], rows, 0, x.nbytes)(x, *affine)
    for running, own in zip((running_mean, running_var), sums.detach() / len(x), strict=True):
        if running is not None:
            running.data.lerp_(own.to(running.dtype), momentum)
    return result


def _run(
    inputs: list[Tensor], rows: int, has_weight: bool, has_bias: bool, eps: float
) -> list[Tensor]:
    """With the groups' means and variances, summed over the rows."""
    x = inputs[0]
    weight = inputs[1] if has_weight else None
    bias = inputs[-1] if has_bias else None
    results, sums = [], []
    for group in _groups(x, rows):
        found = x.new_zeros(2, x.shape[1], dtype=inputs[-1].dtype)
        # With a momentum of 1, the running statistics become the group's own.
        mean, variance = found.unbind()
        result, _, _ = torch.native_batch_norm(group, weight, bias, mean, variance, True, 1.0, eps)
        results.append(result)
        sums.append(found.to(_dtype_of_sums(x)).mul_(len(group)))
    return [_joined(results), functools.reduce(Tensor.add_, sums)]


def _gradients(
    seeds: list[Tensor],
    inputs: list[Tensor],
    rows: int,
    has_weight: bool,
    has_bias: bool,
    eps: float,
) -> list[Tensor]:
    x, weight = inputs[0], inputs[1] if has_weight else None
    wanted, found = [True, has_weight, has_bias], []
    for group, seed in zip(_groups(x, rows), _groups(seeds[0], rows), strict=True):
        _, mean, invstd = torch.native_batch_norm(group, weight, None, None, None, True, 0.0, eps)
        parts = _BACKWARD(seed, group, weight, None, None, mean, invstd, True, eps, wanted)
        found.append([part for part, is_wanted in zip(parts, wanted, strict=True) if is_wanted])
    of_x, *of_weights = zip(*found, strict=True)
    return [_joined(of_x), *(functools.reduce(Tensor.add_, parts) for parts in of_weights)]


def _groups(x: Tensor, rows: int) -> Sequence[Tensor]:
    return x.split(rows) if len(x) > rows else [x]


def _joined(parts: Sequence[Tensor]) -> Tensor:
    return torch.cat(list(parts)) if len(parts) > 1 else parts[0]


def _dtype_of_sums(x: Tensor) -> torch.dtype:
    return torch.promote_types(x.dtype, torch.float32)


def _shapes(inputs: list[Tensor], *_: Any) -> list[Tensor]:
    x = inputs[0]
    return [torch.empty_like(x), x.new_empty(2, x.shape[1], dtype=_dtype_of_sums(x))]


KERNELS["batch_norm"] = Kernel(_run, _shapes, _gradients)
