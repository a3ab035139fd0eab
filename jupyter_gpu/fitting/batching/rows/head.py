"""Finds a model's head, and has it return a placeholder."""

from __future__ import annotations

import functools
import threading
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from jupyter_gpu.fitting import capture
from jupyter_gpu.fitting.batching.rows import functions
from jupyter_gpu.fitting.utils import host, internals
from jupyter_gpu.patching import Replaced

_shape = attrgetter("shape")
_LEAST_WIDTH = 256
_WIDER = 4  # times its input, where that has positions
_MUCH_WIDER = 16  # where it may be a classifier's, with one row for each sample


def head_shapes(weights: Sequence[Tensor]) -> set[tuple[int, ...]]:
    """The shapes of the matrices whose results are wider than any layer takes."""
    shapes = {tuple(shape) for shape in set(map(_shape, weights)) if len(shape) == 2}
    taken = max((inputs for _, inputs in shapes), default=0)
    return {s for s in shapes if s[0] > taken and s[0] >= max(_LEAST_WIDTH, _WIDER * s[1])}


def deferring_head(weights: Sequence[Tensor], budget: int, least: float = 0) -> Replaced:
    """Within it, this thread's logits of `least` bytes or more are placeholders."""
    shapes, thread, real = head_shapes(weights), threading.get_ident(), F.linear

    @functools.wraps(real)
    def linear(input: Any, weight: Any, bias: Any = None) -> Tensor:
        if tuple(weight.shape) in shapes and threading.get_ident() == thread:
            operands = [x for x in (input, weight, bias) if x is not None]
            width, inputs = weight.shape
            if (
                all(host.is_dense(x) and x.is_floating_point() for x in operands)
                and input.shape[-1:] == (inputs,)
                and input.dim() > (1 if width >= _MUCH_WIDER * inputs else 2)
                and input.nbytes * width >= least * inputs
                and internals.subclasses_are_on()
                and not internals.in_transform()
                and not capture.inside_checkpoint()  # whose second run would save other tensors
            ):
                return functions.started(input, weight, bias, budget)
        return real(input, weight, bias)

    return Replaced([(vars(F), "linear", linear)] if shapes else [])
