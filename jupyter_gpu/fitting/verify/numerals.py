"""Sizes as numbers that record the arithmetic and the tests that the user's code does on them."""

from __future__ import annotations

import builtins
import functools
import linecache
import math
import operator
import sys
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jupyter_gpu.fitting import capture
from jupyter_gpu.patching import Patched, Undo

_BINARY = ("add", "sub", "mul", "floordiv", "mod", "truediv", "pow", "and_", "lshift", "rshift")
_TESTS = ("lt", "le", "eq", "ne", "gt", "ge")
_UNARY = (operator.neg, operator.abs, math.ceil, math.floor, math.trunc, round)
_ROUNDING = (operator.floordiv, operator.rshift, math.floor, math.trunc, round)


class Given(NamedTuple):
    """A number that was not computed from sizes. Its place finds it in another run."""

    place: Hashable
    value: float


class Computed(NamedTuple):
    function: Callable[..., Any]
    operands: tuple[int, ...]  # positions in the record


class Record:
    def __init__(self) -> None:
        self.steps: list[Given | Computed] = []
        self.tests: dict[int, tuple[Hashable, bool]] = {}  # by position: where, and the answer
        self.quotients: list[int] = []  # a loop over `range(len(x) // 16)` tests one for zero
        self._thread: int | None = None
        self._lookup: Hashable = None  # the instruction that last hashed a size
        self._visits: Counter[Hashable] = Counter()

    @contextmanager
    def taken(self) -> Iterator[None]:
        shape: Any = Tensor.shape
        readers: list[tuple[Any, str]] = [(builtins, "len"), (torch, "numel")]
        readers += [(Tensor, name) for name in ("size", "numel", "nelement")]
        patches: list[Any] = [(o, name, self._reader(getattr(o, name))) for o, name in readers]
        patches.append((Tensor, "shape", property(self._reader(shape.__get__))))
        with Undo(lambda: setattr(self, "_thread", None)), Patched(patches):
            self._thread = threading.get_ident()
            yield

    def apply(self, function: Any, operands: tuple[Any, ...], frame: FrameType) -> Any:
        result = function(*map(_plain, operands))
        if not self._follows(frame) or self._lookup == _instruction(frame):
            return result
        position = self._add(Computed(function, tuple(self._position(x, frame) for x in operands)))
        if function in _ROUNDING:
            self.quotients.append(position)
        elif type(result) is bool and not _asserts(frame):
            self.tests[position] = _instruction(frame), result
        return self._numeral(result, position)

    def note_lookup(self, frame: FrameType) -> None:
        """Finding a key in a cache compares it, and is no branch."""
        if self._follows(frame):
            self._lookup = _instruction(frame)

    def _follows(self, frame: FrameType) -> bool:
        return self._thread == threading.get_ident() and capture.is_users(frame)

    def _position(self, number: Any, frame: FrameType) -> int:
        if isinstance(number, _Numeral) and number.record is self:
            return number.position
        place = _instruction(frame)
        self._visits[place] += 1
        return self._add(Given((place, self._visits[place]), _plain(number)))

    def _add(self, step: Given | Computed) -> int:
        self.steps.append(step)
        return len(self.steps) - 1

    def _numeral(self, value: Any, position: int) -> Any:
        if type(value) not in (int, float):
            return value
        number = _Int(value) if type(value) is int else _Float(value)
        number.record, number.position = self, position
        return number

    def _reader(self, read: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(read)
        def noted(*args: Any, **kwargs: Any) -> Any:
            result, frame = read(*args, **kwargs), sys._getframe(1)
            if type(result) not in (int, torch.Size) or not self._follows(frame):
                return result
            if type(result) is int:
                return self._numeral(result, self._position(result, frame))
            return torch.Size([self._numeral(n, self._position(n, frame)) for n in result])

        return noted


def _instruction(frame: FrameType) -> Hashable:
    return frame.f_code, frame.f_lasti


def _asserts(frame: FrameType) -> bool:
    line = linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    is_lambda = frame.f_code.co_firstlineno == frame.f_lineno
    return line.lstrip().startswith("assert ") and not is_lambda


def _plain(number: Any) -> Any:
    return int(number) if isinstance(number, int) else float(number)


class _Numeral:
    """A size, or a number computed from one. Once its record is over, it acts as any number."""

    record: Record
    position: int

    def __hash__(self) -> int:
        self.record.note_lookup(sys._getframe(1))
        return hash(_plain(self))

    def __bool__(self) -> bool:
        return bool(self.record.apply(operator.ne, (self, 0), sys._getframe(1)))

    def __divmod__(self, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        frame = sys._getframe(1)
        parts = operator.floordiv, operator.mod
        return tuple(self.record.apply(part, (self, other), frame) for part in parts)

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        return type(_plain(self)), (_plain(self),)


class _Int(_Numeral, int): ...


class _Float(_Numeral, float):
    def __int__(self) -> int:
        return int(self.record.apply(math.trunc, (self,), sys._getframe(1)))


def _method(function: Any, reflected: bool = False) -> Callable[..., Any]:
    def method(self: _Numeral, *others: Any) -> Any:
        if not all(isinstance(other, int | float) for other in others):
            return NotImplemented
        operands = (*others, self) if reflected else (self, *others)
        return self.record.apply(function, operands, sys._getframe(1))

    return method


for _function in (*_UNARY, *(getattr(operator, name) for name in _BINARY + _TESTS)):
    setattr(_Numeral, f"__{_function.__name__.rstrip('_')}__", _method(_function))
for _name in _BINARY:
    setattr(_Numeral, f"__r{_name.rstrip('_')}__", _method(getattr(operator, _name), True))
