"""Lets go of buffers before the peak, and makes them again after it.

The operators before the peak are the forward, and the buffers that cross it are what autograd has
saved. As in `torch.utils.checkpoint`, the forward is cut into segments. Only what passes from one
segment to another is kept, and each operator runs at most once more.
"""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from jupyter_gpu.fitting.planning.costs import cost_of
from jupyter_gpu.fitting.programs import Buffer, Op, Program, last_uses, live_bytes, without_unused

_SHRINKING = 0.85  # of the budget, from one try to the next
_LEAST_FILLED = 0.6  # of the budget, by a segment that ends at a smaller checkpoint
_BELOW_THE_BEST = 0.7  # of the budget that is least where all buffers are alike


def with_recomputation(program: Program, room: int) -> Iterator[Program]:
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
    so_far = [0, *itertools.accumulate(saved_by)]
    # What a segment that began at each operator would have to be handed, and a little more.
    passing = live_bytes(forward, last_uses(forward, ()))
    handed = [
        live - sum(b.nbytes for b in op.outs) for op, live in zip(forward, passing, strict=True)
    ]
    typical = sorted(handed)[len(handed) // 2] or 1
    # Of two that are as large, the better start is the one behind a costly operator. That one's
    # result is then a checkpoint, and it need not run again.
    costs_before = [0.0, *map(cost_of, forward[:-1])]
    ranks = [(size, -cost) for size, cost in zip(handed, costs_before, strict=True)]

    # The budget is for checkpoints and one segment. With room for 4 buffers that are all alike,
    # the segments have 4, 3, 2 and 1. So n buffers take room for about the root of 2n.
    least = math.sqrt(2 * so_far[-1] * typical)
    fitting = so_far[-1] - (held[turn] - room)
    budget = min(max(fitting, 2 * least), _SHRINKING * so_far[-1])
    while True:
        yield _rewritten(program, turn, _segments(so_far, ranks, budget, typical))
        if (budget := _SHRINKING * budget) < _BELOW_THE_BEST * least:
            return


def _segments(
    so_far: list[int], ranks: list[tuple[int, float]], budget: float, typical: int
) -> list[int]:
    """The first operator of each segment. The last segment is the one that is kept.

    `so_far` has the bytes that are saved before each operator. A segment's own have to fit in the
    budget beside the checkpoints before it, so the segments get shorter.
    """
    starts = [0]
    while (left := so_far[-1] - so_far[starts[-1]]) > budget:
        needed = left - (budget - typical)  # so that all the rest can be kept
        shortest = min(_LEAST_FILLED * budget, needed)
        longest = min(budget, shortest + (1 - _LEAST_FILLED) * budget)
        bounds = (so_far[starts[-1]] + length for length in (shortest, longest))
        first, last = (bisect.bisect(so_far, bound, hi=len(ranks)) for bound in bounds)
        if first == len(ranks):
            break
        near = range(first, max(last, first + 1))
        # Among equals, the last one to be dropped is as short as can be, and others as long.
        starts.append(min(near if needed <= budget else reversed(near), key=ranks.__getitem__))
        # Where the budget is too small, the rest still gets segments of some use.
        budget = max(budget - ranks[starts[-1]][0], 2 * typical)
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
