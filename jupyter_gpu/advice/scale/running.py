"""Runs one step of training or prediction."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from jupyter_gpu.advice.scale.expression import ScaleError, Step, tensors_in


def run_step(step: Step, inputs: dict[str, Any], weights: list[nn.Parameter], train: bool) -> None:
    """The forward and, for training, the backward. Gradients are left on `weights`."""
    for weight in weights:
        weight.grad = None
    with torch.set_grad_enabled(train):
        output = step(inputs)
        if train:
            # `inputs` keeps gradients out of tensors that the model reaches but does not own.
            _loss(output).backward(inputs=[w for w in weights if w.requires_grad])


def _loss(output: Any) -> Tensor:
    given = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    tensors = [t for t in tensors_in((given, output)) if t.requires_grad]
    if not tensors:
        raise ScaleError("the result has no gradient to train with: add --inference")
    if tensors[0].numel() == 1 and not tensors[0].ndim:
        return tensors[0]
    # With no loss given, this one needs as much memory and time as a cross-entropy.
    return torch.stack([t.real.log_softmax(-1).mean().float() for t in tensors]).sum()
