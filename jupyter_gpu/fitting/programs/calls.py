"""An operator with all of its arguments but the tensors."""

from __future__ import annotations

import enum
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from jupyter_gpu.fitting.operators import Operator, operator_of
from jupyter_gpu.fitting.utils.settings import Settings

# Where a tensor stands among arguments or results: a position, and one in the list that is there.
Slot = tuple[int, int | None]

_SHAPES = "size", "input_sizes", "input_size"  # arguments that repeat the first result's shape
_LENGTH = "N"  # group_norm's, which repeats the number of samples


class Special(enum.Enum):
    """What a program does besides calling PyTorch's operators."""

    EMPTY = enum.auto()  # makes its result, and leaves it unwritten
    COPY = enum.auto()  # gives its operand the result's layout
    JOIN = enum.auto()  # lays its operands end to end
    STORE = enum.auto()  # copies its second operand, a chunk's piece, into its first
    ACCUMULATE = enum.auto()  # adds its operand, a partial sum, to one of the loop's results
    LOOP = enum.auto()


@dataclass(frozen=True, eq=False)
class Call:
    func: Any
    operator: Operator
    names: tuple[str, ...]  # of the arguments, in order
    arguments: tuple[Any, ...]  # with None in place of each tensor
    positional: int  # the rest go by keyword
    operands: tuple[Slot, ...]
    results: tuple[Slot, ...]  # of those that are new storages
    settings: Settings | None = None  # as they were when it was called

    @staticmethod
    def of(func: Any, operands: int) -> Call:
        """For an operator that is given nothing but tensors, and returns one."""
        operator = operator_of(func)
        slots = tuple((position, None) for position in range(operands))
        names, blank = operator.arguments[:operands], (None,) * operands
        return Call(func, operator, names, blank, operands, slots, ((0, None),))

    def bind(self, tensors: list[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        values = [list(value) if type(value) is list else value for value in self.arguments]
        for (position, index), tensor in zip(self.operands, tensors, strict=True):
            if index is None:
                values[position] = tensor
            else:
                values[position][index] = tensor
        count = self.positional
        return tuple(values[:count]), dict(zip(self.names[count:], values[count:], strict=True))

    def new_in(self, returned: Any) -> list[Tensor | None]:
        returned = returned if type(returned) is tuple else (returned,)
        return [returned[i] if j is None else returned[i][j] for i, j in self.results]

    @property
    def names_a_size(self) -> bool:
        """Whether an argument repeats the length of an axis."""
        return not {*_SHAPES, _LENGTH}.isdisjoint(self.names)

    def for_a_chunk(self, dim: int, samples: int, total: int) -> Call:
        """For `samples` of the `total` that lie along that dimension of the first result."""
        if not self.names_a_size:
            return self
        values = list(self.arguments)
        for position, name in enumerate(self.names):
            if name == _LENGTH:
                values[position] = values[position] // total * samples
            elif name in _SHAPES:
                values[position] = list(values[position])
                values[position][dim] = values[position][dim] // total * samples
        return replace(self, arguments=tuple(values))
