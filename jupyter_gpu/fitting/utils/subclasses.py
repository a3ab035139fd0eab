"""Tensors that carry more than their values: a class, as MONAI's do, or attributes, as Keras's."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from jupyter_gpu.fitting.utils import internals, placeholder, pytree


def is_dressed(tensor: Tensor) -> bool:
    """A subclass that handles operators itself is more than a dress, and so is a weight."""
    kind = type(tensor)
    if kind is Tensor:
        return bool(vars(tensor))
    is_array = kind.__torch_dispatch__ is Tensor.__torch_dispatch__
    return is_array and not isinstance(tensor, nn.Parameter)


def bare(tensor: Tensor) -> Tensor:
    return _as(Tensor, tensor) if is_dressed(tensor) else tensor


def dressed_like(tensor: Tensor, model: Tensor) -> Tensor:
    return Dress(type(model)).make([tensor, vars(model)]) if is_dressed(model) else tensor


def _as(kind: type, tensor: Tensor) -> Tensor:
    with internals.as_plain_tensors():
        alias: Tensor = internals.tensor_method("as_subclass")(tensor, kind)
    return alias


@dataclass(frozen=True)
class Dress(pytree.Maker):
    """Makes a tensor of that class from its values and its attributes."""

    kind: type

    def make(self, parts: list[Any]) -> Tensor:
        tensor = _as(self.kind, placeholder.materialize(parts[0]))
        vars(tensor).update(parts[1])
        return tensor
