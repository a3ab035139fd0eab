"""Runs one step of training or prediction."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from jupyter_gpu.advice.scale.backward import Enough, own_backwards
from jupyter_gpu.advice.scale.expression import ScaleError, Step, tensors_in


def run_step(
    step: Step,
    inputs: dict[str, Any],
    weights: list[nn.Parameter],
    train: bool,
    after_backward: Callable[[], None] = lambda: None,
) -> int:
    """The forward and, for training, the backward. Returns how many the expression ran itself.

    A training step is ended after its last backward once `step.backwards` says which that is. It
    may clear its gradients, so `after_backward` is the moment to look at them.
    """
    count = 0

    def after_each() -> None:
        nonlocal count
        count += 1
        step.on_backward()
        after_backward()
        if count == step.backwards:
            raise Enough

    for weight in weights:
        weight.grad = None
    with torch.set_grad_enabled(train):
        with contextlib.suppress(Enough), own_backwards(weights, after_each):
            output = step(inputs)
        if train and not count:
            # `inputs` keeps gradients out of tensors that the model reaches but does not own.
            _loss(output).backward(inputs=[w for w in weights if w.requires_grad])
            after_backward()
    return count


def _loss(output: Any) -> Tensor:
    given = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    tensors = [t for t in tensors_in((given, output)) if t.requires_grad]
    if not tensors:
        raise ScaleError("the result has no gradient to train with: add --inference")
    if tensors[0].numel() == 1 and not tensors[0].ndim:
        return tensors[0]
    # With no loss given, this one needs as much memory and time as a cross-entropy.
    return torch.stack([t.real.log_softmax(-1).mean().float() for t in tensors]).sum()
