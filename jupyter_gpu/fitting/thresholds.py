"""Finds the user's tests on the size of the batch, such as `if len(x) > 500:`.

A probe on a few rows never takes the other arm. So in two more trials, sizes are numbers that note
what is done with them. That tells how each test comes out for any number of rows.
"""

from __future__ import annotations

import builtins
import functools
import operator
import sys
import threading
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jupyter_gpu.fitting import callers
from jupyter_gpu.fitting.errors import clear_frames
from jupyter_gpu.fitting.undo import Patched, Undo

BRANCHES = "its forward tests the size of the batch"
_ARITHMETIC = ("add", "sub", "mul", "floordiv", "mod", "truediv", "pow", "and_")
_TESTS = ("lt", "le", "eq", "ne", "gt", "ge")


class _Given(NamedTuple):
    """A number that was not computed from sizes. Its place finds it in the other trial."""

    place: Hashable
    value: float


class _Computed(NamedTuple):
    function: Callable[[Any, Any], Any]
    left: int  # positions on the tape
    right: int


class _Tape:
    def __init__(self) -> None:
        self.steps: list[_Given | _Computed] = []
        self.tests: list[int] = []
        self.thread: int | None = threading.get_ident()
        self.lookup: Hashable = None  # the instruction that last hashed a size
        self._visits: Counter[Hashable] = Counter()

    def follows(self, frame: FrameType) -> bool:
        return self.thread == threading.get_ident() and callers.is_users(frame)

    def position(self, number: Any, frame: FrameType) -> int:
        if isinstance(number, _Noting) and number.tape is self:
            return number.position
        place = _instruction(frame)
        self._visits[place] += 1
        return self.add(_Given((place, self._visits[place]), _plain(number)))

    def add(self, step: _Given | _Computed) -> int:
        self.steps.append(step)
        return len(self.steps) - 1

    def noting(self, value: Any, position: int) -> Any:
        if type(value) not in (int, float):
            return value
        number = _Int(value) if type(value) is int else _Float(value)
        number.tape, number.position = self, position
        return number

    def reader(self, read: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(read)
        def noted(*args: Any, **kwargs: Any) -> Any:
            result, frame = read(*args, **kwargs), sys._getframe(1)
            if type(result) not in (int, torch.Size) or not self.follows(frame):
                return result
            if type(result) is int:
                return self.noting(result, self.position(result, frame))
            return torch.Size([self.noting(size, self.position(size, frame)) for size in result])

        return noted


def _instruction(frame: FrameType) -> Hashable:
    return frame.f_code, frame.f_lasti


def _plain(number: Any) -> Any:
    return int(number) if isinstance(number, int) else float(number)


class _Noting:
    """A size, or a number computed from one. Once its trial is over, it acts as any number."""

    tape: _Tape
    position: int

    def __hash__(self) -> int:
        if self.tape.follows(frame := sys._getframe(1)):
            self.tape.lookup = _instruction(frame)  # finding a key in a cache is no branch
        return hash(_plain(self))

    def __bool__(self) -> bool:
        return bool(_apply(operator.ne, self, 0, self.tape, sys._getframe(1)))

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        return type(_plain(self)), (_plain(self),)


class _Int(_Noting, int): ...


class _Float(_Noting, float): ...


def _apply(function: Any, left: Any, right: Any, tape: _Tape, frame: FrameType) -> Any:
    result = function(_plain(left), _plain(right))
    if not tape.follows(frame) or tape.lookup == _instruction(frame):
        return result
    position = tape.add(_Computed(function, *(tape.position(x, frame) for x in (left, right))))
    if type(result) is bool:
        tape.tests.append(position)
    return tape.noting(result, position)


def _method(name: str, reflected: bool) -> Callable[[_Noting, Any], Any]:
    def method(self: _Noting, other: Any) -> Any:
        if not isinstance(other, int | float):
            return NotImplemented
        left, right = (other, self) if reflected else (self, other)
        return _apply(getattr(operator, name), left, right, self.tape, sys._getframe(1))

    return method


for _name in _ARITHMETIC + _TESTS:
    setattr(_Noting, f"__{_name.rstrip('_')}__", _method(_name, False))
for _name in _ARITHMETIC:
    setattr(_Noting, f"__r{_name.rstrip('_')}__", _method(_name, True))


def _record(run: Callable[[], object]) -> _Tape:
    tape = _Tape()
    shape: Any = Tensor.shape
    patches: list[tuple[Any, str, Any]] = [
        (builtins, "len", tape.reader(len)),
        (Tensor, "shape", property(tape.reader(shape.__get__))),
    ]
    patches += [(Tensor, name, tape.reader(getattr(Tensor, name))) for name in ("size", "numel")]
    try:
        with Undo(lambda: setattr(tape, "thread", None)), Patched(patches):
            run()
    except Exception as error:  # the same rows have run before, so this shows nothing new
        clear_frames(error)
    return tape


@dataclass
class Thresholds:
    """The tests that a forward makes on sizes, and the ways through them that were probed."""

    _tape: _Tape
    _rows: int  # of the trial that made the tape
    _at_half: dict[Hashable, float]
    _passed: set[Hashable] = field(default_factory=set)
    _ways: dict[int, Hashable] = field(default_factory=dict)

    @classmethod
    def find(cls, run: Callable[[list[int]], object], rows: list[int]) -> Thresholds:
        """The rows are run twice over and once, so that sizes differ by their number alone."""
        tape = _record(lambda: run(rows + rows))
        half = _record(lambda: run(rows)).steps if tape.tests else []
        found = cls(tape, 2 * len(rows), dict(s for s in half if isinstance(s, _Given)))
        found.vouch(len(rows))
        found.vouch(2 * len(rows))
        return found

    def vouch(self, rows: int) -> None:
        self._passed.add(self._way(rows))

    def cover(self, rows: int) -> bool:
        return self._way(rows) in self._passed

    def _way(self, rows: int) -> Hashable:
        if not self._tape.tests:
            return ()
        if rows not in self._ways:
            values: list[Any] = []
            for step in self._tape.steps:
                values.append(self._value(step, rows, values))
            self._ways[rows] = tuple(values[position] for position in self._tape.tests)
        return self._ways[rows]

    def _value(self, step: _Given | _Computed, rows: int, values: list[Any]) -> Any:
        if isinstance(step, _Given):
            half = self._at_half.get(step.place, step.value)
            if half == step.value:
                return half
            growth = 2 * (step.value - half) * (rows - self._rows)
            return step.value + (
                -(-growth // self._rows) if type(growth) is int else growth / self._rows
            )
        try:
            return step.function(values[step.left], values[step.right])
        except (ArithmeticError, TypeError):
            return None
