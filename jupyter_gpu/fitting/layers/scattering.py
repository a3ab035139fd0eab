"""Sums into rows that an index chooses, as messages are summed into a graph's nodes.

PyTorch's operators add to a tensor that they are given, so a chunk of the messages does not give a
partial sum. This one starts from zeros.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from jupyter_gpu.fitting.layers.by_sample import KERNELS, SHARED, Kernel, Layer


def scattered(rows: int, index: Tensor, source: Tensor) -> Tensor:
    """Below autograd. The index has a row for each of the source's, or for each of its entries."""
    layer = Layer("scattered", (rows,), [0, 0], [SHARED])
    result: Tensor = torch.ops.jupyter_gpu.by_sample([index, source], *layer.arguments(), 0)[0]
    return result


def _run(inputs: list[Tensor], rows: int) -> list[Tensor]:
    index, source = inputs
    (total,) = _shapes(inputs, rows)
    add = Tensor.index_add_ if index.dim() == 1 else Tensor.scatter_add_
    return [add(total.zero_(), 0, index, source)]


def _shapes(inputs: list[Tensor], rows: int, *_: Any) -> list[Tensor]:
    return [inputs[1].new_empty(rows, *inputs[1].shape[1:])]


KERNELS["scattered"] = Kernel(_run, _shapes)
