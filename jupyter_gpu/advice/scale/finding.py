"""Finds the optimizers, and what owns them, among the user's variables."""

from __future__ import annotations

import gc
import itertools
import types
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

# From a variable to `trainer.strategy.optimizers[0]`, with an instance's dict at each attribute.
_DEPTH = 5
_WIDTH = 2_000  # items of one container; a longer one is data
_MOST_OBJECTS = 200_000
_OPAQUE = (types.ModuleType, types.FrameType, types.FunctionType, type, Tensor)
_IPYTHONS_NAMES = ("In", "Out", "exit", "quit", "get_ipython")


def within_reach(namespace: Mapping[str, Any]) -> list[Any]:
    """The variables' values and the objects a few references from them, nearest first.

    It follows the collector's references, so no property of the user's runs. IPython's output
    cache is left out, because an optimizer that only it keeps trains nothing.
    """
    level = [value for name, value in namespace.items() if not _is_ipythons(name)]
    found: dict[int, Any] = {}
    for _ in range(_DEPTH + 1):
        following: list[Any] = []
        for item in level:
            if id(item) in found or issubclass(type(item), _OPAQUE) or item is namespace:
                continue
            found[id(item)] = item
            if len(found) + len(following) < _MOST_OBJECTS:
                inner = itertools.islice(gc.get_referents(item), _WIDTH)
                following += filter(gc.is_tracked, inner)
        level = following
    return list(found.values())


def _is_ipythons(name: object) -> bool:
    """`_`, `__`, `_7` and `_oh` are its output cache."""
    is_cache = str(name).startswith("_") and str(name).strip("_0123456789") in ("", "oh")
    return is_cache or name in _IPYTHONS_NAMES


def instances(kind: Any, objects: Iterable[Any]) -> list[Any]:
    """Unlike `isinstance`, this asks no proxy for its `__class__`."""
    return [item for item in objects if issubclass(type(item), kind)]


def optimizers_of(weights: Iterable[Tensor], candidates: Iterable[Any]) -> list[Optimizer]:
    """Those that update any of `weights`, each once."""
    ours = {id(weight) for weight in weights}
    found: dict[int, Optimizer] = {}
    for candidate in instances(Optimizer, candidates):
        optimizer = getattr(candidate, "optimizer", candidate)  # accelerate and Lightning wrap it
        groups = getattr(optimizer, "param_groups", ())  # none if its constructor failed
        if any(id(weight) in ours for group in groups for weight in group["params"]):
            # A wrapper such as Lookahead has the very groups of the optimizer inside it.
            found.setdefault(id(groups), optimizer)
    return list(found.values())
