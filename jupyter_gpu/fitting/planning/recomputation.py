"""Lets go of buffers before the peak, and makes them again after it.

The operators before the peak are the forward, and the buffers that cross it are what autograd has
saved. As in `torch.utils.checkpoint`, the forward is cut into segments. Only what passes from one
segment to another is kept, and each operator runs at most once more.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from jupyter_gpu.fitting.planning.costs import cost_of
from jupyter_gpu.fitting.programs import Buffer, Op, Program, last_uses, live_bytes, without_unused

_KEPT_SHARES = 0.6, 0.4, 0.2, 0  # of the saved bytes, at the end of the forward
_LENGTHS = 1, 0.5, 2  # of a segment, in times the one that is best where all buffers are alike


def with_recomputation(program: Program) -> Iterator[Program]:
    """Those that recompute the least come first."""
    workspaces = (op.loop.workspace if op.loop else 0 for op in program.ops)
    held = [sum(pair) for pair in zip(program.live, workspaces, strict=True)]
    turn = held.index(max(held))
    forward, backward = program.ops[:turn], program.ops[turn:]
    read_later = {operand for op in backward for operand, _ in op.ins}
    saved = {b for op in forward for b in op.outs if b in read_later and b not in program.targets}
    if len(saved) < 2:
        return
    saved_by = [sum(buffer.nbytes for buffer in op.outs if buffer in saved) for op in forward]
    so_far = list(itertools.accumulate(saved_by))
    # What a segment that began at each operator would have to be handed, and a little more.
    passing = live_bytes(forward, last_uses(forward, ()))
    handed = [
        live - sum(b.nbytes for b in op.outs) for op, live in zip(forward, passing, strict=True)
    ]
    typical = sorted(handed)[len(handed) // 2] or 1
    # Of two that are as large, the better checkpoint is the one that costs more to make again.
    ranks = list(zip(handed, [0.0, *(-cost_of(op) for op in forward)], strict=False))
    for kept in _KEPT_SHARES:
        dropped = (1 - kept) * so_far[-1]
        for length in _LENGTHS[: 1 if kept else None]:
            starts = _segments(so_far, ranks, dropped, length * math.sqrt(dropped * typical))
            yield _rewritten(program, turn, starts)


def _segments(
    so_far: list[int], ranks: list[tuple[int, float]], dropped: float, length: float
) -> list[int]:
    """The first operator of each segment. The last segment is the one that is kept."""
    starts = [0]
    while so_far[starts[-1]] < dropped:
        start = starts[-1]
        later = range(start + 1, len(so_far))
        near = [i for i in later if 0.6 * length <= so_far[i - 1] - so_far[start] <= 1.4 * length]
        beyond = [i for i in later if so_far[i - 1] - so_far[start] > length][:1]
        if not (near or beyond):
            break
        starts.append(min(near or beyond, key=ranks.__getitem__))
    return starts


def _rewritten(program: Program, turn: int, starts: list[int]) -> Program:
    segment_of: dict[Buffer, int] = {}  # for the buffers that are let go
    for segment, (start, stop) in enumerate(itertools.pairwise([*starts, turn])):
        for op in program.ops[start:stop]:
            for operand, _ in op.ins:
                if segment_of.get(operand, segment) != segment:  # it is a checkpoint
                    del segment_of[operand]
            if stop < turn:
                segment_of.update((b, segment) for b in op.outs if b not in program.targets)

    positions = {op: position for position, op in enumerate(program.ops)}
    again: dict[Buffer, Buffer] = {}
    ops = program.ops[:turn]

    def renamed(op: Op) -> Op:
        return replace(op, ins=[(again.get(buffer, buffer), view) for buffer, view in op.ins])

    for op in program.ops[turn:]:
        missing = _missing(program, op, segment_of, again)
        for earlier in sorted(missing, key=positions.__getitem__):
            copy = renamed(earlier)
            copy.outs = [replace(result) for result in earlier.outs]
            copy.loop = earlier.loop and replace(earlier.loop)
            pairs = zip(earlier.outs, copy.outs, strict=True)
            again.update(pair for pair in pairs if pair[0] in segment_of)
            ops.append(copy)
        ops.append(renamed(op))
    # An operator whose results only the backward reads need not run in the forward too.
    return Program(without_unused(ops, program.targets), program.targets)


def _missing(
    program: Program, op: Op, let_go: dict[Buffer, int], again: dict[Buffer, Buffer]
) -> set[Op]:
    """The operators that have to run again before this one can."""
    found, waiting = set(), [op]
    while waiting:
        for operand, _ in waiting.pop().ins:
            is_missing = operand in let_go and operand not in again
            if is_missing and (producer := program.producers[operand]) not in found:
                found.add(producer)
                waiting.append(producer)
    return found
