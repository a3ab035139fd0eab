"""Takes nested arguments and results apart into tensors, and puts them together again."""

from __future__ import annotations

import dataclasses
import enum
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

_DEEPEST = 8
_MOST_FOREIGN_FIELDS = 256  # an object with more is a tokenizer or the like, not a batch
_PLAIN = (int, float, str, bool)
_HEAP_TYPE = 1 << 9


class Constant(NamedTuple):
    value: Any


class Maker:
    """Puts together a tensor that is more than its values."""

    def make(self, parts: list[Any]) -> Tensor:
        raise NotImplementedError


Opener = Callable[[Tensor], tuple[Maker, list[Any]] | None]


class Container(NamedTuple):
    kind: Any  # a class, or a Maker
    keys: tuple[Any, ...] | None  # of a mapping
    items: tuple[TreeSpec, ...]
    names: tuple[str, ...]
    attributes: tuple[TreeSpec, ...]
    factory: Any = None  # of a defaultdict


TreeSpec = int | Constant | Container  # an int is a position in the leaves


class Tree:
    """`leaves` holds each tensor once, and arrays and lists that may have one entry per sample."""

    __slots__ = ("_opened", "_opener", "_positions", "containers", "has_cache", "leaves", "spec")

    def __init__(self, value: Any, opener: Opener | None = None) -> None:
        """With an `opener`, the tensors that it knows are taken apart too."""
        self._opener, self._opened = opener, dict[int, Any]()
        self.leaves: list[Any] = []
        self.containers: list[tuple[Any, Container]] = []
        self.has_cache = False  # a key-value cache with something in it
        self._positions: dict[int, int] = {}
        self.spec = self._visit(value, 0, False)

    def _visit(self, value: Any, depth: int, in_cache: bool) -> TreeSpec:
        if self._opener and isinstance(value, Tensor) and depth <= _DEEPEST:
            if id(value) not in self._opened:
                self._opened[id(value)] = self._opener(value)
            if opened := self._opened[id(value)]:
                parts = tuple([self._visit(part, depth + 1, in_cache) for part in opened[1]])
                return Container(opened[0], None, parts, (), ())
        if isinstance(value, Tensor | np.ndarray) or _is_column(value):
            position = self._positions.setdefault(id(value), len(self.leaves))
            if position == len(self.leaves):
                self.leaves.append(value)
            self.has_cache |= in_cache and isinstance(value, Tensor) and value.numel() > 1
            return position
        kind = type(value)
        if value is None or kind in _PLAIN or depth > _DEEPEST:
            return Constant(value)
        in_cache = in_cache or "Cache" in kind.__name__
        keys: Any = None
        items: Any = ()
        if isinstance(value, dict):
            keys, items = tuple(dict.keys(value)), dict.values(value)
            if isinstance(value, OrderedDict):
                keys, items = tuple(OrderedDict.keys(value)), OrderedDict.values(value)
        elif isinstance(value, list | tuple):
            items = value
        elif not (_is_record(value) and (in_cache or _holds_tensors(value, depth))):
            return Constant(value)
        fields = {} if kind in (tuple, list, dict) else _fields(value)
        node = Container(
            kind,
            keys,
            tuple([self._visit(item, depth + 1, in_cache) for item in items]),
            tuple(fields),
            tuple([self._visit(item, depth + 1, in_cache) for item in fields.values()]),
            value.default_factory if isinstance(value, defaultdict) else None,
        )
        if not isinstance(value, tuple):
            self.containers.append((value, node))
        return node

    def restore(self) -> None:
        """Gives every container that was taken apart its contents of that time again."""
        originals = {id(node): container for container, node in self.containers}
        for container, node in self.containers:
            _fill(container, node, lambda spec: build(spec, self.leaves, originals))


def _is_column(value: Any) -> bool:
    kind = type(value)
    return (kind is list or kind is tuple) and len(value) > 1 and (
        all(type(item) in _PLAIN for item in value)
    )  # fmt: skip


def _is_record(value: Any) -> bool:
    """Whether the object is nothing but its attributes, so that a copy can be made of them."""
    if isinstance(value, nn.Module | type | ModuleType | enum.Enum):
        return False
    if isinstance(value, SimpleNamespace) or dataclasses.is_dataclass(value):
        return True
    return hasattr(value, "__dict__") and all(
        base.__flags__ & _HEAP_TYPE and not vars(base).get("__slots__") and _is_python(base)
        for base in type(value).__mro__[:-1]
    )


