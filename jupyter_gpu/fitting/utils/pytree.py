"""Finds the tensors in nested arguments and results."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from torch import Tensor, nn

_DEEPEST = 8
_MOST_FIELDS = 64  # an object with more is a tokenizer or the like, and not a batch


def tensors_in(value: Any, depth: int = _DEEPEST) -> Iterator[Tensor]:
    """The tensors in plain lists, tuples and dicts: all that a torch function looks at."""
    if isinstance(value, Tensor):
        yield value
    elif depth and isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors_in(item, depth - 1)


def swap(value: Any, kind: type, replace: Callable[[Any], Any]) -> Any:
    """A copy of plain lists, tuples and dicts with every instance of `kind` replaced."""
    if isinstance(value, kind):
        return replace(value)
    container = type(value)
    if container is tuple or container is list:
        return container([swap(item, kind, replace) for item in value])
    if container is dict:
        return {key: swap(item, kind, replace) for key, item in value.items()}
    return value


def tensors_behind(value: Any, depth: int = 5) -> Iterator[Tensor]:
    """Also those in the attributes of an object, as a dataclass or a batch of graphs has them."""
    if isinstance(value, Tensor):
        yield value
    elif depth and not isinstance(value, nn.Module | ModuleType | type):
        items = value if isinstance(value, list | tuple | dict) else attributes_of(value)
        if len(items) <= _MOST_FIELDS:
            for item in items.values() if isinstance(items, dict) else items:
                yield from tensors_behind(item, depth - 1)


def attributes_of(value: object) -> dict[str, Any]:
    try:
        found = object.__getattribute__(value, "__dict__")  # past any `__getattr__`
    except AttributeError:
        return {}
    return found if isinstance(found, dict) else {}
