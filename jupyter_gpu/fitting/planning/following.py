"""Follows the samples from some buffers, forwards and backwards, through the operators' axes."""

from __future__ import annotations

import math
from collections import defaultdict, deque
from collections.abc import Iterable
from typing import NamedTuple

from jupyter_gpu.fitting.operators import PRIVATE, SUMMED, Axis
from jupyter_gpu.fitting.programs import Buffer, Call, Op, Program, Shard, locate, shard_of

_WORTH_REPEATING = 0.05  # of the program's peak


class Cut(NamedTuple):
    """How an operator runs on a chunk. Without an axis, it is linear and gets partial sums."""

    axis: Axis | None
    outer: int = 1


class Following:
    """Which operators can run a chunk at a time, and what their results then are.

    Each result of such an operator is a piece of a sharded buffer, a partial sum, or private.
    """

    def __init__(self, program: Program, seeds: Iterable[Buffer], shard: Shard, floor: int) -> None:
        """The samples are not followed beyond a buffer of fewer bytes than `floor`."""
        self.samples = shard.samples
        self.granule = 1  # samples that have to stay in one chunk
        self.cuts: dict[Op, Cut] = {}
        self.shards: dict[Buffer, Shard] = {}
        self.kinds: dict[Buffer, int] = {}  # SUMMED or PRIVATE
        self._program = program
        self._floor = floor
        self._waiting: deque[Buffer] = deque()
        self._readers: dict[Buffer, list[tuple[Op, int]]] = defaultdict(list)
        for op in program.ops:
            for index, (buffer, _) in enumerate(op.ins):
                self._readers[buffer].append((op, index))
        for seed in seeds:
            self._offer(seed, shard)
            while self._waiting:
                self._spread(self._waiting.popleft())
        self._keep_private_results_private()
        self._pass_partial_sums_on()
        self._repeat_what_expands()

    def is_piecewise(self, op: Op, index: int) -> bool:
        """Whether a chunk of the operator takes that operand from the same chunk."""
        buffer, view = op.ins[index]
        cut = self.cuts.get(op)
        if cut is None or self._program.producers.get(buffer) not in self.cuts:
            return False
        if cut.axis is None:
            return True
        if buffer in self.kinds:
            return self.kinds[buffer] == PRIVATE
        shard = self.shards[buffer]
        if index in op.written:
            return shard == self.shards[op.outs[0]]
        return locate(shard, view) == (cut.axis.ins[index], cut.outer)

    def _offer(self, buffer: Buffer, shard: Shard | None) -> None:
        """A buffer takes the first that it is offered. Whoever wants another reads it whole."""
        is_taken = buffer in self.shards or buffer in self.kinds
        if shard and not is_taken and buffer in self._program.producers and _holds(buffer, shard):
            self.shards[buffer] = shard
            if buffer.nbytes >= self._floor:
                self._waiting.append(buffer)

    def _spread(self, buffer: Buffer) -> None:
        shard, producer = self.shards[buffer], self._program.producers[buffer]
        if producer not in self.cuts:
            index = producer.outs.index(buffer)
            if place := locate(shard, producer.out_view(index)):
                axes = [axis for axis in producer.axes if axis.outs[index] == place.dim]
                self._cut_along_one_of(producer, axes, place.outer)
        for reader, index in self._readers[buffer]:
            if reader not in self.cuts and (place := locate(shard, reader.ins[index][1])):
                axes = [axis for axis in reader.axes if axis.ins[index] == place.dim]
                self._cut_along_one_of(reader, axes, place.outer)

    def _cut_along_one_of(self, op: Op, axes: list[Axis], outer: int) -> None:
        for axis in axes:
            if outer > 1 and (axis.granule > 1 or axis.counter is not None):
                continue
            if all(self._suits(op, index, dim, outer) for index, dim in enumerate(axis.outs)):
                self._cut(op, axis, outer)
                return

    def _suits(self, op: Op, index: int, dim: int, outer: int) -> bool:
        result = op.outs[index]
        if dim in (SUMMED, PRIVATE):
            return dim == PRIVATE or result not in self.shards
        shard = shard_of(op.out_view(index), dim, outer, self.samples)
        return (
            shard is not None and _holds(result, shard) and self.shards.get(result, shard) == shard
        )

    def _cut(self, op: Op, axis: Axis, outer: int) -> None:
        self.cuts[op] = Cut(axis, outer)
        if axis.granule > 1:
            each = op.ins[0][1].size[0] // self.samples  # its first operand's entries of a sample
            self.granule = math.lcm(self.granule, axis.granule // math.gcd(axis.granule, each))
        for index, (result, dim) in enumerate(zip(op.outs, axis.outs, strict=True)):
            if dim in (SUMMED, PRIVATE):
                self.kinds[result] = dim
            else:
                self._offer(result, shard_of(op.out_view(index), dim, outer, self.samples))
        for (operand, view), own in zip(op.ins, axis.ins, strict=True):
            if own is not None:
                self._offer(operand, shard_of(view, own, outer, self.samples))

    def _keep_private_results_private(self) -> None:
        """Only a backward on the same chunk can use one. For any other, its maker runs whole."""
        for op in reversed(self._program.ops):
            cut = self.cuts.get(op)
            private = [result for result in op.outs if self.kinds.get(result) == PRIVATE]
            if cut and not all(self._stays_in_its_chunk(result, cut) for result in private):
                del self.cuts[op]
                for result in op.outs:
                    self.kinds.pop(result, None)

    def _stays_in_its_chunk(self, result: Buffer, cut: Cut) -> bool:
        return result not in self._program.targets and all(
            isinstance(reader.call, Call)
            and reader.call.operator.name.endswith("_backward")
            and reader in self.cuts
            and _is_its_backward(self.cuts[reader], cut)
            for reader, _ in self._readers[result]
        )

    def _pass_partial_sums_on(self) -> None:
        """Or else a weight that is used at each time step would keep a gradient for each."""
        for op in self._program.ops:
            gets_sums = all(self.kinds.get(operand) == SUMMED for operand, _ in op.ins)
            if op.is_linear and op not in self.cuts and gets_sums:
                self.cuts[op] = Cut(None)
                self.kinds[op.outs[0]] = SUMMED

    def _repeat_what_expands(self) -> None:
        """Each chunk dequantizes a weight for itself. Or else all would be alive at once."""
        producers = self._program.producers
        found: dict[Op, None] = {}
        for op in self._program.ops:
            if op in self.cuts or not (isinstance(op.call, Call) and op.ins and op.outs):
                continue
            sources = [producers.get(operand) for operand, _ in op.ins]
            if not all(source is None or source in found for source in sources):
                continue
            read = sum(view.extent for _, view in op.ins)
            expands = not op.written and sum(result.nbytes for result in op.outs) >= 2 * read
            if expands or (any(sources) and all(sources[index] for index in op.written)):
                found[op] = None
        for op in reversed(list(found)):
            if not all(self._is_read_whole(result, found) for result in op.outs):
                del found[op]
        size = sum(result.nbytes for op in found for result in op.outs)
        for op in found if size >= _WORTH_REPEATING * self._program.peak else ():
            self.cuts[op] = Cut(Axis((None,) * len(op.ins), (PRIVATE,) * len(op.outs)))
            self.kinds.update(dict.fromkeys(op.outs, PRIVATE))

    def _is_read_whole(self, buffer: Buffer, repeated: dict[Op, None]) -> bool:
        """Whether only chunks read it, and each all of it."""
        for reader, index in self._readers[buffer]:
            axis = self.cuts[reader].axis if reader in self.cuts else None
            takes_all = axis and axis.ins[index] is None and index not in reader.written
            if not (takes_all or reader in repeated):
                return False
        return buffer not in self._program.targets


def _is_its_backward(backward: Cut, forward: Cut) -> bool:
    """Whether both are cut alike. A backward's first operand is the gradient of the result."""
    if backward.axis is None or forward.axis is None:
        return False
    return (backward.axis.ins[0], backward.outer) == (forward.axis.outs[0], forward.outer)


def _holds(buffer: Buffer, shard: Shard) -> bool:
    """Whether the whole storage has that shard, and not only the part that some view shows."""
    return buffer.nbytes % shard.period == 0 and shard.inner % buffer.layout.dtype.itemsize == 0
