"""Remembers what came of each call, since nearly every call of a step is like an earlier one.

A real card waits for the recording, so this is written for speed: each tensor is looked at once,
and one lookup then gives the call's form, or the views that it returns.
"""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, get_default_dtype
from torch.nn import Parameter

from jupyter_gpu.fitting.operators import Operator
from jupyter_gpu.fitting.programs import View
from jupyter_gpu.fitting.recording.forms import Form, can_be_recorded, frozen
from jupyter_gpu.fitting.utils import internals, settings
from jupyter_gpu.fitting.utils.internals import dispatch_keys

_MOST_KNOWN = 1 << 14
_SIMPLE = {int, bool, type(None), torch.dtype}
_WHOLE_NUMBERS = {int}


class Usual(NamedTuple):
    """A call that has been recorded as it is."""

    form: Form
    grows: bool  # whether it is recorded even if no operand is pending
    views: list[View]  # of its operands
    # None if it returns just one new tensor. Otherwise each result's place in a list of the
    # operands and then the new tensors, with None for a result that is None.
    returned: list[int | None] | None


class Shortcuts:
    def __init__(self) -> None:
        self.known: dict[Hashable, Usual | View | list[View]] = {}
        self._numbers: dict[Hashable, int] = {}  # for tensors that are alike in all but their data
        self._count = 0

    def key_of(
        self, func: Any, operator: Operator, args: Any, kwargs: Any, operands: list[Tensor]
    ) -> Hashable:
        """The same for calls that are alike in all but their operands' data. Fills in `operands`.

        None if an argument is of an unusual kind.
        """
        key: list[Any] = [
            id(func),
            settings.current() if operator.is_a_product else get_default_dtype(),
        ]
        if kwargs:
            key += kwargs
            args = *args, *kwargs.values()
        try:
            for value in args:
                kind = type(value)
                if kind is Tensor or kind is Parameter:
                    key.append(self._number_of(value))
                    operands.append(value)
                elif kind in _SIMPLE:
                    key += kind, value
                elif kind is not list:
                    key.append(self._item(value, operands))
                elif set(map(type, value)) == _WHOLE_NUMBERS:
                    key.append((list, *value))
                else:
                    key.append(tuple([self._item(item, operands) for item in value]))
        except TypeError:
            return None
        return tuple(key)

    def _item(self, item: Any, operands: list[Tensor]) -> Hashable:
        if type(item) in (Tensor, Parameter):
            operands.append(item)
            return self._number_of(item)
        if isinstance(item, Tensor | list | tuple):  # a subclass, or what may hold tensors
            raise TypeError
        hashable: Hashable = frozen(item)
        return hashable

    def _number_of(self, x: Tensor) -> int:
        """Raises TypeError for a tensor that cannot be recorded."""
        try:
            keys = dispatch_keys(x).raw_repr()
            kind = keys, x.shape, x.stride(), x.storage_offset(), x.dtype, x.get_device()
        except RuntimeError:  # it has no strides
            raise TypeError from None
        number = self._numbers.get(kind)
        if number is None:
            if not can_be_recorded(x):
                raise TypeError
            self._count = number = self._numbers[kind] = self._count + 1
        return number

    def remember_view(self, key: Hashable, operands: list[Tensor], result: Any) -> None:
        """If the result is only other strides on its operand. Offsets count from the operand's."""
        if len(operands) != 1 or type(result) not in (Tensor, list):
            return
        (base,) = operands
        views = []
        for each in [result] if isinstance(result, Tensor) else result:
            is_alike = each is not base and each.dtype is base.dtype and can_be_recorded(each)
            if not (is_alike and internals.storage_of(each) is internals.storage_of(base)):
                return
            view = View.of(each)
            views.append(view._replace(offset=view.offset - int(base.storage_offset())))
        self.known[key] = views[0] if isinstance(result, Tensor) else views

    def remember_call(self, key: Hashable, operands: list[Tensor], form: Form, grows: bool) -> None:
        """If it returns a tensor, or a tuple of tensors and None, and none is without entries."""
        returned = form.returned if type(form.returned) is tuple else (form.returned,)
        if form.counted or not all(isinstance(each, Tensor | None) for each in returned):
            return
        if form.aliases.count(None) != len(form.layouts):
            return
        aliases, new = iter(form.aliases), itertools.count(len(operands))
        places = [None if each is None else _or(next(aliases), new) for each in returned]
        is_one_new_tensor = places == [len(operands)] and type(form.returned) is not tuple
        views = list(map(View.of, operands))
        self.known[key] = Usual(form, grows, views, None if is_one_new_tensor else places)

    def forget_if_full(self) -> None:
        if len(self.known) + len(self._numbers) > _MOST_KNOWN:
            self.known.clear()
            self._numbers.clear()


def _or(place: int | None, others: Iterator[int]) -> int:
    return next(others) if place is None else place
