"""Spots steps so small that splitting them could free nothing, while watching them costs time."""

from __future__ import annotations

import math

from torch import Tensor

from jupyter_gpu.fitting.recording import ModelCall
from jupyter_gpu.fitting.utils import graph, internals

AFTER_CALLS = 32
_MOST_BYTES = 1 << 17  # a sixteenth of the smallest block that CUDA's allocator asks for


def is_negligible(roots: list[Tensor], entry: ModelCall) -> bool:
    """Before the backward of a step with one call: is it tiny, and safe to simply run again?"""
    call = entry.call
    anatomy = call.anatomy
    if entry.site.pressed or anatomy.buffers or anatomy.changes_state or anatomy.changes_inputs:
        return False
    if call.rng_state.moved() or not all(weight.requires_grad for weight in call.weights):
        return False
    size = 0
    for node in graph.walk(root.grad_fn for root in roots):
        if internals.is_python_function(node):  # compiled code, which may hide anything
            return False
        if type(node).__name__ not in ("AccumulateGrad", "TBackward0"):
            size += sum(
                math.prod(shape) * dtype.itemsize for shape, dtype in internals.outputs_of(node)
            )
    return size <= _MOST_BYTES
