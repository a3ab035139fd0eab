"""Which variables grew in the host's RAM.

Sizes are estimated from a few items of each container, so that measuring takes milliseconds and
next to no memory, however much the variables hold. No code of the user's runs for it.
"""

from __future__ import annotations

import gc
import sys
import types
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

_ITEMS = 16  # looked at in each container
_OBJECTS = 400  # looked at in each variable
_OPAQUE = (types.ModuleType, types.FunctionType, types.MethodType, types.FrameType, type)
_CONTAINERS = (list, tuple, dict, set, deque)
_SCALARS = (bytes, bytearray, str, int, float)


@dataclass(frozen=True, slots=True)
class Extent:
    size: int  # bytes
    items: int  # of a variable that is a container
    identity: int

    def since(self, before: Extent | None) -> Extent:
        """By how much it grew. All of it is new if the name stands for another object now."""
        if before is None or before.identity != self.identity:
            return self
        return Extent(self.size - before.size, self.items - before.items, self.identity)


def measure(namespace: Mapping[str, object]) -> dict[str, Extent]:
    """What several variables share counts for the first of them."""
    seen: dict[int, object] = {id(namespace): namespace}
    return {name: _extent(value, seen) for name, value in namespace.items()}


def users_locals(frame: types.FrameType | None) -> dict[str, object]:
    """The variables of the user's running functions, as "name in function()", outermost first."""
    found: dict[str, object] = {}
    while frame is not None:
        name = frame.f_code.co_name
        if frame.f_globals.get("__name__") == "__main__" and frame.f_locals is not frame.f_globals:
            where = f"{name}()" if name.isidentifier() else name
            found = {f"{key} in {where}": value for key, value in frame.f_locals.items()} | found
        frame = frame.f_back
    return found


def _extent(root: object, seen: dict[int, object]) -> Extent:
    """Breadth first. Each object has a weight: the number of its like that it stands for."""
    size, pending = 0.0, deque([(root, 1.0)])
    for _ in range(_OBJECTS):
        if not pending:
            break
        item, weight = pending.popleft()
        if id(item) in seen or issubclass(type(item), _OPAQUE):
            continue
        seen[id(item)] = item  # held, or the id of a temporary would be used again
        if (own := _buffer_size(item)) is not None:
            size += own * weight
        elif kind := _container_kind(item):
            size += kind.__sizeof__(item) * weight
            chosen = list(_some_items(item, kind))
            pending += ((each, weight * kind.__len__(item) / len(chosen)) for each in chosen)
        else:
            size += object.__sizeof__(item) * weight
            pending += ((each, weight) for each in gc.get_referents(item)[: 4 * _ITEMS])
    kind = _container_kind(root)
    return Extent(int(size), kind.__len__(root) if kind else 0, id(root))


def _container_kind(item: object) -> Any:
    """The built-in class, whose methods are then called in place of a subclass's."""
    return next((kind for kind in _CONTAINERS if issubclass(type(item), kind)), None)


def _some_items(item: Any, kind: Any) -> Iterator[object]:
    length = kind.__len__(item)
    if kind in (list, tuple):
        # An odd step, so that items which alternate between two kinds are not all of one.
        step = length // _ITEMS | 1
        return (kind.__getitem__(item, place) for place in range(0, length, step))
    if kind is dict and length <= 4 * _ITEMS:  # likely an object's attributes, each unlike the rest
        return iter(dict.values(item))
    return islice(dict.values(item) if kind is dict else kind.__iter__(item), _ITEMS)


def _buffer_size(item: Any) -> int | None:
    """The bytes of something that holds data and no other objects."""
    kind = type(item)
    if kind in _SCALARS:
        return sys.getsizeof(item)
    if issubclass(kind, getattr(sys.modules.get("numpy"), "ndarray", ())):
        return 0 if issubclass(kind, sys.modules["numpy"].memmap) else int(item.nbytes)
    if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
        try:
            return int(item.nbytes) if item.is_cpu else 0
        except (RuntimeError, ValueError):  # sparse tensors and lazy parameters have no such size
            return 0
    return None
