"""Keeps the samples apart behind a mask, as in `F.cross_entropy(logits[mask], labels[mask])`.

Each sample gives another number of the selected rows, so no loop can follow it there. So an
operator that works row by row is recorded on all rows instead, and the selection moves behind it:

    f(x[mask])                     is recorded as   f(x)[mask]
    zeros.index_put(mask, g[mask]) is recorded as   where(mask, g, zeros)

The selection that is left at the end is of something small, such as each token's loss. The other
rows may hold anything, NaN too. They never reach a result, nor a kernel that checks its values.
"""

from __future__ import annotations

import math
import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from jupyter_gpu.fitting.operators import PRIVATE, SUMMED, Axis, results_in
from jupyter_gpu.fitting.programs import Call, Shard, View, locate, shrunk
from jupyter_gpu.fitting.recording.forms import Form
from jupyter_gpu.fitting.recording.pending import Storages
from jupyter_gpu.fitting.recording.record import Node, Value
from jupyter_gpu.fitting.utils import internals
from jupyter_gpu.patching import Replaced

aten = torch.ops.aten

# Products and our own layers, where the other rows would cost too much, and what checks its values.
_LEFT_ALONE = re.compile("mm|mv|conv|attention|::|binary_cross_entropy($|_backward)")


@dataclass
class _Mask:
    value: Value
    view: View
    rows: Tensor = field(compare=False)  # the selected ones, counted through all its dimensions

    @property
    def all_rows(self) -> int:
        return math.prod(self.view.size)


@dataclass(eq=False)
class _AllRows:
    """What a node's result is a selection of."""

    mask: _Mask
    value: Value
    view: View
    is_packed: bool = True  # whether it is contiguous from its storage's start


class Selections:
    """Its methods run under the mode, and return NotImplemented to leave an operator as it is."""

    def __init__(self, storages: Storages) -> None:
        self.latest: _Mask | None = None
        self._latest_shape: tuple[int, ...] = ()  # of what it has selected
        self._storages = storages
        self._is_rewriting = False

    def index(self, x: Tensor, indices: list[Tensor | None]) -> Any:
        """Only a mask's values decide the result's shape, so `x` need not be computed for it."""
        if not any(index is not None and index.dtype is torch.bool for index in indices):
            return NotImplemented
        places: list[Tensor | None] = []
        for index in indices:
            if index is None or index.dtype is not torch.bool:
                places.append(index)
            elif index.dim() and index.shape == x.shape[len(places) :][: index.dim()]:
                places += index.nonzero().unbind(1)
            else:  # the operator has an error for it
                return NotImplemented
        result = aten.index.Tensor(x, places)

        node, mask = self._node_of(result), indices[0]
        takes_rows = len(indices) == 1 and len(places) < x.dim() and x.is_floating_point()
        if not (node and takes_rows and mask is not None and mask.device == x.device):
            return result
        # A mask in NumPy's memory may change unseen.
        if len(result) > 1 and result.is_contiguous() and internals.storage_of(mask).resizable():
            self.latest = _Mask(*self._described(mask), _counted_through(places, mask))
            self._latest_shape = tuple(result.shape)
            node.selected_from = _AllRows(self.latest, *node.ins[0], is_packed=False)
        return result

    def index_put(self, x: Tensor, indices: Any, values: Tensor, accumulate: bool = False) -> Any:
        source, mask = self._source_of(values), indices[0]
        if source is None or len(indices) > 1 or mask is None or not x.is_contiguous():
            return NotImplemented
        has_whole_rows = values.shape == (len(source.mask.rows), *x.shape[mask.dim() :])
        is_the_mask = self._described(mask) == (source.mask.value, source.mask.view)
        if not (has_whole_rows and is_the_mask and x.shape[: mask.dim()] == mask.shape):
            return NotImplemented
        if values.dtype != x.dtype or _dim_of_rows(values, source) != 0:
            return NotImplemented
        spread = self._all_rows_of(values, source).reshape(x.shape)
        return torch.where(_over(mask, x), x + spread if accumulate else spread, x).contiguous()

    def masked_select(self, x: Tensor, mask: Tensor) -> Any:
        rows = _mask_of_rows(mask, x)
        return NotImplemented if rows is None else self.index(x, [rows]).flatten()

    def masked_scatter(self, x: Tensor, mask: Tensor, values: Tensor) -> Any:
        rows = _mask_of_rows(mask, x)
        if rows is None or not values.is_contiguous() or values.numel() % x.shape[-1]:
            return NotImplemented
        return self.index_put(x, [rows], values.view(-1, x.shape[-1]))

    def may_apply(self, form: Form, pending: list[Value | None]) -> bool:
        """Quickly, for an operator with those operands: whether `on_all_rows` might rewrite it."""
        if any(value and value.node and value.node.selected_from for value in pending):
            return True
        return bool(form.layouts) and form.layouts[0].size == self._latest_shape

    def on_all_rows(self, form: Form, operands: list[Tensor]) -> Any:
        """For any operator that is about to be recorded."""
        if self._is_rewriting:
            return NotImplemented
        with Replaced([(vars(self), "_is_rewriting", True)]):
            return self._rewritten(form, operands)

    def _rewritten(self, form: Form, operands: list[Tensor]) -> Any:
        sources = [self._source_of(operand) for operand in operands]
        mask, axis = self._axis_of_rows(form, operands, sources)
        if mask is None or axis is None or not _suits(form, axis, len(mask.rows)):
            return NotImplemented

        def with_all_rows(operand: Tensor, own: _AllRows | None, dim: int | None) -> Tensor:
            if dim is None:
                return operand
            if own and own.mask == mask and _dim_of_rows(operand, own) == dim:
                return self._all_rows_of(operand, own)
            # Each of the other rows borrows a selected one, so that a label there is a valid one.
            before = self._tensor_of(mask, mask.value, mask.view).flatten().cumsum(0)
            return operand.index_select(dim, (before - 1).clamp(min=0))

        operands = list(map(with_all_rows, operands, sources, axis.ins))
        if axis.outs == (SUMMED,):
            left_out = ~self._tensor_of(mask, mask.value, mask.view).flatten()
            operands = [operands[0].masked_fill(_over(left_out, operands[0]), 0)]
        assert isinstance(form.call, Call)
        call = form.call.for_a_chunk(0, mask.all_rows, len(mask.rows))
        args, kwargs = call.bind(operands)
        returned = call.func(*args, **kwargs)
        pairs = zip(results_in(returned), axis.outs, strict=True)
        results = tuple(self._select(x, mask) if dim == 0 else x for x, dim in pairs)
        return results[0] if isinstance(returned, Tensor) else results

    def _axis_of_rows(
        self, form: Form, operands: list[Tensor], sources: list[_AllRows | None]
    ) -> tuple[_Mask | None, Axis | None]:
        for index, source in enumerate(sources):
            if source and (dim := _dim_of_rows(operands[index], source)) is not None:
                return source.mask, next((a for a in form.axes if a.ins[index] == dim), None)
        # A sum's backward makes such rows from a single number. Any mask of that many would do.
        is_from_numbers = all(View.of(operand).extent == operand.itemsize for operand in operands)
        is_alike = is_from_numbers and [each.size for each in form.layouts] == [self._latest_shape]
        by_rows = (axis for axis in form.axes if is_alike and axis.outs == (0,))
        return self.latest, next(by_rows, None)

    def _select(self, whole: Tensor, mask: _Mask) -> Tensor:
        whole = whole.contiguous()
        result = whole.index_select(0, mask.rows)
        if (node := self._node_of(result)) and whole.is_floating_point():
            node.selected_from = _AllRows(mask, *self._described(whole))
        return result

    def _all_rows_of(self, selected: Tensor, source: _AllRows) -> Tensor:
        """The same view of what it was selected from."""
        if not source.is_packed:
            whole = self._tensor_of(source.mask, source.value, source.view)
            if not whole.is_contiguous() or whole.nbytes != source.value.nbytes:
                whole = whole.clone(memory_format=torch.contiguous_format)
            source.value, source.view = self._described(whole)
            source.is_packed = True
        view = shrunk(_shard_of(source), View.of(selected), source.mask.all_rows)
        return self._tensor_of(source.mask, source.value, view)

    def _tensor_of(self, beside: _Mask, value: Value, view: View) -> Tensor:
        return self._storages.tensor_of(value, view, beside.rows.device)

    def _described(self, tensor: Tensor) -> tuple[Value, View]:
        return self._storages.value_of(internals.storage_of(tensor)), View.of(tensor)

    def _node_of(self, tensor: Tensor) -> Node | None:
        value = self._storages.pending.get(id(internals.storage_of(tensor)))
        return value.node if value else None

    def _source_of(self, tensor: Tensor) -> _AllRows | None:
        node = self._node_of(tensor)
        return node.selected_from if node else None