def _is_python(kind: type) -> bool:
    return isinstance(vars(kind).get("__new__", staticmethod(len)), staticmethod)


def _fields(value: Any) -> dict[str, Any]:
    fields = dict(getattr(value, "__dict__", ()))
    if dataclasses.is_dataclass(value) and hasattr(type(value), "__slots__"):
        fields |= {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return fields


def _holds_tensors(value: Any, depth: int) -> bool:
    waiting, looked = [(value, depth)], 0
    while waiting and looked < _MOST_FOREIGN_FIELDS:
        value, depth = waiting.pop(0)
        looked += 1
        if isinstance(value, Tensor):
            return True
        if isinstance(value, dict):
            inner: Any = value.values()
        elif isinstance(value, list | tuple):
            inner = value
        else:
            inner = _fields(value).values() if _is_record(value) else {}.values()
        if depth < _DEEPEST and len(inner) < _MOST_FOREIGN_FIELDS:
            waiting += [(item, depth + 1) for item in inner]
    return False


def build(spec: TreeSpec, leaves: list[Any], originals: dict[int, Any] | None = None) -> Any:
    """A new structure of that spec around other leaves."""
    if isinstance(spec, int):
        return leaves[spec]
    if isinstance(spec, Constant):
        return spec.value
    if originals and id(spec) in originals:
        return originals[id(spec)]
    kind = spec.kind
    if isinstance(kind, Maker):
        return kind.make([build(item, leaves, originals) for item in spec.items])
    if issubclass(kind, tuple):
        items = [build(item, leaves, originals) for item in spec.items]
        made = kind(items) if hasattr(kind, "n_fields") else tuple.__new__(kind, items)
    else:
        made = kind.__new__(kind)
    _fill(made, spec, lambda inner: build(inner, leaves, originals))
    return made


def _fill(target: Any, node: Container, make: Callable[[TreeSpec], Any]) -> None:
    if node.keys is not None:
        base: Any = OrderedDict if isinstance(target, OrderedDict) else dict
        base.clear(target)
        for key, item in zip(node.keys, node.items, strict=True):
            base.__setitem__(target, key, make(item))
        if node.factory:
            target.default_factory = node.factory
    elif isinstance(target, list):
        list.__setitem__(target, slice(None), [make(item) for item in node.items])
    attributes = getattr(target, "__dict__", {})
    attributes.clear()
    for name, item in zip(node.names, node.attributes, strict=True):
        if hasattr(type(target), "__slots__") and dataclasses.is_dataclass(target):
            object.__setattr__(target, name, make(item))
        else:
            attributes[name] = make(item)


def same(a: Any, b: Any) -> bool:
    """Whether two specs, or two values that are not tensors, are alike."""
    if a is b:
        return True
    if type(a) is not type(b) or isinstance(a, Tensor):
        return False
    if isinstance(a, tuple | list):
        return len(a) == len(b) and all(map(same, a, b))
    if isinstance(a, dict):
        return same(list(a.items()), list(b.items()))
    try:
        return bool(np.array_equal(a, b) if isinstance(a, np.ndarray) else a == b)
    except Exception:
        return False


def outline(spec: TreeSpec) -> Any:
    """The spec, knowing of its numbers only whether they are 0 or 1, as switches are."""
    if isinstance(spec, int):
        return spec
    if isinstance(spec, Constant):
        if type(spec.value) in (int, float, np.float32, np.float64):
            return bool(spec.value == 0), bool(spec.value == 1)
        return (spec.value,) if isinstance(spec.value, bool | str) else type(spec.value)
    return spec.kind, spec.keys, tuple(map(outline, spec.items + spec.attributes))


def containers(spec: TreeSpec) -> Iterator[Container]:
    if isinstance(spec, Container):
        yield spec
        for inner in spec.items + spec.attributes:
            yield from containers(inner)


def numbers(spec: TreeSpec) -> Iterator[float]:
    if isinstance(spec, Container):
        for inner in spec.items + spec.attributes:
            yield from numbers(inner)
    elif isinstance(spec, Constant) and isinstance(spec.value, int | float | np.number):
        yield float(spec.value)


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
