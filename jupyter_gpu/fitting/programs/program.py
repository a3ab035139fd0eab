"""Buffers, operators and loops, and the memory that a list of them takes."""

from __future__ import annotations

import functools
from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from jupyter_gpu.fitting.operators import Axis
from jupyter_gpu.fitting.programs.calls import Call, Special
from jupyter_gpu.fitting.programs.views import View


@dataclass(eq=False, slots=True)
class Buffer:
    """One version of one storage. While a program runs, it is a tensor with this layout."""

    layout: View
    nbytes: int
    device: torch.device
    is_private: bool = False  # a chunk's, in whatever shape its kernel gives it


@dataclass(eq=False, slots=True)
class Op:
    """`outs` has the next version of each operand in `written`, and then the new storages."""

    call: Call | Special
    ins: Sequence[tuple[Buffer, View]]
    outs: Sequence[Buffer]
    axes: Sequence[Axis] = ()
    written: Sequence[int] = ()
    is_linear: bool = False  # partial sums may pass through it before they are added up
    node: int | None = None  # its position in the record, to name its line in an error
    total: int | None = None  # for ACCUMULATE, the position among the loop's results
    loop: Loop | None = None
    workspace: int = 0  # bytes that its kernel takes while it runs, where that is known

    def out_view(self, index: int) -> View:
        """The part of that result which the operator writes."""
        if index < len(self.written):
            return self.ins[self.written[index]][1]
        return self.outs[index].layout


class Window(NamedTuple):
    """How a chunk sees one of its loop's operands or results. It moves from chunk to chunk."""

    buffer: Buffer  # in the body
    source: int  # a position among the loop's operands, followed by its results
    offset: int  # of the first chunk's, in entries
    step: int  # in entries for each sample. 0 where every chunk sees the whole


class Body(NamedTuple):
    program: Program
    windows: list[Window]


@dataclass(eq=False)
class Loop:
    """One pass over the samples."""

    samples: int
    summed: frozenset[int]  # positions among the results. The others are stored piece by piece
    workspace: int  # bytes, beside its results
    source: Any  # what the planner made it from
    size: int = 0  # samples in a chunk, once that has been chosen. The last chunk may have fewer
    bodies: dict[int, Body] = field(default_factory=dict)  # by that number

    def chunks(self) -> list[tuple[int, int]]:
        """The first sample of each, and the number of them."""
        starts = range(0, self.samples, self.size)
        return [(start, min(self.size, self.samples - start)) for start in starts]


@dataclass(eq=False)
class Program:
    """A buffer that no operator makes is given, takes no new memory, and is never written."""

    ops: list[Op]
    targets: Collection[Buffer]

    @functools.cached_property
    def producers(self) -> dict[Buffer, Op]:
        return {buffer: op for op in self.ops for buffer in op.outs}

    @functools.cached_property
    def dying(self) -> list[list[Buffer]]:
        return last_uses(self.ops, self.targets)

    @functools.cached_property
    def live(self) -> list[int]:
        """The bytes that are held at each operator, without any loop's workspace."""
        held = live_bytes(self.ops, self.dying)
        return [size + op.workspace for op, size in zip(self.ops, held, strict=True)]

    @property
    def peak(self) -> int:
        most, loops = self._peaks
        return max([most, *(held + loop.workspace for loop, held in loops)])

    def peak_on(self, device: torch.device) -> int:
        """For a program on several cards, whose `peak` is of them all together."""
        own = {buffer for buffer in self.producers if buffer.device == device}
        most = 0
        for op, held in zip(self.ops, live_bytes(self.ops, self.dying, own), strict=True):
            if op.loop:
                bodies = [body.program for body in op.loop.bodies.values()]
                held += max(body.peak_on(device) for body in bodies)
            most = max(most, held + op.workspace * (not own.isdisjoint(op.outs)))
        return most

    @functools.cached_property
    def _peaks(self) -> tuple[int, list[tuple[Loop, int]]]:
        """The most of `live`, and that at each loop, whose workspace may still change."""
        pairs = zip(self.ops, self.live, strict=True)
        return max(self.live, default=0), [(op.loop, held) for op, held in pairs if op.loop]

    def loops(self) -> list[Loop]:
        return [loop for loop, _ in self._peaks[1]]


def last_uses(ops: Sequence[Op], kept: Collection[Buffer]) -> list[list[Buffer]]:
    """For each operator, the buffers that the operators have made and that die with it."""
    last = {}
    for position, op in enumerate(ops):
        for buffer, _ in op.ins:
            if buffer in last:
                last[buffer] = position
        for buffer in op.outs:
            last[buffer] = position
    for buffer in kept:
        last.pop(buffer, None)
    dying: list[list[Buffer]] = [[] for _ in ops]
    for buffer, position in last.items():
        dying[position].append(buffer)
    return dying


def live_bytes(
    ops: Sequence[Op], dying: list[list[Buffer]], counted: Container[Buffer] | None = None
) -> list[int]:
    """At each operator, of all buffers or only of those in `counted`."""
    held, found = 0, []
    for op, dead in zip(ops, dying, strict=True):
        for buffer in op.outs:
            if counted is None or buffer in counted:
                held += buffer.nbytes
        reused = 0
        for index in op.written:  # the last reader of a buffer may write to it in place
            base = op.ins[index][0]
            if base in dead and (counted is None or base in counted):
                reused += base.nbytes
        found.append(held - reused)
        for buffer in dead:
            if counted is None or buffer in counted:
                held -= buffer.nbytes
    return found


def without_unused(ops: list[Op], targets: Collection[Buffer]) -> list[Op]:
    needed, kept = set(targets), []
    for op in reversed(ops):
        if not op.outs or needed.intersection(op.outs):
            needed.update(operand for operand, _ in op.ins)
            kept.append(op)
    return kept[::-1]