def _shard_of(source: _AllRows) -> Shard:
    """Of the selection's storage, with each row as a sample."""
    entries = math.prod(source.view.size) // source.mask.all_rows
    return Shard(len(source.mask.rows), entries * source.view.dtype.itemsize)


def _dim_of_rows(selected: Tensor, source: _AllRows) -> int | None:
    place = locate(_shard_of(source), View.of(selected))
    return place.dim if place and selected.shape[place.dim] == len(source.mask.rows) else None


def _suits(form: Form, axis: Axis, rows: int) -> bool:
    assert isinstance(form.call, Call)
    is_left_alone = _LEFT_ALONE.search(form.call.operator.name)
    has_only_new_results = not form.written and form.aliases == (None,) * len(form.layouts)
    if is_left_alone or not has_only_new_results or axis.counter is not None:
        return False
    if form.call.operator.name == "sum" and axis == Axis((0,), (SUMMED,)):
        return True
    return all(
        layout.size[0] == rows and layout == View.contiguous(layout.size, layout.dtype)
        if dim == 0
        else dim == PRIVATE and not layout.size
        for layout, dim in zip(form.layouts, axis.outs, strict=True)
    )


def _mask_of_rows(mask: Tensor, x: Tensor) -> Tensor | None:
    """For a mask of entries that is the same along the last dimension."""
    if x.dim() < 2 or mask.shape[:-1] != x.shape[:-1] or mask.dtype is not torch.bool:
        return None
    is_the_same = mask.shape[-1] == 1 or (mask.shape[-1] == x.shape[-1] and not mask.stride(-1))
    return mask[..., 0] if is_the_same and x.numel() else None


def _over(mask: Tensor, x: Tensor) -> Tensor:
    """With the dimensions that it takes to be broadcast over the rows of `x`."""
    return mask.reshape(*mask.shape, *[1] * (x.dim() - mask.dim()))


def _counted_through(places: list[Any], mask: Tensor) -> Tensor:
    rows: Tensor = places[0]
    for place, length in zip(places[1:], mask.shape[1:], strict=True):
        rows = rows * length + place
    return rows
