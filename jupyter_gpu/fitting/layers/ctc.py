"""The CTC loss, a few sequences at a time. PyTorch's operator has its lengths in lists."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from jupyter_gpu.fitting.layers import by_sample
from jupyter_gpu.fitting.layers.by_sample import KERNELS, Kernel, Layer

_NONE, _MEAN = 0, 1  # of `reduction`


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: int = _MEAN,
    zero_infinity: bool = False,
) -> Tensor | None:
    """None for a call that cuDNN may take, and for one that PyTorch has an error for."""
    if log_probs.dim() != 3 or targets.dtype is not torch.int64 or not targets.numel():
        return None
    if not by_sample.are_plain([log_probs]) or torch.is_autocast_enabled("cpu"):
        return None
    # Copies, since PyTorch reads them now, and the caller may change them before the backward.
    frames, lengths = (torch.as_tensor(x).cpu().clone() for x in (input_lengths, target_lengths))
    steps, batch, _ = log_probs.shape
    if any(x.shape != (batch,) or x.is_floating_point() or x.min() < 0 for x in (frames, lengths)):
        return None
    longest = int(lengths.max())
    if targets.shape == (int(lengths.sum()),):  # one after the other, so they get a row each
        places = (lengths.cumsum(0) - lengths)[:, None] + torch.arange(longest, device="cpu")
        targets = targets[places.clamp(max=len(targets) - 1)]
    if targets.dim() != 2 or len(targets) != batch or targets.shape[1] < longest:
        return None
    if frames.max() > steps:
        return None

    (log_probs,) = by_sample.autocast([log_probs], torch.float32)
    table = batch * steps * (2 * targets.shape[1] + 1) * log_probs.itemsize  # of all alignments
    options = int(blank), bool(zero_infinity)
    layer = Layer("ctc", options, [1, 0, 0, 0], [0], workspace=table, backward_workspace=2 * table)
    (losses,) = layer(log_probs, targets.to(log_probs.device), frames, lengths)
    if reduction == _MEAN:
        return (losses / lengths.clamp(min=1).to(losses)).mean()
    return losses if reduction == _NONE else losses.sum()


def with_lengths_in_lists(args: tuple[Any, ...]) -> tuple[Any, ...]:
    """As PyTorch makes them, except under a mode. There it divides by lengths on another device."""
    lengths = args[2:4]
    if not all(isinstance(x, Tensor) and x.dtype in (torch.int32, torch.int64) for x in lengths):
        return args
    return *args[:2], *(x.flatten().tolist() for x in lengths), *args[4:]


def _run(inputs: list[Tensor], blank: int, zero_infinity: bool) -> list[Tensor]:
    return [torch.ops.aten.ctc_loss.Tensor(*inputs, blank, _NONE, zero_infinity)]


def _shapes(inputs: list[Tensor], *_: Any) -> list[Tensor]:
    return [inputs[0].new_empty(inputs[0].shape[1])]


KERNELS["ctc"] = Kernel(_run, _shapes)
