"""Finds out for which other values of a model's numbers its proof holds.

A proof is for the numbers that the forward finds, so `self.calls += 1` would need one at every
call. But such a number is mostly just counted on, or compared. So the whole batch is rehearsed
with a symbol in its place, which allows arithmetic and notes each comparison with its answer.
Python takes the same path for any value that gives the same answers. Any other use, such as in an
operator, ties the proof to the one value.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection
from typing import Any, NoReturn

from jupyter_gpu.fitting.capture import Call
from jupyter_gpu.fitting.verify.proof import Proof, digests_now
from jupyter_gpu.fitting.verify.trace import Hollowing

Formula = Callable[[Any], Any]  # of the number


class Conditions:
    """What a rehearsal has asked about one number."""

    def __init__(self, value: Any) -> None:
        self.value, self.is_used = value, False
        self._answers: list[tuple[Formula, Any]] = [(type, type(value))]

    def ask(self, question: Formula) -> Any:
        self._answers.append((question, question(self.value)))
        return self._answers[-1][1]

    def hold_for(self, value: Any) -> bool:
        try:
            return all(question(value) == answer for question, answer in self._answers)
        except ArithmeticError:
            return False


class _Symbol:
    __slots__ = ("conditions", "formula")

    def __init__(self, conditions: Conditions, formula: Formula) -> None:
        self.conditions, self.formula = conditions, formula

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """For `isinstance`."""
        return self.conditions.ask(lambda value: type(self.formula(value)))  # type: ignore[no-any-return]

    def __bool__(self) -> bool:
        return self.conditions.ask(lambda value: bool(self.formula(value)))  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):  # a look for a protocol that no number has
            raise AttributeError(name)
        self._use()

    def _use(self, *others: Any) -> NoReturn:
        for symbol in (self, *others):
            if type(symbol) is _Symbol:
                symbol.conditions.is_used = True
        raise TypeError("the forward needs this number's value")

    __index__ = __int__ = __float__ = __repr__ = __format__ = __hash__ = _use
    __neg__ = __abs__ = __round__ = __pow__ = __rpow__ = __reduce_ex__ = _use


def _method(function: Callable[[Any, Any], Any], compares: bool) -> Any:
    def method(symbol: _Symbol, other: Any) -> Any:
        if type(other) not in (int, float):
            symbol._use(other)
        found = _Symbol(symbol.conditions, lambda value: function(symbol.formula(value), other))
        return bool(found) if compares else found

    return method


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    setattr(_Symbol, f"__{_name}__", _method(getattr(operator, _name), True))
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod"):
    _function = getattr(operator, _name)
    setattr(_Symbol, f"__{_name}__", _method(_function, False))
    setattr(_Symbol, f"__r{_name}__", _method(lambda a, b, f=_function: f(b, a), False))  # type: ignore[misc]


def conditions_of(
    call: Call, proof: Proof, positions: Collection[int], hollowing: Hollowing
) -> dict[int, Conditions]:
    """For those of `call.numbers()` that the proof of this call is not tied to."""
    numbers = call.numbers()
    while positions:
        found = {position: Conditions(numbers[position]) for position in positions}
        symbols = {position: _Symbol(each, lambda value: value) for position, each in found.items()}
        with call.snapshot.with_numbers(symbols):
            digests = digests_now(call, hollowing)
        positions = [position for position, each in found.items() if not each.is_used]
        if len(positions) == len(found):
            return found if digests == proof.digests else {}
    return {}
