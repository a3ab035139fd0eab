"""Writes a program out as a Python function, since the card waits for whatever a launch takes.

    def run(given, totals, step, laid_out):
        [v0, v1] = given
        v2 = c0(restrided(v0, *c1), v1); v2 = v2 if (...) == c2 else laid_out(c3, v2)
        [v3] = step(c4, totals, v2); del v2
        return [v3]

The text has no size and none of the user's values. Those are the globals `c0`, `c1`, and so on. So
a step of another length has the same text, which is compiled once.
"""

from __future__ import annotations

import builtins
import functools
import types
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from jupyter_gpu.fitting.programs import Buffer, Call, Op, Program, View
from jupyter_gpu.fitting.utils import internals

# An attribute of an error: the failed operator's place in the record.
FAILED_NODE = "_fitbatch_node"
_MOST_TEXTS = 16
_FIRST_LINE = 3  # that of the first operator


class Step(NamedTuple):
    """An operator that is more than a call."""

    op: Op
    dying: list[Buffer]


class Runner(Protocol):
    def kernel_for(self, call: Call) -> Callable[..., Any] | None:
        """None if the call has to be a `Step`."""

    def step(self, step: Step, totals: dict[int, Tensor], *bases: Tensor) -> list[Tensor]: ...
    def laid_out(self, buffer: Buffer, tensor: Tensor | None) -> Tensor: ...


class Straight:
    """It does not refer to its program or its runner, so a cache can let go of it."""

    def __init__(self, program: Program, runner: Runner) -> None:
        self._constants: dict[str, Any] = {"restrided": internals.restrided, "viewed": viewed}
        self._variables: dict[Buffer, str] = {}
        self._given: list[Buffer] = []
        self._targets = list(program.targets)
        self._nodes = [op.node for op in program.ops]
        lines = []
        for op, dying in zip(program.ops, program.dying, strict=True):
            is_a_call = isinstance(op.call, Call) and not op.written
            kernel = runner.kernel_for(op.call) if is_a_call else None  # type: ignore[arg-type]
            line = self._call(op, kernel) if kernel else self._step(op, dying)
            lines.append(f"{line}; del {self._listed(dying)}" if dying else line)
        ending = f"return [{self._listed(self._targets)}]"
        start = f"[{self._listed(self._given)}] = given"
        text = "\n ".join(["def run(given, totals, step, laid_out):", start, *lines, ending])
        self._constants["__builtins__"] = builtins  # C code imports through its caller's
        self._function = types.FunctionType(_compiled(text), self._constants)

    def __call__(
        self, runner: Runner, given: dict[Buffer, Tensor], totals: dict[int, Tensor]
    ) -> dict[Buffer, Tensor]:
        """Returns the targets. A loop's body adds to `totals`."""
        try:
            operands = [given[buffer] for buffer in self._given]
            results = self._function(operands, totals, runner.step, runner.laid_out)
        except Exception as error:
            if inner := error.__traceback__ and error.__traceback__.tb_next:
                vars(error).setdefault(FAILED_NODE, self._nodes[inner.tb_lineno - _FIRST_LINE])
                inner.tb_frame.clear()  # or the error would hold every tensor
            raise
        return dict(zip(self._targets, results, strict=True))

    def _call(self, op: Op, kernel: Callable[..., Any]) -> str:
        call = op.call
        assert isinstance(call, Call)
        operands = {
            slot: self._operand(*each) for slot, each in zip(call.operands, op.ins, strict=True)
        }
        arguments = []
        for position, value in enumerate(call.arguments):
            if (position, None) in operands:
                text = operands[position, None]
            elif type(value) is list and None in value:
                text = (
                    f"[{', '.join(operands.get((position, i), 'None') for i in range(len(value)))}]"
                )
            else:
                text = self._constant(value)
            is_by_keyword = position >= call.positional
            arguments.append(f"**{{{call.names[position]!r}: {text}}}" if is_by_keyword else text)
        called = f"{self._constant(kernel)}({', '.join(arguments)})"

        if call.operator.returns_one_tensor:
            (buffer,) = op.outs
            name, (size, stride, _, dtype) = self._new(buffer), buffer.layout
            found = f"({name}.shape, {name}.stride(), {name}.dtype)"
            is_as_recorded = f"{found} == {self._constant((size, stride, dtype))}"
            mended = f"laid_out({self._constant(buffer)}, {name})"
            return f"{name} = {called}; {name} = {name} if {is_as_recorded} else {mended}"
        made = f"map(laid_out, {self._constant(op.outs)}, {self._constant(call.new_in)}({called}))"
        return f"[{', '.join(map(self._new, op.outs))}] = {made}"

    def _step(self, op: Op, dying: list[Buffer]) -> str:
        bases = self._listed([buffer for buffer, _ in op.ins])
        called = f"step({self._constant(Step(op, dying))}, totals, {bases})"
        return f"[{', '.join(map(self._new, op.outs))}] = {called}"

    def _operand(self, buffer: Buffer, view: View) -> str:
        name = self._variable(buffer)
        if view == buffer.layout:
            return name
        if view.dtype is not buffer.layout.dtype:
            return f"viewed({name}, {self._constant(view)})"
        return f"restrided({name}, {', '.join(map(self._constant, view[:3]))})"

    def _constant(self, value: Any) -> str:
        name = f"c{len(self._constants)}"
        self._constants[name] = value
        return name

    def _new(self, buffer: Buffer) -> str:
        name = self._variables[buffer] = f"v{len(self._variables)}"
        return name

    def _variable(self, buffer: Buffer) -> str:
        """One that no earlier operator has made is given."""
        if buffer not in self._variables:
            self._given.append(buffer)
            self._new(buffer)
        return self._variables[buffer]

    def _listed(self, buffers: list[Buffer]) -> str:
        return ", ".join(map(self._variable, buffers))


@functools.lru_cache(_MOST_TEXTS)
def _compiled(text: str) -> types.CodeType:
    code: types.CodeType = compile(text, f"{__file__} (written out)", "exec").co_consts[0]
    return code


def viewed(base: Tensor, view: View, shift: int = 0) -> Tensor:
    """The view's offset, and `shift` more entries, count from the start of `base`."""
    if view.dtype is base.dtype:
        return internals.restrided(base, view.size, view.stride, view.offset + shift)
    start = int(base.storage_offset()) * base.itemsize // view.dtype.itemsize
    offset = start + view.offset + shift
    return internals.tensor_on(
        internals.storage_of(base), view.size, view.stride, offset, view.dtype
    )
