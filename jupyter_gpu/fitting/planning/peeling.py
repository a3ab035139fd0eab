"""Cuts the rows of the largest buffers into those that a slice takes, and the rest.

A shifted loss reads `logits[:, :-1]`, and its backward pads the gradient with zeros again. Neither
keeps to one number of rows, so no loop can run through both. Here each operator around them is
written out once for the rows within the slice, and once for those on either side. All of the large
part then has the same rows, and can be tiled.
"""

from __future__ import annotations

from dataclasses import replace

import torch

from jupyter_gpu.fitting.operators import PRIVATE, SUMMED, Axis
from jupyter_gpu.fitting.planning.following import Following
from jupyter_gpu.fitting.planning.seeds import Guess, sliced_rows
from jupyter_gpu.fitting.programs import (
    Buffer,
    Call,
    Op,
    Program,
    Special,
    View,
    locate,
    shrunk,
    without_unused,
)

aten = torch.ops.aten
Operand = tuple[Buffer, View]


def peeled(program: Program) -> Program | None:
    """None if no slice is in the way."""
    if program.loops() or (found := sliced_rows(program)) is None:
        return None
    return _Peeler(program, *found).write()


class _Peeler:
    def __init__(self, program: Program, guess: Guess, taken: range) -> None:
        self._program = program
        self._following = Following(program, *guess)
        self._taken = taken
        spans = range(taken.start), taken, range(taken.stop, guess.shard.samples)
        self._spans = [span for span in spans if span]
        self._parts: dict[Buffer, list[Buffer]] = {}  # one for each span
        self._joined: set[Buffer] = set()
        self._ops: list[Op] = []

    def write(self) -> Program:
        for op in self._program.ops:
            if self._pads_the_slice(op):
                self._write_padding(op)
            elif self._can_be_cut(op):
                self._write_in_parts(op)
            else:
                self._ops.append(replace(op, ins=[self._whole(*operand) for operand in op.ins]))
        for target in self._program.targets:
            self._whole(target, target.layout)
        return Program(without_unused(self._ops, self._program.targets), self._program.targets)

    def _has_plain_rows(self, buffer: Buffer) -> bool:
        """Whether each row lies in one piece, and its layout shows where."""
        shard = self._following.shards.get(buffer)
        return bool(shard and shard.period == buffer.nbytes and locate(shard, buffer.layout))

    def _can_be_cut(self, op: Op) -> bool:
        axis, outer = self._following.cuts.get(op, (None, 1))
        if (
            axis is None
            or PRIVATE in axis.outs
            or outer > 1
            or axis.granule > 1
            or axis.counter is not None
        ):
            return False
        takes_gaps = isinstance(op.call, Call) and op.call.operator.takes_any_strides
        for index, ((_, view), dim) in enumerate(zip(op.ins, axis.ins, strict=True)):
            # Rows that are taken from a whole operand are a view of it, and must not be written.
            has_gaps = (
                dim is not None
                and view.stride[dim] * view.size[dim] * view.dtype.itemsize < view.extent
            )
            is_unsafe = index in op.written or (has_gaps and not takes_gaps)
            if is_unsafe and not self._reads_a_part(op, index):
                return False
        pairs = zip(op.outs, axis.outs, strict=True)
        return all(dim == SUMMED or self._has_plain_rows(result) for result, dim in pairs)

    def _reads_a_part(self, op: Op, index: int) -> bool:
        buffer, view = op.ins[index]
        axis = self._following.cuts[op].axis
        if axis is None or buffer not in self._parts:
            return False
        return locate(self._following.shards[buffer], view) == (axis.ins[index], 1)

    def _write_in_parts(self, op: Op) -> None:
        axis, samples = self._following.cuts[op].axis, self._following.samples
        assert axis is not None
        written = []
        for number, span in enumerate(self._spans):
            ins = [self._operand(op, index, axis, number) for index in range(len(op.ins))]
            outs = [self._part_of(result, len(span)) for result in op.outs]
            call = op.call
            if isinstance(call, Call):
                call = call.for_a_chunk(axis.outs[0], len(span), samples)
            workspace = op.workspace * len(span) // samples
            # Only one part stands for the node, or it would be taken for a recomputation.
            node = op.node if span == self._taken else None
            written.append(
                replace(op, call=call, ins=ins, outs=outs, workspace=workspace, node=node)
            )
        self._ops += written
        for index, (result, dim) in enumerate(zip(op.outs, axis.outs, strict=True)):
            parts = [each.outs[index] for each in written]
            if dim == SUMMED:
                self._add_up(parts, result)
            else:
                self._parts[result] = parts

    def _operand(self, op: Op, index: int, axis: Axis, number: int) -> Operand:
        (buffer, view), span, dim = op.ins[index], self._spans[number], axis.ins[index]
        if self._reads_a_part(op, index):
            return self._parts[buffer][number], shrunk(
                self._following.shards[buffer], view, len(span)
            )
        if dim is not None:
            each = view.size[dim] // self._following.samples
            size = *view.size[:dim], len(span) * each, *view.size[dim + 1 :]
            view = view._replace(
                size=size, offset=view.offset + span.start * each * view.stride[dim]
            )
        return self._whole(buffer, view)

    def _part_of(self, whole: Buffer, rows: int) -> Buffer:
        if whole in self._following.kinds:
            return replace(whole)
        shard = self._following.shards[whole]
        return Buffer(shrunk(shard, whole.layout, rows), rows * shard.inner, whole.device)

    def _add_up(self, terms: list[Buffer], total: Buffer) -> None:
        so_far = terms[0]
        for term in terms[1:]:
            result = total if term is terms[-1] else replace(total)
            ins = [(so_far, so_far.layout), (term, term.layout)]
            self._ops.append(Op(Call.of(aten.add.Tensor, operands=2), ins, [result]))
            so_far = result

    def _whole(self, buffer: Buffer, view: View) -> Operand:
        """From the one part that has all that the view shows, or else from the parts joined."""
        if buffer not in self._parts or buffer in self._joined:
            return buffer, view
        inner = self._following.shards[buffer].inner
        first = view.offset * view.dtype.itemsize
        for span, part in zip(self._spans, self._parts[buffer], strict=True):
            if span.start * inner <= first and first + view.extent <= span.stop * inner:
                offset = view.offset - span.start * inner // view.dtype.itemsize
                return part, view._replace(offset=offset)
        self._joined.add(buffer)
        ins = [(part, View.flat(part.nbytes, part.layout.dtype)) for part in self._parts[buffer]]
        self._ops.append(Op(Special.JOIN, ins, [buffer]))
        return buffer, view

    def _pads_the_slice(self, op: Op) -> bool:
        if not isinstance(op.call, Call) or op.call.operator.name != "slice_backward":
            return False
        if not self._has_plain_rows(result := op.outs[0]):
            return False
        given = dict(zip(op.call.names, op.call.arguments, strict=True))
        dim = given["dim"] % len(result.layout.size)
        rows = range(result.layout.size[dim])[given["start"] : given["end"] : given["step"]]
        is_along = locate(self._following.shards[result], result.layout) == (dim, 1)
        is_by_rows = result.layout.size[dim] == self._following.samples
        return is_along and is_by_rows and rows == self._taken

    def _write_padding(self, op: Op) -> None:
        parts = self._parts[op.outs[0]] = [self._part_of(op.outs[0], len(s)) for s in self._spans]
        for span, part in zip(self._spans, parts, strict=True):
            if span == self._taken:
                axes = [Axis((dim,), (dim,)) for dim in range(len(part.layout.size))]
                self._ops.append(Op(Special.COPY, [self._whole(*op.ins[0])], [part], axes))
            else:
                blank = replace(part)
                self._ops.append(Op(Special.EMPTY, [], [blank]))
                zero = replace(Call.of(aten.zero_.default, operands=1), results=())
                self._ops.append(Op(zero, [(blank, blank.layout)], [part], written=[0]))
