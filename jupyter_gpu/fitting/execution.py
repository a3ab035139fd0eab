"""Runs a program: past the pager if there is room for all of it, and otherwise through that.

A run changes nothing that it was given. If it fails, the record is as it was before.
"""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from jupyter_gpu.fitting.operators import operator_of
from jupyter_gpu.fitting.paging import PagingMode
from jupyter_gpu.fitting.programs import (
    Buffer,
    Call,
    Op,
    Program,
    Special,
    View,
)
from jupyter_gpu.fitting.utils import errors, internals, settings
from jupyter_gpu.fitting.utils.errors import FitbatchError
from jupyter_gpu.fitting.utils.settings import Settings
from jupyter_gpu.oom import clear_frames

aten = torch.ops.aten
Tensors = dict[Buffer, Tensor]

# An attribute of an error: the failed operator's place in the record.
FAILED_NODE = "_fitbatch_node"


class _Bound(NamedTuple):
    """A call that makes one tensor, with all that can be prepared for it. Most calls are such."""

    kernel: Callable[..., Tensor]
    args: list[Any]
    kwargs: dict[str, Any]
    operands: list[tuple[int, Buffer, View | None]]  # each with its position among `args`
    result: Buffer
    settings: Settings | None


class _Step(NamedTuple):
    op: Op
    views: list[View | None]  # None where the operand is the buffer's own tensor
    dying: list[Buffer]
    bound: _Bound | None


