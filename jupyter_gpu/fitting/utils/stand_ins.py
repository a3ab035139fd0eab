"""A module as a function of its tensors, with all else as it was at one time."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

from torch import Tensor, nn

from jupyter_gpu.fitting.utils.internals import CHILDREN_KEY, TENSOR_KEYS


def tensors_of(module: nn.Module) -> Iterator[Tensor]:
    for key in TENSOR_KEYS:
        yield from (tensor for tensor in vars(module)[key].values() if tensor is not None)
    for child in _children_of(module):
        yield from tensors_of(child)


def state_of(module: nn.Module) -> Hashable:
    """It changes when any attribute is set, for as long as a copy keeps the old values alive."""
    own = [id(value) for key, value in vars(module).items() if key not in TENSOR_KEYS]
    return *own, *map(state_of, _children_of(module))


def with_tensors(module: nn.Module, tensors: Iterator[Any]) -> nn.Module:
    """A shallow copy that has those, in the order of `tensors_of`."""
    copy = object.__new__(type(module))
    own = vars(copy)
    own.update(vars(module))
    for key in TENSOR_KEYS:
        own[key] = {name: x if x is None else next(tensors) for name, x in own[key].items()}
    own[CHILDREN_KEY] = {
        name: child if child is None else with_tensors(child, tensors)
        for name, child in own[CHILDREN_KEY].items()
    }
    return copy


def _children_of(module: nn.Module) -> list[nn.Module]:
    return [child for child in vars(module)[CHILDREN_KEY].values() if child is not None]
