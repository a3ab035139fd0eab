"""Chooses among splitting, tiles and recomputation, by what each would cost.

A cost is in bytes that the card reads and writes. A launch counts as a share of the room, which is
about true of real cards, and what does not fit counts as copies to the host and back.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

import torch

from jupyter_gpu.fitting.planning.chunks import body_of
from jupyter_gpu.fitting.planning.costs import cost_of
from jupyter_gpu.fitting.planning.following import Following
from jupyter_gpu.fitting.planning.passes import Pass, split
from jupyter_gpu.fitting.planning.peeling import peeled
from jupyter_gpu.fitting.planning.recomputation import with_recomputation
from jupyter_gpu.fitting.planning.seeds import guesses
from jupyter_gpu.fitting.programs import Body, Loop, Op, Program

_LAUNCH = 1 / 4000  # of the room: 10 µs at 400 GB/s, on a card of 16 GB
_PAGED = 60  # for a byte that goes to the host and back
_NOT_FITTING = 1.5  # times the cost, since paging also needs a host that has the room
_FOR_A_LOOP = 1 / 4  # of the room, which recomputation around a loop leaves to its chunks
_MOST_SPLITS = 3  # side by side, as for two towers of different widths
_MAIN_SHARE = 1 / 4  # of a program's operators
_MOST_PASSES = 6  # of a split that was asked for. With more, the samples meet all the time
_MOST_NESTED = 2  # tiles within micro-batches
_MOST_PEELS = 2
_MOST_ROUNDS = 3  # of recomputation
_MOST_TRIES = 3  # for a plan that suits each card
_FINALISTS = 2


class Wishes(NamedTuple):
    room: int  # bytes
    batch: int | None = None  # a guess of the number of samples
    micro_batch: int | None = None  # the most samples at a time, even where more would fit
    tokens: int | None = None  # the length of a dimension that has all samples' tokens
    by_card: tuple[tuple[torch.device, int], ...] = ()  # each one's room, if there are several


class Plan(NamedTuple):
    program: Program
    samples: int | None  # of the loop that does the most, if it runs over the batch
    size: int | None  # of that loop's chunks
    has_tiles: bool
    recomputes: bool
    unchanged_peak: int  # the bytes that the program would take as it was recorded

    @staticmethod
    def unchanged(program: Program) -> Plan:
        return Plan(
            program, None, None, has_tiles=False, recomputes=False, unchanged_peak=program.peak
        )

    @property
    def saves_memory(self) -> bool:
        return bool(self.size or self.has_tiles or self.recomputes)


def plan(program: Program, wishes: Wishes) -> Plan:
    chosen = _within_each_card(program, wishes)
    outer = [loop for loop in chosen.loops() if loop.size < loop.samples]
    over_the_batch = [loop for loop in outer if loop.samples == wishes.batch]
    if not _has_a_main_loop(over_the_batch, program):
        over_the_batch = []
    main = max(over_the_batch, key=lambda loop: len(loop.source.ops), default=None)
    bodies = [body.program for loop in chosen.loops() for body in loop.bodies.values()]
    return Plan(
        chosen,
        main.samples if main else None,
        main.size if main else None,
        has_tiles=len(over_the_batch) < len(outer) or any(body.loops() for body in bodies),
        recomputes=any(map(_repeats_an_operator, [chosen, *bodies])),
        unchanged_peak=program.peak,
    )


def _within_each_card(program: Program, wishes: Wishes) -> Program:
    """The planner counts all cards' bytes together, and a loop may have its own on just one."""
    room = wishes.room
    for _ in range(_MOST_TRIES):
        chosen = _Planner(wishes).best(program, room, _MOST_NESTED)
        uses = (chosen.peak_on(card) / max(own, 1) for card, own in wishes.by_card)
        fullest = max(uses, default=0)
        if fullest <= 1 or chosen.peak > room:
            break
        room = int(chosen.peak / fullest)
    return chosen


def _has_a_main_loop(loops: list[Loop], program: Program) -> bool:
    """Not where the samples meet again and again, as in BatchNorm, and each loop is short."""
    devices = {buffer.device for buffer in program.producers if buffer.device.type != "cpu"}
    least = _MAIN_SHARE * len(program.ops) / max(len(devices), 1)  # each card may have its own
    return any(len(loop.source.ops) >= least for loop in loops)


def _repeats_an_operator(program: Program) -> bool:
    nodes = [op.node for op in program.ops if op.node is not None]
    return len(set(nodes)) < len(nodes)


def _peaks(program: Program, room: int) -> list[int]:
    """For each stretch of operators that lies above the room, the most that it lacks."""
    stretches = itertools.groupby(program.live, key=lambda held: held > room)
    return [max(stretch) - room for is_above, stretch in stretches if is_above]


