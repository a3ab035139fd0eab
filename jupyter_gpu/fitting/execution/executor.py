"""One run of a program, and those of its steps that are more than a call of an operator."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Hashable
from typing import Any, cast

import torch
from torch import Tensor

from jupyter_gpu.fitting.execution.straight import Step, Straight, viewed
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
from jupyter_gpu.oom import clear_frames

aten = torch.ops.aten
Tensors = dict[Buffer, Tensor]


_ADD = aten.add_.Tensor


class Executor:
    """It is the `Runner` of each `Straight`."""

    def __init__(self, mode: PagingMode) -> None:
        self.is_running = False
        self._mode = mode
        self._is_direct = False  # whether operators go past the pager
        self._settings = settings.current()  # at the start of the run
        self._written: weakref.WeakKeyDictionary[Program, dict[Hashable, Straight]]
        self._written = weakref.WeakKeyDictionary()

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
        try:
            self.is_running, self._is_direct = True, is_direct
            self._settings = settings.current()
            return self._straight(program)(self, given, {})
        finally:
            self.is_running = self._is_direct = False

    def _straight(self, program: Program) -> Straight:
        known, way = self._written.setdefault(program, {}), (self._is_direct, self._settings)
        if way not in known:
            known[way] = Straight(program, self)
        return known[way]

    def kernel_for(self, call: Call) -> Callable[..., Any] | None:
        is_plain = self._is_direct and call.settings in (None, self._settings)
        return internals.kernel_of(call.func) if is_plain else None

    def step(self, step: Step, totals: dict[int, Tensor], *bases: Tensor) -> list[Tensor]:
        """Returns a tensor for each of the operator's results."""
        op = step.op
        if op.total is not None:
            self._accumulate(totals, op.total, bases[0], is_spent=bool(step.dying))
            return []
        operands = [
            base if view == buffer.layout else viewed(base, view)
            for base, (buffer, view) in zip(bases, op.ins, strict=True)
        ]
        if isinstance(op.call, Call):
            return self._call(op.call, step, bases, operands)
        if op.call is Special.LOOP:
            return self._loop(op, operands)
        if op.call is Special.EMPTY:
            return [self.empty(op.outs[0])]
        if op.call is Special.COPY:
            return [self.copy(self.empty(op.outs[0]), *operands)]
        if op.call is Special.JOIN:
            return [self._join(op.outs[0], operands)]
        assert op.call is Special.STORE
        self.copy(*operands)
        return []

    def _call(
        self, call: Call, step: Step, bases: tuple[Tensor, ...], operands: list[Tensor]
    ) -> list[Tensor]:
        op, results = step.op, []
        for index in op.written:
            buffer, view = op.ins[index]
            if buffer in step.dying:
                results.append(bases[index])
            else:  # somebody still needs what is there now
                results.append(self.clone(buffer, bases[index]))
                operands[index] = viewed(results[-1], view)
        args, kwargs = call.bind(operands)
        if call.settings is None or call.settings == self._settings:
            returned = self._do(call.func, *args, **kwargs)
        else:
            with settings.using(call.settings):
                returned = self._do(call.func, *args, **kwargs)
        return [*results, *map(self.laid_out, op.outs[len(results) :], call.new_in(returned))]

    def _loop(self, op: Op, operands: list[Tensor]) -> list[Tensor]:
        loop, totals = op.loop, dict[int, Tensor]()
        assert loop is not None
        stored = {i: self.empty(result) for i, result in enumerate(op.outs) if i not in loop.summed}
        sources = dict(enumerate(operands)) | {len(operands) + i: x for i, x in stored.items()}
        seen: Tensors = {}  # a window that does not move, as on a weight, is made once
        for start, size in loop.chunks():
            program, windows = loop.bodies[size]
            for buffer, source, offset, stride in windows:
                if stride or buffer not in seen:
                    seen[buffer] = viewed(sources[source], buffer.layout, offset + start * stride)
            self._straight(program)(self, seen, totals)
        for index in loop.summed:
            stored[index] = self.laid_out(op.outs[index], totals.pop(index))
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
            self._do(_ADD, totals[key], part)
        elif part.is_floating_point() and part.itemsize == 2:
            totals[key] = self._do(aten._to_copy.default, part, dtype=torch.float32)
        else:
            totals[key] = part if is_spent else self._do(aten.clone.default, part)

    def laid_out(self, buffer: Buffer, tensor: Tensor | None) -> Tensor:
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
            return cast(Tensor, internals.kernel_of(func)(*args, **kwargs))
        return cast(Tensor, self._mode.run(func, operator_of(func), args, kwargs))
