"""What an operator costs, in bytes that the card would read and write in the same time."""

from __future__ import annotations

import math

from jupyter_gpu.fitting.programs import Call, Op

# Multiply-adds in the time of one byte: about so from a T4 to an H100, by the bytes of an entry.
_ARITHMETIC = {2: 80, 4: 15}
_IN_FLOAT64 = 2
_OF_MATRICES = {"mm", "addmm", "bmm", "baddbmm", "_addmm_activation"}


def cost_of(op: Op) -> float:
    """Without its launch. A kernel waits for the memory or for the arithmetic."""
    moved = sum([view.extent for _, view in op.ins]) + sum([result.nbytes for result in op.outs])
    if not (isinstance(op.call, Call) and op.call.operator.is_a_product and op.ins):
        return moved
    rate = _ARITHMETIC.get(op.ins[0][1].dtype.itemsize, _IN_FLOAT64)
    return max(moved, _multiply_adds(op.call.operator.name, op) / rate)


def _multiply_adds(name: str, op: Op) -> int:
    sizes = [view.size for _, view in op.ins]
    if name in _OF_MATRICES:
        return math.prod(sizes[-2]) * sizes[-1][-1]
    if name in ("convolution", "_convolution"):
        return math.prod(op.outs[0].layout.size) * math.prod(sizes[1][1:])
    if name == "convolution_backward":
        return 2 * math.prod(sizes[0]) * math.prod(sizes[2][1:])
    if name.startswith("_scaled_dot_product"):
        is_backward = name.endswith("_backward")
        query, key = sizes[1:3] if is_backward else sizes[:2]
        return (5 if is_backward else 2) * math.prod(query) * key[-2]
    return 0
