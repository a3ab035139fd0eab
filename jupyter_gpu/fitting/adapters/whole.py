"""PyTorch's functions whose operators hide that they keep the samples apart, or vary with sizes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from jupyter_gpu.fitting.utils import internals

Described = tuple[str, dict[str, Any]] | None


class Whole(NamedTuple):
    """`describe` takes the function's arguments, and returns an operator's name and arguments.

    If it returns None, that call is traced as any other.
    """

    owner: Any
    name: str
    describe: Callable[..., Described]


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Described:
    is_usual = weight.dim() == 2 and input.dim() > 2
    return ("linear", {"input": input, "weight": weight, "bias": bias}) if is_usual else None


def _matmul(input: Any, other: Any, **options: Any) -> Described:
    ranks = [x.dim() if isinstance(x, Tensor) else 0 for x in (input, other)]
    is_batched = min(ranks) > 1 and max(ranks) > 2 and not options
    return ("matmul", {"input": input, "other": other}) if is_batched else None


def _einsum(equation: str, tensors: Any, **_: Any) -> Described:
    is_product = "->" in equation and len(tensors) > 1
    return ("einsum", {"equation": equation, "tensors": list(tensors)}) if is_product else None


def _instance_norm(input: Tensor, weight: Any, bias: Any, mean: Any, *rest: Any) -> Described:
    given = {"input": input, "weight": weight, "bias": bias, "options": rest}
    return ("instance_norm", given) if mean is None else None


def _packed_rnn(rnn: nn.RNNBase, input: Any, hx: Any = None) -> Described:
    if not isinstance(input, PackedSequence):
        return None
    given = input._asdict() | {"hx": list(hx) if isinstance(hx, tuple) else hx}
    dropout = rnn.dropout * rnn.training
    return "packed_rnn", given | {"weights": list(rnn.parameters()), "dropout": dropout}


def _pad_packed(data: Tensor, sizes: Tensor, batch_first: bool, value: float, _: int) -> Described:
    given = {"data": data, "batch_sizes": sizes, "batch_first": batch_first, "value": value}
    return "pad_packed", given


PYTORCH = [
    Whole(F, "linear", _linear),
    *(Whole(owner, "matmul", _matmul) for owner in (torch, Tensor)),
    Whole(Tensor, "__matmul__", _matmul),
    Whole(torch, "instance_norm", _instance_norm),
    Whole(*internals.EINSUM, _einsum),
    Whole(*internals.PAD_PACKED, _pad_packed),
    *(Whole(kind, "forward", _packed_rnn) for kind in (nn.RNN, nn.LSTM, nn.GRU)),
]
