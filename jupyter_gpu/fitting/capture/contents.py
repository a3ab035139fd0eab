"""The contents of lists, dicts, sets and small helper objects that a forward may write to."""

from __future__ import annotations

import enum
import functools
import os
import sys
import sysconfig
from argparse import Namespace
from collections import deque
from itertools import compress
from operator import is_
from types import FunctionType, SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor, nn

PLAIN = (bool, int, float, str)
_INSTALLED = ("site-packages", "dist-packages", sysconfig.get_path("stdlib") + os.sep)
_MOST_ITEMS = 256  # of a longer list only the end is kept, and of a larger dict only the length
_LARGEST_ARRAY = 4096
_MOST_NESTED = 16
_DEEPEST = 3


@functools.lru_cache(maxsize=4096)
def is_users_module(name: str) -> bool:
    path = getattr(sys.modules.get(name), "__file__", None) or ""
    built_in = name in sys.builtin_module_names or name.partition(".")[0] in (
        "torch",
        "jupyter_gpu",
    )
    return not built_in and not any(part in path for part in _INSTALLED)


def is_users_class(kind: type) -> bool:
    """Whether the class comes from the notebook or the user's own files."""
    return is_users_module(kind.__module__)


def is_container(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.size <= _LARGEST_ARRAY and value.flags.writeable
    if isinstance(value, list | dict | set | deque | SimpleNamespace | Namespace):
        return True
    return (
        is_users_class(type(value))
        and hasattr(value, "__dict__")
        and not isinstance(value, nn.Module | Tensor | type)
    )


@functools.lru_cache(maxsize=4096)
def is_constant(kind: type) -> bool:
    """Whether `setting_of` tells more than the type, for a value that is not plain."""
    return issubclass(kind, tuple | enum.Enum | np.generic | FunctionType)


def setting_of(value: Any) -> Any:
    """What a proof is tied to: a constant's value, a function's code, and otherwise the type."""
    if type(value) in PLAIN or isinstance(value, np.generic | enum.Enum):
        return value if value == value else None
    if isinstance(value, tuple) and len(value) <= _MOST_NESTED:
        return tuple(map(setting_of, value))
    return value.__code__ if isinstance(value, FunctionType) else type(value)


class Switches:
    """What a proof is tied to among the attributes of torch.nn's own layers.

    Those ask of a float, such as a rate, only whether it is 0. A deep network has thousands of
    attributes, so the answer is worked out again only when one has changed.
    """

    def __init__(self) -> None:
        self._kinds: list[type] = []
        self._is_plain: list[bool] = []
        self._plain: list[Any] | None = None
        self._answer: tuple[Any, ...] = ()

    def of(self, values: list[Any]) -> tuple[Any, ...]:
        if (kinds := list(map(type, values))) != self._kinds:
            self._kinds, self._plain = kinds, None
            self._is_plain = [kind in PLAIN for kind in kinds]
        if (plain := list(compress(values, self._is_plain))) != self._plain:
            self._answer = len(kinds), *(x == 0 if type(x) is float else x for x in plain)
            self._plain = plain
        return self._answer


class Contents:
    """What a container and the small ones in it hold now."""

    __slots__ = ("_kept",)

    def __init__(self, container: Any) -> None:
        self._kept: list[tuple[Any, int, Any]] = []
        self._keep(container, 0)

    def _keep(self, container: Any, depth: int) -> None:
        if isinstance(container, np.ndarray):
            container = np.atleast_1d(container)
            self._kept.append((container, len(container), container.copy()))
            return
        if not isinstance(container, list | dict | set | deque):
            container = vars(container)
        items = _items(container)
        self._kept.append((container, len(container), items))
        if depth < _DEEPEST and 0 < len(container) <= _MOST_NESTED:
            for item in items.values() if isinstance(items, dict) else items:
                if is_container(item):
                    self._keep(item, depth + 1)

    def changed(self) -> list[Any]:
        """Copies of the containers that are no longer as they were."""
        return [
            _items(container)
            for container, length, items in self._kept
            if len(container) != length or not unchanged(_items(container), items)
        ]

    def settings(self) -> list[Any]:
        """Of all that has a name in it, or is in a short list. A long one is more likely a log."""
        found: list[Any] = []
        for _, length, items in self._kept:
            if isinstance(items, dict):
                found += map(setting_of, items.values())
            elif isinstance(items, np.ndarray):
                found.append(items.size <= _MOST_NESTED and items.tobytes())
            else:
                found.append(length <= _MOST_NESTED and tuple(map(setting_of, items)))
        return found

    def restore(self) -> None:
        for container, length, items in self._kept:
            if len(container) == length and unchanged(_items(container), items):
                continue
            if isinstance(container, np.ndarray):
                container[...] = items
            elif isinstance(container, list):
                container[length - len(items) :] = items
            elif len(items) == length:
                container.clear()
                if isinstance(container, dict):
                    for key, value in items.items():
                        container[key] = value
                else:
                    (container.update if isinstance(container, set) else container.extend)(items)


def _items(container: Any) -> Any:
    if isinstance(container, np.ndarray):
        return container.copy()
    if isinstance(container, list):
        return container[-_MOST_ITEMS:]
    if len(container) > _MOST_ITEMS:
        return ()
    return dict(container) if isinstance(container, dict) else list(container)


def unchanged(now: Any, then: Any) -> bool:
    if isinstance(now, np.ndarray):
        return now.tobytes() == bytes(then.tobytes())
    if isinstance(now, dict) and isinstance(then, dict):
        now, then = now.values(), then.values()
    return len(now) == len(then) and all(map(is_, now, then))
