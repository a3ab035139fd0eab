"""Operators that are recorded as several others, so that they can be split.

Each function here runs under the mode, like the user's code, and returns NotImplemented where the
operator had better be left as it is.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jupyter_gpu.fitting import layers
from jupyter_gpu.fitting.recording import masks
from jupyter_gpu.fitting.recording.losses import unreduced_losses
from jupyter_gpu.fitting.recording.masks import Now
from jupyter_gpu.fitting.recording.selections import Selections

aten = torch.ops.aten

# These are replaced even where no operand is pending, as in a step that began for real, or for
# dropout on a model's input.
ALWAYS = "native_dropout", "cudnn_batch_norm", "cudnn_batch_norm_backward", "_cudnn_rnn_backward"


def replacements(now: Now, selections: Selections) -> dict[Any, Callable[..., Any]]:
    return {
        **unreduced_losses(),
        aten.mean.default: _mean,
        aten.mean.dim: _mean,
        aten.native_dropout.default: functools.partial(masks.dropout, now),
        aten.bernoulli_.float: functools.partial(masks.bernoulli, now),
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
