"""Remembers what came of each call, since nearly every call of a step is like an earlier one.

A real card waits for the recording, so this is written for speed: each tensor is looked at once,
and one lookup then gives the call's form, or the views that it returns.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jupyter_gpu.fitting.operators import Operator
from jupyter_gpu.fitting.programs import View
from jupyter_gpu.fitting.recording.forms import Form, can_be_recorded, frozen
from jupyter_gpu.fitting.utils import internals, settings

_MOST_KNOWN = 1 << 14
_TENSORS = Tensor, torch.nn.Parameter
_SIMPLE = int, bool, type(None), torch.dtype
_WHOLE_NUMBERS = {int}


class Signature(NamedTuple):
    key: Hashable  # calls with the same key are alike in all but their operands' data
    operands: list[Tensor]
    views: list[View]


class Usual(NamedTuple):
    """A call that only makes new tensors."""

    form: Form
    grows: bool  # whether it is recorded even if no operand is pending


class Shortcuts:
    def __init__(self) -> None:
        self.known: dict[Hashable, Usual | View | list[View]] = {}
        self._is_ordinary: dict[int, bool] = {}  # by a tensor's dispatch keys
        self._views: dict[Hashable, tuple[int, View]] = {}  # each with a number of its own
        self._count = 0

    def signature(self, func: Any, args: Any, kwargs: Any, operator: Operator) -> Signature | None:
        """None if an argument is of an unusual kind."""
        own = settings.current() if operator.is_a_product else torch.get_default_dtype()
        key: list[Any] = [id(func), own, *kwargs]
        found = Signature(None, [], [])
        try:
            for value in (*args, *kwargs.values()) if kwargs else args:
                kind = type(value)
                if kind in _TENSORS:
                    key.append(self._number_of(value, found))
                elif kind in _SIMPLE:
                    key.append((kind, value))
                elif kind is not list:
                    key.append(self._item(value, found))
                elif set(map(type, value)) == _WHOLE_NUMBERS:
                    key.append((list, *value))
                else:
                    key.append(tuple([self._item(item, found) for item in value]))
        except TypeError:
            return None
        return Signature(tuple(key), found.operands, found.views)

    def _item(self, item: Any, found: Signature) -> Hashable:
        if type(item) in _TENSORS:
            return self._number_of(item, found)
        if isinstance(item, Tensor | list | tuple):  # a subclass, or what may hold tensors
            raise TypeError
        hashable: Hashable = frozen(item)
        return hashable

    def _number_of(self, tensor: Tensor, found: Signature) -> int:
        """Also adds it to `found`. Raises TypeError for one that cannot be recorded."""
        keys = internals.dispatch_keys(tensor)
        if not self._is_ordinary.get(keys):
            self._is_ordinary[keys] = can_be_recorded(tensor)
            if not self._is_ordinary[keys]:
                raise TypeError
        place = tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.device
        known = self._views.get(place)
        if known is None:
            self._count += 1
            known = self._views[place] = self._count, View.of(tensor)
        found.operands.append(tensor)
        found.views.append(known[1])
        return known[0]

    def remember_view(self, signature: Signature, result: Any) -> None:
        """If the result is only other strides on its operand. Offsets count from the operand's."""
        if len(signature.operands) != 1 or type(result) not in (Tensor, list):
            return
        (base,) = signature.operands
        views = []
        for each in [result] if isinstance(result, Tensor) else result:
            is_alike = each is not base and each.dtype is base.dtype and can_be_recorded(each)
            if not (is_alike and internals.storage_of(each) is internals.storage_of(base)):
                return
            view = View.of(each)
            views.append(view._replace(offset=view.offset - signature.views[0].offset))
        self.known[signature.key] = views[0] if isinstance(result, Tensor) else views

    def forget_if_full(self) -> None:
        if len(self.known) + len(self._views) > _MOST_KNOWN:
            self.known.clear()
            self._views.clear()
