"""How far two results may lie apart and still be the same up to rounding."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor

_TF32 = 2.0**-10


def epsilon(dtype: torch.dtype, device: torch.device) -> float:
    if not (dtype.is_floating_point or dtype.is_complex):
        return 0.0
    # cuDNN convolutions use TF32 unless they are told not to.
    return _TF32 if dtype == torch.float32 and device.type == "cuda" else torch.finfo(dtype).eps


def coarsest(tensors: Iterable[Tensor]) -> float:
    return max((epsilon(tensor.dtype, tensor.device) for tensor in tensors), default=0.0)


def tolerance(eps: float) -> float:
    """For results of the same arithmetic in another order: from 1e-10 up to 6% in bfloat16."""
    return max(8 * eps, 2e-4) if eps > 1e-12 else 1e-10


def wide(tensor: Tensor) -> Tensor:
    """The values as finite real numbers on the host, for comparing."""
    values = tensor.detach().cpu()
    values = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    return values.double().nan_to_num(12345.0, 1e6, -1e6)


def distance(got: Tensor, expected: Tensor) -> float:
    """Relative to the size of `expected`. Huge values that mask others do not count as size."""
    if got.shape != expected.shape:
        return float("inf")
    a, b = wide(got), wide(expected)
    scale = float(b.masked_fill(b.abs() >= 1e4, 0).norm()) or float(b.norm()) or 1.0
    if (b.abs() >= 1e4).any() and not ((a == b) | (b.abs() < 1e4)).all():
        scale = float(b.norm())
    return float((a - b).norm()) / scale
