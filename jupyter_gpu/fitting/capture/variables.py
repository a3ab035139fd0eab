"""The Python state outside a model that the user's forward can reach by name.

From the methods of the user's modules, the search follows the globals and enclosed variables that
their code loads, into the user's functions and classes. It ends at numbers and flags, containers
and generators. Those are kept and put back like a module's attributes, and a proof holds for
their values. It also holds only while every other name has the same kind of value.
"""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import CellType, CodeType, FunctionType
from typing import Any

from jupyter_gpu.fitting.capture.contents import (
    PLAIN,
    is_container,
    is_users_class,
    is_users_module,
    setting_of,
)
from jupyter_gpu.fitting.utils.rng import GENERATORS

Home = dict[str, Any] | CellType | type
_MOST_FOLLOWED = 512  # functions and classes


class Variables:
    """Those of one model."""

    def __init__(self, owners: Iterable[Any]) -> None:
        """From these classes and functions."""
        self.names: list[str] = []  # of the numbers, flags and containers
        self.generators: list[Any] = []
        self.code: list[CodeType] = []  # of the functions that were followed
        self._homes: list[Home] = []
        self._others: list[tuple[str, Home]] = []
        self._noted: set[tuple[str, int]] = set()
        waiting: list[Any] = [x for owner in owners for x in getattr(owner, "__mro__", [owner])]
        seen: set[int] = set()
        while waiting and len(seen) < _MOST_FOLLOWED:
            owner = waiting.pop()
            if _is_users(owner) and id(owner) not in seen:
                seen.add(id(owner))
                if isinstance(owner, FunctionType):
                    self.code.append(getattr(inspect.unwrap(owner), "__code__", owner.__code__))
                waiting += [self._note(name, home) for name, home in _places_in(owner)]

    def _note(self, name: str, home: Home) -> Any:
        """Returns where the search may go on."""
        value = _read(name, home)
        if (name, id(home)) in self._noted:
            return None
        self._noted.add((name, id(home)))
        if not self._keeps(name, home):
            self._others.append((name, home))
        if isinstance(value, GENERATORS):
            self.generators.append(value)
        elif is_container(value):
            inner = value if isinstance(value, dict) else getattr(value, "__dict__", {})
            self.generators += [x for x in inner.values() if isinstance(x, GENERATORS)]
            return type(value)
        elif isinstance(value, FunctionType | staticmethod | classmethod):
            return getattr(value, "__wrapped__", value)
        return value

    def _keeps(self, name: str, home: Home) -> bool:
        value = _read(name, home)
        if kept := type(value) in PLAIN or is_container(value):
            self.names.append(name)
            self._homes.append(home)
        return kept

    def others(self) -> list[Any]:
        """The settings of the names that are not put back."""
        return [setting_of(_read(*place)) for place in self._others]

    def look_again(self) -> None:
        """A name may have got a number or a container since."""
        self._others = [place for place in self._others if not self._keeps(*place)]

    def values(self) -> list[Any]:
        return list(map(_read, self.names, self._homes))

    def assign(self, values: list[Any]) -> None:
        for name, home, value in zip(self.names, self._homes, values, strict=False):
            if _read(name, home) is value:
                continue
            if isinstance(home, dict):
                home[name] = value
            else:
                setattr(home, name if isinstance(home, type) else "cell_contents", value)


def _is_users(owner: Any) -> bool:
    if isinstance(owner, FunctionType):
        return is_users_module(owner.__module__ or "")
    return isinstance(owner, type) and is_users_class(owner)


def _places_in(owner: FunctionType | type) -> Iterator[tuple[str, Home]]:
    if isinstance(owner, type):
        names = (name for name in vars(owner) if not name.startswith("__") or name == "__call__")
        yield from ((name, owner) for name in names)
    else:
        yield from ((name, owner.__globals__) for name in sorted(_globals_in(owner.__code__)))
        yield from zip(owner.__code__.co_freevars, owner.__closure__ or (), strict=True)


@functools.lru_cache(maxsize=4096)
def _globals_in(code: CodeType) -> set[str]:
    """`co_names` has attributes too, which notebooks' variables are often named like."""
    names = {each.argval for each in dis.get_instructions(code) if each.opname.endswith("_GLOBAL")}
    return names.union(*(_globals_in(x) for x in code.co_consts if isinstance(x, CodeType)))


def _read(name: str, home: Home) -> Any:
    if isinstance(home, CellType):
        with suppress(ValueError):  # it is not assigned
            return home.cell_contents
        return None
    return (home if isinstance(home, dict) else vars(home)).get(name)
