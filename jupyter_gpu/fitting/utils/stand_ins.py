"""A module as a function of its tensors, with all else as it was at one time.

Its tensors are its parameters and buffers, those that are plain attributes, as in DataParallel's
replicas, and the results of its parametrizations, as under PEFT.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.nn.utils import parametrize

from jupyter_gpu.fitting.utils.internals import CHILDREN_KEY, REPLICA_KEY, TENSOR_KEYS


class StandIn:
    """It holds none of the tensors."""

    def __init__(self, module: nn.Module) -> None:
        self._kind = class_of(module)
        self._names = _names_of_tensors(module)
        self._others = _other_attributes(module)
        self._children = {name: StandIn(child) for name, child in _children_of(module).items()}

    def with_tensors(self, tensors: Iterator[Tensor]) -> nn.Module:
        """In the order of `tensors_of`."""
        module = object.__new__(self._kind)
        own = vars(module)
        own.update(self._others, **{key: {} for key in TENSOR_KEYS})
        own.update(zip(self._names, tensors, strict=False))
        children = self._children.items()
        own[CHILDREN_KEY] = {name: child.with_tensors(tensors) for name, child in children}
        return module


def class_of(module: nn.Module) -> type[nn.Module]:
    return parametrize.type_before_parametrizations(module)


def tensors_of(module: nn.Module) -> Iterator[Tensor]:
    yield from (getattr(module, name) for name in _names_of_tensors(module))
    for child in _children_of(module).values():
        yield from tensors_of(child)


def state_of(module: nn.Module) -> Hashable:
    """It changes when any attribute is set, for as long as a `StandIn` keeps the old values."""
    own = *_names_of_tensors(module), *map(id, _other_attributes(module).values())
    return own, *map(state_of, _children_of(module).values())


def _registered(module: nn.Module) -> dict[str, Any]:
    return {
        name: x for key in (*TENSOR_KEYS, CHILDREN_KEY) for name, x in vars(module)[key].items()
    }


def _names_of_tensors(module: nn.Module) -> list[str]:
    names = [k for k, x in (vars(module) | _registered(module)).items() if isinstance(x, Tensor)]
    return sorted([*names, *_registered(module).get("parametrizations", ())])


def _other_attributes(module: nn.Module) -> dict[str, Any]:
    left_out = *TENSOR_KEYS, CHILDREN_KEY, REPLICA_KEY
    own = {k: x for k, x in vars(module).items() if k not in left_out and not isinstance(x, Tensor)}
    return own | {name: x for name, x in _registered(module).items() if x is None}


def _children_of(module: nn.Module) -> dict[str, nn.Module]:
    children = vars(module)[CHILDREN_KEY].items()
    return {name: x for name, x in children if x is not None and name != "parametrizations"}
