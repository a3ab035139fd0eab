"""Rules for operators that work on one entry at a time."""

from __future__ import annotations

from collections.abc import Iterator

from jupyter_gpu.fitting.operators.table import (
    Axis,
    Use,
    pointwise,
    rule,
)


@rule(
    """mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy
    binary_cross_entropy_with_logits"""
)
def _unreduced(use: Use) -> Iterator[Axis]:
    return pointwise(use)  # a reduced loss has no dimension


@rule(
    """mse_loss_backward smooth_l1_loss_backward huber_loss_backward soft_margin_loss_backward
    binary_cross_entropy_backward"""
)
def _unreduced_backward(use: Use) -> Iterator[Axis]:
    if not use.given["reduction"] and use.results[0].shape == use.given["self"].shape:
        yield from pointwise(use)


@rule("hardshrink_backward softshrink_backward log_sigmoid_backward _prelu_kernel_backward")
def _activation_backward(use: Use) -> Iterator[Axis]:
    return pointwise(use)
