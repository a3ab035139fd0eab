"""Guesses where the samples lie, from the buffers that fill the memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from jupyter_gpu.fitting.programs import Buffer, Program, Shard, View, shard_of

_MOST_SHARDS = 4  # of one buffer
_LARGE = 1 / 4  # of the largest buffer. Tiles go as far as buffers are at least this large


class Guess(NamedTuple):
    """The arguments of a `Following`."""

    seeds: list[Buffer]
    shard: Shard
    floor: int  # above 0 for tiles


def guesses(program: Program, batch: int | None, tokens: int | None = None) -> Iterator[Guess]:
    """The likeliest first. The step's first input has `batch` rows, with `tokens` in all."""
    alike = defaultdict(list)
    for buffer in _alive_at_the_peak(program):
        alike[buffer.nbytes, buffer.layout].append(buffer)
    # The gradients of the weights have no samples, however many of them are alive.
    groups = [group for group in alike.values() if group[0] not in program.targets]
    if not (groups := groups or list(alike.values())):
        return
    most = max(groups, key=lambda group: len(group) * group[0].nbytes)[0]
    largest = max(groups, key=lambda group: group[0].nbytes)[0]
    for shard in _shards(program, most, batch, tokens):
        yield Guess(_like(program, most), shard, 0)
    for shard in _shards(program, largest, batch, tokens):
        if largest is not most and shard.samples == batch:
            yield Guess(_like(program, largest), shard, 0)
        yield Guess(_like(program, largest), shard, int(_LARGE * largest.nbytes) + 1)


def sliced_rows(program: Program) -> tuple[Guess, range] | None:
    """The rows of the largest buffers, and those of them that some operator takes by themselves."""
    made = [buffer for op in program.ops for buffer in op.outs if buffer not in program.targets]
    largest = max((buffer.nbytes for buffer in made), default=0)
    seeds = [buffer for buffer in made if buffer.nbytes == largest]
    for op in program.ops:
        for buffer, view in op.ins:
            if buffer.nbytes != largest or buffer not in program.producers or not view.extent:
                continue
            row = buffer.layout.size[-1] * buffer.layout.dtype.itemsize
            first = view.offset * view.dtype.itemsize
            taken = range(first // row, -(-(first + view.extent) // row))
            if largest % row == 0 and len(taken) < largest // row:
                shard = Shard(largest // row, row)
                return Guess([buffer, *seeds], shard, int(_LARGE * largest) + 1), taken
    return None


def _alive_at_the_peak(program: Program) -> list[Buffer]:
    peak = program.live.index(max(program.live))
    dead = {buffer for buffers in program.dying[:peak] for buffer in buffers}
    return [b for op in program.ops[: peak + 1] if op.axes for b in op.outs if b not in dead]


def _like(program: Program, model: Buffer) -> list[Buffer]:
    """It comes first. The others serve where the samples cannot be followed from it."""
    made = (buffer for op in program.ops if op.axes for buffer in op.outs)
    return [model, *(b for b in made if (b.nbytes, b.layout) == (model.nbytes, model.layout))]


def _shards(program: Program, buffer: Buffer, batch: int | None, tokens: int | None) -> list[Shard]:
    """One for each dimension of each view of it. Those with the batch's length come first."""
    views: dict[View, None] = {buffer.layout: None}
    views.update((view, None) for op in program.ops for each, view in op.ins if each is buffer)
    found = []
    for view in views:
        for dim, length in enumerate(view.size):
            found.append(shard_of(view, dim, 1, length) if length > 1 else None)
            is_first = all(earlier == 1 for earlier in view.size[:dim])
            has_the_batch = batch and batch > 1 and length > batch and length % batch == 0
            if batch and has_the_batch and (is_first or length == tokens):
                # Folded together with another dimension, as the outer or as the inner one.
                found += [shard_of(view, dim, outer, batch) for outer in (1, length // batch)]
    shards = [shard for shard in dict.fromkeys(found) if shard]
    shards.sort(key=lambda shard: (shard.samples != batch, -shard.inner))
    return shards[:_MOST_SHARDS]
