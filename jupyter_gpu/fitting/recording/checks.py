"""Finds out whether the real kernel would refuse a call, so that its error comes at once.

The kernels for fake tensors check less: they let `1 - mask` pass, or a fill that overflows float16.
So the real one is tried once for each kind of call, on one entry along each of the operator's axes.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Hashable

import torch
from torch import Tensor

from jupyter_gpu.fitting.operators import Axis
from jupyter_gpu.fitting.programs import Call
from jupyter_gpu.fitting.utils import internals
from jupyter_gpu.fitting.utils.logs import log
from jupyter_gpu.oom import classify

_MOST_ENTRIES = 1 << 12


class Checks:
    def __init__(self) -> None:
        self._passed: set[Hashable] = set()

    def passes(
        self, kind: Hashable, call: Call, axes: tuple[Axis, ...], operands: list[Tensor]
    ) -> bool:
        """`kind` has all that describes the call but its operands' sizes."""
        name = call.operator.name
        # The callers of these have checked them, and may have aligned their operands.
        is_trusted = "backward" in name or "attention" in name or "::" in name
        if kind in self._passed or is_trusted or call.names_a_size or not axes:
            return True
        sizes = [list(operand.shape) for operand in operands]
        for axis in axes:
            for size, dim in zip(sizes, axis.ins, strict=True):
                if dim is not None:
                    size[dim] = min(size[dim], 1)
        if sum(map(math.prod, sizes)) > _MOST_ENTRIES:
            return True
        value = int(call.operator.is_pointwise)  # 1 is a valid divisor, and 0 a valid index
        try:
            with internals.below_autograd(), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                args, kwargs = call.bind(
                    [
                        torch.full(size, value, dtype=operand.dtype, device=operand.device)
                        for size, operand in zip(sizes, operands, strict=True)
                    ]
                )
                call.func(*args, **kwargs)
        except Exception as error:
            log.debug("%s has failed on small operands: %.200r", call.func, error)
            return classify(error) != "never"
        if len(self._passed) > _MOST_ENTRIES:
            self._passed.clear()
        self._passed.add(kind)
        return True
