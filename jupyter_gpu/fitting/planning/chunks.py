"""Writes a pass out for one number of samples, as a program of its own."""

from __future__ import annotations

from jupyter_gpu.fitting.operators import PRIVATE
from jupyter_gpu.fitting.planning.passes import Pass
from jupyter_gpu.fitting.programs import (
    Body,
    Buffer,
    Call,
    Op,
    Program,
    Shard,
    Special,
    View,
    Window,
    locate,
    shrunk,
)

Operand = tuple[Buffer, View]


def body_of(found: Pass, size: int) -> Body:
    return _Writer(found, size).write()


class _Writer:
    def __init__(self, found: Pass, size: int) -> None:
        self._pass = found
        self._following = found.following
        self._size = size
        self._sources = {b: index for index, b in enumerate([*found.operands, *found.results])}
        self._pieces: dict[Buffer, Buffer] = {}  # by the whole batch's buffer
        self._windows: dict[tuple[Buffer, View, int], Window] = {}
        self._ops: list[Op] = []

    def write(self) -> Body:
        results = set(self._pass.results)
        for op in self._pass.ops:
            self._write(op)
            for result in op.outs:
                if result in results:
                    self._hand_over(result)
        return Body(Program(self._ops, ()), list(self._windows.values()))

    def _write(self, op: Op) -> None:
        axis = self._following.cuts[op].axis
        ins = [self._operand(op, index) for index in range(len(op.ins))]
        outs = [self._piece_of(result) for result in op.outs]
        for index, written in enumerate(op.written):  # the next version of the same tensor
            outs[index].layout = ins[written][0].layout
        call = op.call
        if axis and axis.outs[0] != PRIVATE and isinstance(call, Call):
            call = call.for_a_chunk(axis.outs[0], self._size, self._following.samples)
        self._ops.append(Op(call, ins, outs, op.axes, op.written, op.is_linear, op.node))
        self._ops[-1].workspace = op.workspace * self._size // self._following.samples

    def _piece_of(self, whole: Buffer) -> Buffer:
        layout, nbytes = whole.layout, whole.nbytes
        if whole not in self._following.kinds:
            shard = self._following.shards[whole]
            nbytes = nbytes // shard.samples * self._size
            if locate(shard, layout):
                layout = shrunk(shard, layout, self._size)
            else:  # it was made as another shape, and is written through a view
                layout = View.flat(nbytes, layout.dtype)
        piece = self._pieces[whole] = Buffer(layout, nbytes, whole.device)
        piece.is_private = self._following.kinds.get(whole) == PRIVATE
        return piece

    def _operand(self, op: Op, index: int) -> Operand:
        whole, view = op.ins[index]
        following = self._following
        if (op, index) in self._pass.pieces:
            if whole not in following.kinds:
                view = shrunk(following.shards[whole], view, self._size)
            return self._pieces[whole], view
        axis, outer = following.cuts[op]
        assert axis is not None
        if index in op.written:
            # The operator may write to a part of the storage, and the rest has to come along.
            shard = following.shards[op.outs[0]]
            return self._copy(self._rows(whole, shard)), shrunk(shard, view, self._size)
        if (dim := axis.ins[index]) is None:
            return self._window(whole, view, step=0)
        if index == axis.counter:  # each chunk counts its own rows from 0
            rows = view.size[dim] // following.samples * self._size
            return self._window(whole, view._replace(size=_with(view.size, dim, rows)), step=0)
        return self._slice(whole, view, dim, outer, _takes_any_strides(op))

    def _window(self, whole: Buffer, view: View, step: int) -> Operand:
        key = whole, view, step
        if key not in self._windows:
            buffer = Buffer(view._replace(offset=0), view.extent, whole.device)
            self._windows[key] = Window(buffer, self._sources[whole], view.offset, step)
        buffer = self._windows[key].buffer
        return buffer, buffer.layout

    def _rows(self, whole: Buffer, shard: Shard) -> Operand:
        """The chunk's part of a whole storage, as a matrix with a row for each period."""
        dtype = whole.layout.dtype
        inner = shard.inner // dtype.itemsize
        size = whole.nbytes // shard.period, self._size * inner
        return self._window(whole, View(size, (shard.samples * inner, 1), 0, dtype), step=inner)

    def _slice(self, whole: Buffer, view: View, dim: int, outer: int, any_strides: bool) -> Operand:
        """The chunk's part of a view. It is a copy where no view would do."""
        samples, stride = self._following.samples, view.stride[dim]
        each = view.size[dim] // (outer * samples)
        part = view._replace(size=_with(view.size, dim, outer * self._size * each))
        # A kernel may take it for granted that an operand has no gaps, as layer_norm's backward
        # does for the mean that its forward has made.
        is_safe = any_strides or part.is_dense or not view.is_dense
        if stride == 0 or (outer == 1 and is_safe):
            return self._window(whole, part, step=each * stride)
        unfolded = view._replace(
            size=_with(view.size, dim, outer, self._size * each),
            stride=_with(view.stride, dim, samples * each * stride, stride),
        )
        copy = self._copy(self._window(whole, unfolded, step=each * stride))
        return copy, View.contiguous(part.size, view.dtype)

    def _copy(self, source: Operand) -> Buffer:
        buffer, view = source
        layout = View.contiguous(view.size, view.dtype)
        copy = Buffer(layout, layout.extent, buffer.device)
        self._ops.append(Op(Special.COPY, [source], [copy]))
        return copy

    def _hand_over(self, result: Buffer) -> None:
        piece = self._pieces[result]
        if result in self._following.kinds:
            total = self._sources[result] - len(self._pass.operands)
            self._ops.append(Op(Special.ACCUMULATE, [(piece, piece.layout)], [], total=total))
        else:
            rows = self._rows(result, self._following.shards[result])
            own = View.contiguous(rows[1].size, rows[1].dtype)
            self._ops.append(Op(Special.STORE, [rows, (piece, own)], []))


def _takes_any_strides(op: Op) -> bool:
    return isinstance(op.call, Call) and op.call.operator.takes_any_strides


def _with(numbers: tuple[int, ...], dim: int, *new: int) -> tuple[int, ...]:
    return *numbers[:dim], *new, *numbers[dim + 1 :]
