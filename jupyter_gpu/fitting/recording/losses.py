"""The built-in losses, as their kernels with `reduction="none"` and a sum.

A mean's denominator then depends on the labels alone, so it needs no pass of its own. The kernels
still check their inputs, as for a label that is out of range.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jupyter_gpu.fitting.operators import operator_of

aten = torch.ops.aten

_NONE, _MEAN = 0, 1  # of `reduction`
_BYTES = torch.uint8, 1  # such labels are allowed in one dimension
_BY_ENTRY = "mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss", "binary_cross_entropy"
_BY_CLASS = "nll_loss", "nll_loss2d"


def unreduced_losses() -> dict[Any, Callable[..., Any]]:
    ways = {"binary_cross_entropy_with_logits": _by_entry}  # its backward is plain operators
    for name in _BY_ENTRY:
        ways |= {name: _by_entry, f"{name}_backward": _by_entry_backward}
    for name in _BY_CLASS:
        ways |= {f"{name}_forward": _by_class, f"{name}_backward": _by_class_backward}
    found = {getattr(aten, name).default: way for name, way in ways.items()}
    return {func: functools.partial(_replace, way, func) for func, way in found.items()}


def _replace(way: Any, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    given = operator_of(func).bind(args, kwargs)
    if given["reduction"] == _NONE or not (given["target"].dim() and given["target"].numel()):
        return NotImplemented
    if "ignore_index" in given and (given["target"].dtype, given["target"].dim()) == _BYTES:
        given["target"] = given["target"].long()  # the kernel for fake tensors takes no other
    return way(func, given | {"reduction": _NONE}, given["reduction"] == _MEAN)


def _by_entry(func: Any, given: dict[str, Any], is_a_mean: bool) -> Any:
    terms = func(**given)
    return terms.mean() if is_a_mean else terms.sum()


def _by_entry_backward(func: Any, given: dict[str, Any], is_a_mean: bool) -> Any:
    if is_a_mean:
        given["grad_output"] = given["grad_output"] / given["self"].numel()
    return func(**given)


def _by_class(func: Any, given: dict[str, Any], is_a_mean: bool) -> Any:
    terms, _ = func(**given)
    wide = torch.promote_types(terms.dtype, torch.float32)
    total = terms.sum(dtype=wide)
    total_weight = _weights_of(given["target"].long(), given).sum(dtype=wide)
    loss = total / total_weight if is_a_mean else total
    return loss.to(terms.dtype), total_weight.to(terms.dtype)


def _weights_of(labels: Tensor, given: dict[str, Any]) -> Tensor:
    counts: Tensor = labels != given["ignore_index"]
    if (by_class := given["weight"]) is None:
        return counts
    # A label that is out of range is left for the loss's own kernel to complain of.
    weights: Tensor = by_class[labels.clamp(0, len(by_class) - 1)] * counts
    return weights


def _by_class_backward(func: Any, given: dict[str, Any], is_a_mean: bool) -> Any:
    seed = given["grad_output"] / given["total_weight"] if is_a_mean else given["grad_output"]
    return func(**given | {"grad_output": seed.expand(given["target"].shape)})
