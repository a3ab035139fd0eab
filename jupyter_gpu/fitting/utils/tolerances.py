"""How far two results may lie apart and still be the same up to rounding."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

_TF32 = 2.0**-10
_FIRST_WITH_TF32 = 8  # the compute capability of Ampere
_TF32_KERNELS = {
    "conv": re.compile(r".*convolution(_backward)?"),
    "rnn": re.compile(r"_cudnn_rnn(_backward)?"),
    "matmul": re.compile(r"(_grouped_|add|b|addb|baddb)?mm|(add)?mv|_addmm_activation|_trilinear"),
}


def epsilon(dtype: torch.dtype, device: torch.device, operator: str | None = None) -> float:
    """The rounding error of an operator's result. Without its name, that of the coarsest one."""
    if not (dtype.is_floating_point or dtype.is_complex):
        return 0.0
    if dtype == torch.float32 and device.type == "cuda":
        kinds = [k for k, p in _TF32_KERNELS.items() if operator is None or p.fullmatch(operator)]
        if any(map(_allows_tf32, kinds)) and _has_tf32(device):
            return _TF32
    return torch.finfo(dtype).eps


def _has_tf32(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device)[0] >= _FIRST_WITH_TF32


def _allows_tf32(kind: str) -> bool:
    """By default cuDNN may use it, and matrix products may not."""
    backend: Any = torch.backends.cuda.matmul if kind == "matmul" else torch.backends.cudnn
    # Where torch has the newer setting, reading the older one raises once both have been used.
    setting = getattr(getattr(backend, kind, backend), "fp32_precision", None)
    return bool(backend.allow_tf32 if setting is None else setting == "tf32")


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


def agree(got: Tensor, expected: Tensor, eps: float, slack: float = 1) -> bool:
    """Whether a second run gave the same up to rounding. Every such check goes through here."""
    return distance(got, expected) <= slack * tolerance(eps)
