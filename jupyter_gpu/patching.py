"""Temporary changes that are taken back even if an interrupt strikes while they are."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, MutableMapping
from contextlib import AbstractContextManager
from typing import Any

_MISSING = object()


class _Debts(threading.local):
    """Each thread's own, since leaving one block also ends those that were entered after it."""

    def __init__(self) -> None:
        self.owed: list[Undo] = []


_debts = _Debts()


class Undo(AbstractContextManager[None]):
    """Calls `action`, which must be safe to repeat, on leaving the block or else in `settle`."""

    def __init__(self, action: Callable[[], object]) -> None:
        self._action = action

    def __enter__(self) -> None:
        _debts.owed.append(self)

    def __exit__(self, *_: object) -> None:
        owed = _debts.owed
        if self in owed:
            settle(owed.index(self))


def depth() -> int:
    return len(_debts.owed)


def settle(down_to: int) -> None:
    """Ends this thread's open blocks, the latest first, until that many are left."""
    owed = _debts.owed
    while len(owed) > down_to:
        try:
            owed[-1]._action()
        except Exception:
            owed.pop()
            raise
        owed.pop()


class Replaced(Undo):
    """Puts values into dictionaries for a while. One that was overwritten meanwhile stays."""

    def __init__(self, changes: list[tuple[MutableMapping[str, Any], str, Any]]) -> None:
        self._changes = [(home, key, home.get(key, _MISSING), new) for home, key, new in changes]
        super().__init__(functools.partial(_put_back, self._changes))

    def __enter__(self) -> None:
        super().__enter__()
        for home, key, _, new in self._changes:
            home[key] = new


def _put_back(changes: list[tuple[MutableMapping[str, Any], str, Any, Any]]) -> None:
    for home, key, old, new in reversed(changes):
        if home.get(key, _MISSING) is new:
            if old is _MISSING:
                del home[key]
            else:
                home[key] = old


class Patch:
    """A new value for an attribute of a class, a module or an object."""

    def __init__(self, owner: Any, name: str, new: Any) -> None:
        self._owner, self.name, self._new = owner, name, new
        self._old = vars(owner).get(name, _MISSING)

    def apply(self) -> None:
        setattr(self._owner, self.name, self._new)

    def take_back(self) -> None:
        """Safe to repeat. A value that was overwritten meanwhile stays."""
        owner, name, old = self._owner, self.name, self._old
        if vars(owner).get(name) is self._new:
            delattr(owner, name) if old is _MISSING else setattr(owner, name, old)


class Patched(Undo):
    """Like `Replaced`, for the attributes of classes and modules."""

    def __init__(self, changes: list[tuple[Any, str, Any]]) -> None:
        self._patches = [Patch(*change) for change in changes]
        super().__init__(functools.partial(_take_back, self._patches))

    def __enter__(self) -> None:
        super().__enter__()
        for patch in self._patches:
            patch.apply()


def _take_back(patches: list[Patch]) -> None:
    for patch in patches:
        patch.take_back()