class _Planner:
    def __init__(self, wishes: Wishes) -> None:
        self._wishes = wishes
        self._launch = _LAUNCH * max(wishes.room, 0)

    def best(self, program: Program, room: int, depth: int, peels: int = _MOST_PEELS) -> Program:
        """`depth` is how many loops may still lie within each other."""
        if depth == _MOST_NESTED and (asked := self._as_asked(program, room)):
            return asked
        if program.peak <= room:
            return program
        options = [program, self._recomputed(program, room)]
        drafts = self._drafts(program, room) if depth else []
        drafts.sort(key=lambda draft: self._draft_score(draft, room))
        options += [self._finished(draft, room, depth) for draft in drafts[:_FINALISTS]]
        best = min(options, key=lambda option: self._score(option, room))
        if depth and peels and self._lacking(best, room) and (other := peeled(program)):
            other = self.best(other, room, depth, peels - 1)
            return min(best, other, key=lambda option: self._score(option, room))
        return best

    def _as_asked(self, program: Program, room: int) -> Program | None:
        _, batch, most, tokens, _ = self._wishes
        if not (most and batch and batch > most):
            return None
        for guess in guesses(program, batch, tokens):
            if guess.shard.samples == batch and not guess.floor:
                draft = split(program, Following(program, *guess))
                loops = draft.loops() if draft else []
                if draft and len(loops) <= _MOST_PASSES and _has_a_main_loop(loops, program):
                    return self._finished(draft, room, _MOST_NESTED)
        return None

    def _splits(self, program: Program, room: int) -> Iterator[Program]:
        """Those that lower the peak, or remove some of several peaks."""
        for guess in guesses(program, self._wishes.batch, self._wishes.tokens):
            draft = split(program, Following(program, *guess))
            if draft is None:
                continue
            has_fewer_peaks = len(_peaks(draft, room)) < len(_peaks(program, room))
            if draft.peak < program.peak or has_fewer_peaks:
                yield draft

    def _drafts(self, program: Program, room: int) -> list[Program]:
        """Programs with loops, whose chunks have no size yet."""
        drafts = []
        for draft in self._splits(program, room):
            drafts.append(draft)
            if draft.peak <= room and len(draft.loops()) <= 2:
                return drafts  # no other guess can save a pass that is worth looking for
        # What lies outside the loops may be too much by itself.
        too_large = [draft for draft in drafts if max(draft.live) > room]
        for draft in sorted(too_large, key=lambda draft: sum(_peaks(draft, room)))[:_FINALISTS]:
            for _ in range(_MOST_SPLITS - 1):
                if max(draft.live) <= room or not (further := list(self._splits(draft, room))):
                    break
                draft = min(further, key=lambda each: self._draft_score(each, room))
                drafts.append(draft)
        return drafts + [self._around_loops(draft, room) for draft in drafts]

    def _draft_score(self, draft: Program, room: int) -> float:
        return self._score(self._with_sizes(draft, room), room)

    def _around_loops(self, draft: Program, room: int) -> Program:
        """Recomputes what lies outside the loops, so that their chunks need not be tiny."""
        ops = []
        for op in draft.ops:
            if loop := op.loop:
                wanted = min(loop.source.workspace(loop.samples), int(_FOR_A_LOOP * room))
                op = replace(op, loop=replace(loop, workspace=max(loop.workspace, wanted)))
            ops.append(op)
        return self._recomputed(Program(ops, draft.targets), room)

    def _recomputed(self, program: Program, room: int, rounds: int = _MOST_ROUNDS) -> Program:
        """A second round lets go of some of the first one's checkpoints."""
        options = [program]
        for option in with_recomputation(program, room) if program.peak > room else ():
            if option.peak <= room:
                return option
            options.append(option)
        best = min(options, key=lambda option: option.peak)
        return (
            self._recomputed(best, room, rounds - 1) if rounds > 1 and best is not program else best
        )

    def _with_sizes(self, draft: Program, room: int) -> Program:
        """Each loop gets the fewest chunks that fit beside what is alive around it."""
        ops = []
        for op, held in zip(draft.ops, draft.live, strict=True):
            if loop := op.loop:
                size = max(loop.source.largest_size(room - held), 1)
                if loop.samples == self._wishes.batch:
                    size = min(size, self._wishes.micro_batch or size)
                if size != self._wishes.micro_batch:  # as many chunks, and as even as can be
                    size = math.ceil(loop.samples / math.ceil(loop.samples / size))
                granule = loop.source.following.granule
                size = min(max(size // granule, 1) * granule, loop.samples)
                op = replace(
                    op, loop=replace(loop, size=size, workspace=loop.source.workspace(size))
                )
            ops.append(op)
        return Program(ops, draft.targets)

    def _finished(self, draft: Program, room: int, depth: int) -> Program:
        """Writes each loop's body out, and plans that in its turn."""
        program = self._with_sizes(draft, room)
        for op, held in zip(program.ops, program.live, strict=True):
            if loop := op.loop:
                found: Pass = loop.source
                loop.bodies = {}
                for size in {size for _, size in loop.chunks()}:
                    body, windows = body_of(found, size)
                    body = self.best(body, room - held - found.widening, depth - 1)
                    loop.bodies[size] = Body(body, windows)
                peak = max(body.program.peak for body in loop.bodies.values())
                loop.workspace = peak + found.widening
        return program

    def _score(self, program: Program, room: int) -> float:
        lacking = self._lacking(program, room)
        return self._cost(program.ops) * (_NOT_FITTING if lacking else 1) + _PAGED * lacking

    def _lacking(self, program: Program, room: int) -> int:
        """The bytes that would be paged. What a loop lacks, it lacks for each chunk."""
        lacking = sum(_peaks(program, room))
        for op, held in zip(program.ops, program.live, strict=True):
            if loop := op.loop:
                chunks = math.ceil(loop.samples / loop.size)
                lacking += chunks * max(0, min(held, room) + loop.workspace - room)
        return lacking

    def _cost(self, ops: Iterable[Op]) -> float:
        total = 0.0
        for op in ops:
            if op.loop:
                total += self._cost_of_loop(op.loop)
            else:
                total += self._launch + cost_of(op)
        return total

    def _cost_of_loop(self, loop: Loop) -> float:
        if loop.bodies:
            costs = {size: self._cost(body.program.ops) for size, body in loop.bodies.items()}
            return sum(costs[size] for _, size in loop.chunks())
        found: Pass = loop.source  # a draft's: the work is the whole batch's, and launches repeat
        repeats = math.ceil(loop.samples / loop.size) - 1
        return self._cost(found.ops) + repeats * self._launch * len(found.ops)
