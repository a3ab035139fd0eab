"""Operators that are recorded as several others, so that they can be split.

Each function here runs under the mode, like the user's code, and returns NotImplemented where the
operator had better be left as it is.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from jupyter_gpu.fitting import layers
from jupyter_gpu.fitting.recording.losses import unreduced_losses
from jupyter_gpu.fitting.recording.selections import Selections
from jupyter_gpu.fitting.utils import internals

aten = torch.ops.aten

# These are replaced even where no operand is pending, as in a step that began for real.
ALWAYS = "cudnn_batch_norm", "cudnn_batch_norm_backward", "_cudnn_rnn_backward"
_WORTH_PACKING = 1 << 10  # entries of a mask


class Now(Protocol):
    """Runs an operator at once, on the whole batch."""

    def __call__(self, func: Any, /, *args: Any, **kwargs: Any) -> Any: ...


def replacements(now: Now, selections: Selections) -> dict[Any, Callable[..., Any]]:
    return {
        **unreduced_losses(),
        aten.mean.default: _mean,
        aten.mean.dim: _mean,
        aten.native_dropout.default: functools.partial(_dropout, now),
        aten.bernoulli_.float: functools.partial(_bernoulli, now),
        aten.index.Tensor: selections.index,
        aten.index_put.default: selections.index_put,
        aten.masked_select.default: selections.masked_select,
        aten.masked_scatter.default: selections.masked_scatter,
        aten.index_add.default: functools.partial(_index_add, torch.add),
        aten.index_add_.default: functools.partial(_index_add, Tensor.add_),
        aten.scatter_add.default: functools.partial(_scatter_add, torch.add),
        aten.scatter_add_.default: functools.partial(_scatter_add, Tensor.add_),
        aten.log_sigmoid_forward.default: _log_sigmoid,
        aten._cudnn_rnn_backward.default: layers.cudnn_rnn_backward,
        aten.cudnn_batch_norm.default: _batch_norm,
        aten.cudnn_batch_norm_backward.default: _batch_norm_backward,
    }


def is_better_as_it_is(func: Any, args: Any) -> bool:
    """A mean of each row, as in RMSNorm, has its axes already. It depends on the shapes alone."""
    if func is not aten.mean.dim:
        return False
    x, dims = args[:2]
    is_along_rows = dims in ([-1], [x.dim() - 1]) and x.dim() > 1 and x.stride(-1) == 1
    return bool(is_along_rows and x.numel() > x.shape[-1])


def _mean(x: Tensor, dim: Any = None, keepdim: bool = False, *, dtype: Any = None) -> Any:
    dtype = dtype or x.dtype
    if not (x.numel() and dtype.is_floating_point):
        return NotImplemented
    # In 16 bits the sum may overflow where the mean does not.
    total = aten.sum.dim_IntList(x, dim, keepdim, dtype=torch.promote_types(dtype, torch.float32))
    return (total / (x.numel() // total.numel())).to(dtype)


def _index_add(add: Any, x: Tensor, dim: int, index: Tensor, source: Tensor, alpha: Any = 1) -> Any:
    """Only into the first dimension from more rows, as from a graph's edges into its nodes."""
    if dim or not source.dim() or len(source) <= len(x) or not x.is_floating_point():
        return NotImplemented
    if x.shape[1:] != source.shape[1:] or x.dtype != source.dtype or len(index) != len(source):
        return NotImplemented
    return add(x, layers.scattered(len(x), index, source), alpha=alpha)


def _scatter_add(add: Any, x: Tensor, dim: int, index: Tensor, source: Tensor) -> Any:
    return _index_add(add, x, dim, index, source) if index.shape == source.shape else NotImplemented


def _log_sigmoid(x: Tensor) -> Any:
    """Its second result is private, and of a size that depends on the kernel."""
    kept = x.abs().neg().exp()
    return x.clamp(max=0) - kept.log1p(), kept


def _dropout(now: Now, x: Tensor, rate: float, train: bool | None) -> Any:
    """Draws the whole batch's mask at once, so that it is the plain cell's."""
    if train is False or not 0 < rate < 1 or not internals.fills_its_storage(x):
        return NotImplemented
    mask = _compact(now, now(aten.native_dropout.default, _blank(now, x), rate, train)[1])
    return aten.native_dropout_backward(x, mask, 1 / (1 - rate)), mask


def _bernoulli(now: Now, x: Tensor, chance: float = 0.5, *, generator: Any = None) -> Any:
    """Dropout, where it is not one kernel."""
    if not internals.fills_its_storage(x):
        return NotImplemented
    drawn = now(aten.bernoulli_.float, _blank(now, x), chance, generator=generator)
    return x.copy_(_compact(now, now(aten.ne.Scalar, drawn, 0)))


def _blank(now: Now, like: Tensor) -> Tensor:
    options = {"dtype": like.dtype, "device": like.device}
    blank: Tensor = now(aten.empty_strided.default, like.shape, like.stride(), **options)
    return blank


def _compact(now: Now, mask: Tensor) -> Tensor:
    """The same mask, pending, of which one bit for each entry is kept until a pass needs it."""
    if mask.numel() % 8 or mask.numel() < _WORTH_PACKING:
        return mask
    bits = _bits(now, mask.device)
    rows = mask.as_strided((mask.numel() // 8, 8), (8, 1)).view(torch.uint8)
    packed: Tensor = now(
        aten.sum.dim_IntList, now(aten.mul_.Tensor, rows, bits), [1], True, dtype=torch.uint8
    )
    return (packed & bits).ne(0).as_strided(mask.shape, mask.stride())


def _bits(now: Now, device: torch.device) -> Tensor:
    places = now(aten.arange.default, 8, dtype=torch.uint8, device=device)
    bits: Tensor = now(aten.pow.Scalar, 2, places)
    return bits


def _batch_norm(x: Tensor, *rest: Any) -> Any:
    """cuDNN also returns a reserve, whose size nothing but cuDNN can tell."""
    reserve = torch.empty(0, dtype=torch.uint8, device=x.device)
    return *aten.native_batch_norm(x, *rest), reserve


def _batch_norm_backward(x: Tensor, gradient: Tensor, *rest: Any) -> Any:
    *weight_and_statistics, eps, reserve = rest
    if reserve.numel():
        return NotImplemented
    mask = [True, True, True]
    return aten.native_batch_norm_backward(gradient, x, *weight_and_statistics, True, eps, mask)