class Executor:
    def __init__(self, mode: PagingMode) -> None:
        self.is_running = False
        self._mode = mode
        self._is_direct = False  # whether operators go past the pager
        self._settings = settings.current()  # at the start of the run
        self._steps: weakref.WeakKeyDictionary[Program, list[_Step]] = weakref.WeakKeyDictionary()

    def run(self, program: Program, given: Tensors, should_fit: bool) -> tuple[Tensors, bool]:
        """Returns the targets, and whether it has run out of memory past the pager."""
        has_run_out = False
        if should_fit:
            try:
                with self._mode.holding(list(given.values()), program.peak) as has_room:
                    if has_room:
                        return self._start(program, given, is_direct=True), False
            except RuntimeError as error:
                if not errors.is_oom(error):
                    raise
                clear_frames(error)
                self._mode.note_oom(error)
                has_run_out = True
        return self._start(program, given, is_direct=False), has_run_out

    def _start(self, program: Program, given: Tensors, is_direct: bool) -> Tensors:
        tensors = dict(given)
        try:
            self.is_running, self._is_direct = True, is_direct
            self._settings = settings.current()
            self._run(program, tensors, {})
        except Exception:
            tensors.clear()
            raise
        finally:
            self.is_running = self._is_direct = False
        return tensors

    def _run(self, program: Program, tensors: Tensors, totals: dict[int, Tensor]) -> None:
        """A loop's body adds to `totals`."""
        if program not in self._steps:
            self._steps[program] = _steps_of(program)
        for step in self._steps[program]:
            try:
                if (bound := step.bound) and self._is_direct and bound.settings == self._settings:
                    tensors[bound.result] = self._call_bound(bound, tensors)
                else:
                    self._run_step(step, tensors, totals)
            except Exception as error:
                vars(error).setdefault(FAILED_NODE, step.op.node)
                raise
            for buffer in step.dying:
                del tensors[buffer]

    def _call_bound(self, bound: _Bound, tensors: Tensors) -> Tensor:
        """As `_call`, in a fraction of its time."""
        kernel, args, kwargs, operands, buffer, _ = bound
        args = args.copy()
        for position, operand, view in operands:
            if view is None:
                args[position] = tensors[operand]
            else:
                size, stride, offset, _ = view
                args[position] = internals.restrided(tensors[operand], size, stride, offset)
        result, layout = kernel(*args, **kwargs), buffer.layout
        is_as_recorded = (result.shape, result.stride(), 0, result.dtype) == layout
        return result if is_as_recorded else self._laid_out(buffer, result)

    def _run_step(self, step: _Step, tensors: Tensors, totals: dict[int, Tensor]) -> None:
        op = step.op
        operands = [
            tensors[buffer] if view is None else viewed(tensors[buffer], view)
            for (buffer, _), view in zip(op.ins, step.views, strict=True)
        ]
        if op.call is Special.ACCUMULATE:
            assert op.total is not None
            self._accumulate(totals, op.total, operands[0], is_spent=bool(step.dying))
        elif isinstance(op.call, Call):
            self._call(op.call, step, operands, tensors)
        elif op.call is Special.LOOP:
            tensors.update(zip(op.outs, self._loop(op, operands), strict=True))
        elif op.call is Special.EMPTY:
            tensors[op.outs[0]] = self.empty(op.outs[0])
        elif op.call is Special.COPY:
            tensors[op.outs[0]] = self.copy(self.empty(op.outs[0]), *operands)
        elif op.call is Special.JOIN:
            tensors[op.outs[0]] = self._join(op.outs[0], operands)
        else:
            assert op.call is Special.STORE
            self.copy(*operands)

    def _call(self, call: Call, step: _Step, operands: list[Tensor], tensors: Tensors) -> None:
        op = step.op
        for index, result in zip(op.written, op.outs, strict=False):
            base, view = op.ins[index]
            if base in step.dying:
                tensors[result] = tensors[base]
            else:  # somebody still needs what is there now
                tensors[result] = self.clone(base, tensors[base])
                operands[index] = viewed(tensors[result], view)
        args, kwargs = call.bind(operands)
        if call.settings is None or call.settings == self._settings:
            returned = self._do(call.func, *args, **kwargs)
        else:
            with settings.using(call.settings):
                returned = self._do(call.func, *args, **kwargs)
        for result, tensor in zip(op.outs[len(op.written) :], call.new_in(returned), strict=True):
            tensors[result] = self._laid_out(result, tensor)

    def _loop(self, op: Op, operands: list[Tensor]) -> list[Tensor]:
        loop, totals = op.loop, dict[int, Tensor]()
        assert loop is not None
        stored = {i: self.empty(result) for i, result in enumerate(op.outs) if i not in loop.summed}
        sources = dict(enumerate(operands)) | {len(operands) + i: x for i, x in stored.items()}
        for start, size in loop.chunks():
            program, windows = loop.bodies[size]
            tensors = {
                buffer: viewed(sources[source], buffer.layout, offset + start * step)
                for buffer, source, offset, step in windows
            }
            self._run(program, tensors, totals)
        for index in loop.summed:
            stored[index] = self._laid_out(op.outs[index], totals.pop(index))
        return [stored[index] for index in range(len(op.outs))]

    def _join(self, buffer: Buffer, parts: list[Tensor]) -> Tensor:
        result, start = self.empty(buffer), 0
        for part in parts:
            self.copy(viewed(result, View.of(part)._replace(offset=start)), part)
            start += len(part)
        return result

    def _accumulate(
        self, totals: dict[int, Tensor], key: int, part: Tensor, is_spent: bool
    ) -> None:
        if key in totals:
            self._do(aten.add_.Tensor, totals[key], part)
        elif part.is_floating_point() and part.itemsize == 2:
            totals[key] = self._do(aten._to_copy.default, part, dtype=torch.float32)
        else:
            totals[key] = part if is_spent else self._do(aten.clone.default, part)

    def _laid_out(self, buffer: Buffer, tensor: Tensor | None) -> Tensor:
        """A kernel may lay its result out otherwise than was recorded, and views depend on that."""
        size, stride, _, dtype = buffer.layout
        if tensor is None:  # a private result that this kernel does not make
            return self.empty(buffer)
        if tensor.shape != size:
            return tensor if buffer.is_private else self._padded(buffer, tensor)
        steps = zip(size, stride, tensor.stride(), strict=True)
        if tensor.dtype is dtype and all(n == 1 or ours == theirs for n, ours, theirs in steps):
            return tensor
        return self.copy(self.empty(buffer), tensor)

    def _padded(self, buffer: Buffer, tensor: Tensor) -> Tensor:
        """For a private result, such as attention's logsumexp, which kernels align differently."""
        size = buffer.layout.size
        if tensor.dim() != len(size) or any(map(operator.gt, tensor.shape, size)):
            if self._mode.nbytes_of(internals.storage_of(tensor)) >= buffer.nbytes:
                return tensor  # its backward knows what to make of it
            raise FitbatchError(f"a kernel gave {list(tensor.shape)} in place of {list(size)}")
        result = self._do(aten.zero_.default, self.empty(buffer))
        self.copy(viewed(result, buffer.layout._replace(size=tuple(tensor.shape))), tensor)
        return result

    def empty(self, buffer: Buffer) -> Tensor:
        size, stride, _, dtype = buffer.layout
        return self._do(aten.empty_strided.default, size, stride, dtype=dtype, device=buffer.device)

    def clone(self, buffer: Buffer, tensor: Tensor) -> Tensor:
        """Of the whole storage, with any gaps that the layout has."""
        flat = View.flat(buffer.nbytes, buffer.layout.dtype)
        return viewed(self._do(aten.clone.default, viewed(tensor, flat)), buffer.layout)

    def copy(self, target: Tensor, source: Tensor) -> Tensor:
        return self._do(aten.copy_.default, target, source)

    def _do(self, func: Any, /, *args: Any, **kwargs: Any) -> Tensor:
        if self._is_direct:
            return cast(Tensor, func(*args, **kwargs))
        return cast(Tensor, self._mode.run(func, operator_of(func), args, kwargs))


def _steps_of(program: Program) -> list[_Step]:
    steps = []
    for op, dying in zip(program.ops, program.dying, strict=True):
        views = [None if view == buffer.layout else view for buffer, view in op.ins]
        steps.append(_Step(op, views, dying, _bound(op, views)))
    return steps


def _bound(op: Op, views: list[View | None]) -> _Bound | None:
    call = op.call
    if not isinstance(call, Call) or op.written or not call.operator.returns_one_tensor:
        return None
    operands = []
    for (position, index), (buffer, _), view in zip(call.operands, op.ins, views, strict=True):
        is_retyped = view is not None and view.dtype is not buffer.layout.dtype
        if index is not None or position >= call.positional or is_retyped:
            return None
        operands.append((position, buffer, view))
    args, kwargs = call.constants
    return _Bound(internals.kernel_of(call.func), args, kwargs, operands, op.outs[0], call.settings)


def viewed(base: Tensor, view: View, shift: int = 0) -> Tensor:
    """The view's offset, and `shift` more entries, count from the start of `base`."""
    if view.dtype is base.dtype:
        return internals.restrided(base, view.size, view.stride, view.offset + shift)
    start = int(base.storage_offset()) * base.itemsize // view.dtype.itemsize
    offset = start + view.offset + shift
    return internals.tensor_on(
        internals.storage_of(base), view.size, view.stride, offset, view.dtype
    )
