"""Makes loops of the operators that can run a chunk at a time.

A buffer that something needs whole ends a pass over the chunks. Each pass comes as late as it may,
and runs whatever it needs of earlier passes again, unless that has been made whole:

    loss = mean(f(sample))      one pass, with the forward and the backward of each chunk
    Dice, in-batch negatives    two, since the loss needs the sums or the embeddings first
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from jupyter_gpu.fitting.operators import SUMMED
from jupyter_gpu.fitting.planning.following import Following
from jupyter_gpu.fitting.programs import Buffer, Loop, Op, Program, Special, last_uses, live_bytes

_MOST_REPEATS = 5  # of the program's operators, in all passes together


@dataclass(eq=False)
class Pass:
    """The operators of one loop, as they are for the whole batch."""

    following: Following
    ops: list[Op]
    pieces: set[tuple[Op, int]]  # the operands that come from the same chunk
    operands: list[Buffer]  # which are whole before it starts
    results: list[Buffer]

    def __post_init__(self) -> None:
        kinds, samples = self.following.kinds, self.following.samples
        dying = last_uses(self.ops, ())
        self._fixed = np.array(live_bytes(self.ops, dying, counted=kinds))
        self._each = np.array(live_bytes(self.ops, dying)) - self._fixed
        self._each = (self._each + [op.workspace for op in self.ops]) / samples
        # A sum in 16 bits is added up in 32, and one after the other is narrowed at the end.
        summed = [result for result in self.results if kinds.get(result) == SUMMED]
        narrow = [each.nbytes for each in summed if each.layout.dtype.itemsize == 2]
        self.widening = sum(narrow) + max(narrow, default=0)

    def workspace(self, size: int) -> int:
        return int((self._fixed + size * self._each).max()) + self.widening

    def largest_size(self, room: float) -> int:
        """0 if not even one sample fits."""
        sizes = (room - self.widening - self._fixed) / np.maximum(self._each, 1e-9)
        return int(np.clip(sizes.min(), 0, self.following.samples))


def split(program: Program, following: Following) -> Program | None:
    """Its loops have no size yet. None if the passes would repeat too much to be of any use."""
    assert all(op.outs for op in following.cuts)  # or no pass would run it
    pieces = {
        (op, index)
        for op in following.cuts
        for index in range(len(op.ins))
        if following.is_piecewise(op, index)
    }
    made_whole = _when_made_whole(program, following, pieces)
    sought = defaultdict(list)
    for buffer, level in made_whole.items():
        sought[level].append(buffer)

    positions = {op: position for position, op in enumerate(program.ops)}
    ranked = [(positions[op], op) for op in program.ops if op not in following.cuts]
    whole: set[Buffer] = set()
    count = 0
    for level in sorted(sought):
        found = _gather(program, following, pieces, sought[level], whole, positions)
        count += len(found.ops)
        if count > _MOST_REPEATS * len(program.ops):
            return None
        whole.update(found.results)
        ranked.append((positions[found.ops[-1]], _as_an_operator(found)))
    return Program(_in_order(ranked), program.targets) if sought else None


def _when_made_whole(
    program: Program, following: Following, pieces: set[tuple[Op, int]]
) -> dict[Buffer, int]:
    """For each result of a cut operator that is needed whole, the last pass that will do."""
    producers, cuts = program.producers, following.cuts
    end = len(program.ops) + 1  # only the order of the passes matters, so they count down from here
    due: dict[Op, int] = {}  # the pass in which, or for an uncut one before which, it first runs
    made_whole: dict[Buffer, int] = {}

    def need(buffer: Buffer, level: int, whole: bool) -> None:
        if (producer := producers.get(buffer)) is None:
            return
        if whole and producer in cuts:
            level = made_whole[buffer] = min(made_whole.get(buffer, end), level - 1)
        due[producer] = min(due.get(producer, end), level)

    for target in program.targets:
        need(target, end, whole=True)
    for op in reversed(program.ops):
        for index, (operand, _) in enumerate(op.ins):
            need(operand, due.get(op, end), whole=(op, index) not in pieces)
    return made_whole


def _gather(
    program: Program,
    following: Following,
    pieces: set[tuple[Op, int]],
    results: list[Buffer],
    whole: set[Buffer],
    positions: dict[Op, int],
) -> Pass:
    """The pass that gives these results, where earlier ones have made the `whole` buffers."""
    own_pieces, operands = set(), dict[Buffer, None]()
    waiting = list(dict.fromkeys(program.producers[result] for result in results))
    ops = set(waiting)
    while waiting:
        op = waiting.pop()
        for index, (operand, _) in enumerate(op.ins):
            # A linear operator must get the partial sum, or each chunk would add the whole.
            is_at_hand = operand in whole and operand not in following.kinds
            if (op, index) not in pieces or is_at_hand:
                operands[operand] = None
                continue
            own_pieces.add((op, index))
            if (producer := program.producers[operand]) not in ops:
                ops.add(producer)
                waiting.append(producer)
    in_order = sorted(ops, key=positions.__getitem__)
    return Pass(following, in_order, own_pieces, list(operands), results)


def _as_an_operator(found: Pass) -> Op:
    kinds = found.following.kinds
    summed = frozenset(index for index, result in enumerate(found.results) if result in kinds)
    loop = Loop(found.following.samples, summed, found.workspace(1), found)
    ins = [(operand, operand.layout) for operand in found.operands]
    return Op(Special.LOOP, ins, found.results, loop=loop)


def _in_order(ranked: list[tuple[int, Op]]) -> list[Op]:
    """As near to the order of their ranks as their operands allow."""
    made = {result for _, op in ranked for result in op.outs}
    readers, missing, ready = defaultdict(list), [], []
    for number, (rank, op) in enumerate(ranked):
        operands = {operand for operand, _ in op.ins if operand in made}
        missing.append(len(operands))
        for operand in operands:
            readers[operand].append(number)
        if not operands:
            ready.append((rank, number))
    heapq.heapify(ready)
    ops = []
    while ready:
        op = ranked[heapq.heappop(ready)[1]][1]
        ops.append(op)
        for number in (number for result in op.outs for number in readers[result]):
            missing[number] -= 1
            if not missing[number]:
                heapq.heappush(ready, (ranked[number][0], number))
    assert len(ops) == len(ranked)
    return ops
