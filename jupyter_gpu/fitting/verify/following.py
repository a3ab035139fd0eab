"""Follows the samples of the inputs through a trace, from one operator's axis to the next."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch

from jupyter_gpu.fitting.batching import InDim, InDims, Ragged, Span
from jupyter_gpu.fitting.operators import BATCHNORM, PRIVATE, SUMMED, Axis, axes
from jupyter_gpu.fitting.utils.errors import CannotSplit
from jupyter_gpu.fitting.verify.entries import Entries
from jupyter_gpu.fitting.verify.reads import Read
from jupyter_gpu.fitting.verify.record import GRAD_INPUT, GRAD_OUTPUT, LOSS, READ, Node, Root, Value
from jupyter_gpu.fitting.verify.shards import Kind, Shard, Sharding, Sizes, along, through_view
from jupyter_gpu.fitting.verify.trace import Trace

Shapes = tuple[tuple[int, ...], ...]
Dims = tuple[int | None, ...]  # for each operand, the dimension that grows with the batch

MIXES = "it may mix the samples of a batch"
_SHARED = Sharding(Kind.SHARED)
_PLAIN = Kind.SHARED, Kind.NOISE, Kind.COUNTER
_LINEAR = frozenset(["clone", "_to_copy", "neg", "sum", "mean", "mul", "mm", "bmm", "div"])
_COPYING = frozenset(
    ["clone", "_to_copy", "cat", "stack", "flip", "repeat", "index_select", "index"]
)
_COMBINED: dict[Kind, Any] = {Kind.ANY: max, Kind.ALL: min, Kind.PACKING: max}
_OPPOSITE = {Kind.ANY: Kind.ALL, Kind.ALL: Kind.ANY}


class Following:
    """Raises CannotSplit at the first node that does not keep the samples apart."""

    def __init__(self, trace: Trace, in_dims: InDims, samples: int) -> None:
        self.samples, self.position = samples, 0
        self.reads: list[Read] = []
        self.sizes = Sizes(samples, dict(in_dims.layout.sizes) if in_dims.layout else {})
        # By digest: each shape that such a node's operands have, how they may be smaller, and
        # whether that is by any amount.
        self.forms: dict[int, list[tuple[Shapes, list[Dims], bool]]] = defaultdict(list)
        self.growing: set[Root] = set()
        self.batchnorm: list[Root] = []  # the running means that it advances
        self.uses_batchnorm = False
        self.draws: set[bool] = set()  # for each draw, whether it is one number on the host
        self.draws_on_host = False
        self._nodes, self._entries, self._is_ragged = trace.nodes, Entries(self.sizes), False
        self._roots: dict[Root, Sharding] = {
            value.root: _of_an_input(dim)
            for value, dim in zip(trace.inputs, in_dims.dims, strict=True)
            if value and dim is not None
        }

    def run(self) -> Following:
        for self.position, node in enumerate(self._nodes):  # noqa: B020
            allowed = self._follow(node)
            self._entries.writes.update(value.root for value in node.written)
            if node.digest is not None and not node.is_hidden:
                self.forms[node.digest].append((shapes_of(node), allowed, self._is_ragged))
        return self

    def without_the_trace(self) -> Following:
        """All that `allows` needs, for a proof to keep."""
        self._nodes, self._roots, self.growing, self.batchnorm = [], {}, set(), []
        self._entries = Entries(self.sizes)
        return self

    def of(self, value: Value) -> Sharding:
        found = self._derived(value, self._roots.get(value.root, _SHARED))
        if found is None:
            raise CannotSplit(f"{MIXES} ({value.step or 'an alias'} across them)")
        return found

    def _derived(self, value: Value, root: Sharding) -> Sharding | None:
        if value is value.root.first:
            return root
        if value.parent is None:
            return None if root.kind is Kind.SAMPLES else Sharding(root.kind)
        parent = self._derived(value.parent, root)
        return parent and through_view(parent, value, self.sizes)

    def _follow(self, node: Node) -> list[Dims]:
        """Returns the ways in which a micro-batch's operands may be smaller."""
        use = node.use
        if node.is_hidden:
            grows = not use.operands or any(self._grows(value.root) for _, value in use.operands)
            for value in use.results:
                if value.root.is_made and value.root not in self._roots and not node.is_view:
                    self._set(value, Sharding(Kind.LOSS), grows=grows and bool(value.shape))
            return []
        if node.digest is None and node.is_view:
            return []
        given = [self.of(value) for _, value in use.operands]
        kinds = {sharding.kind for sharding in given}
        self._is_ragged = any(sharding.is_ragged for sharding in given)
        if node.is_view:
            for value in use.results:
                self.of(value)
            kept = [s for s in given[0].shards if self._survives(s, given[0].kind, use.results[0])]
            return [(shard.dim,) for shard in kept]
        if moved := self._entries.follow(use, given):
            for value, sharding in zip(use.results, moved.results, strict=True):
                self._set(value, sharding)
            self._note_draw(node, shared=False)
            self._is_ragged |= any(sharding.is_ragged for sharding in moved.results)
            return [tuple(moved.dims.get(name) if x.shape else None for name, x in use.operands)]
        if use.name != READ and any(sharding.points_to for sharding in given):
            return self._on_positions(node, given)
        if use.name in (READ, LOSS, GRAD_OUTPUT, GRAD_INPUT):
            return self._event(node, given)
        if not kinds <= {*_PLAIN, Kind.SAMPLES}:
            return self._on_figures(node, given)
        asks = use.name in ("any", "all") and torch.Size(use.results[0].shape).numel() == 1
        if asks and not kinds & {Kind.NOISE, Kind.COUNTER}:
            kind = Kind[use.name.upper()] if Kind.SAMPLES in kinds else Kind.SHARED
            self._set(use.results[0], Sharding(kind))
            return [(shard.dim,) for shard in given[0].shards]
        if Kind.SAMPLES in kinds:
            return self._on_samples(node, given)
        return self._without_samples(node, given)

    def _grows(self, root: Root) -> bool:
        return root in self.growing or self._roots.get(root, _SHARED).kind is Kind.SAMPLES

    def _on_positions(self, node: Node, given: list[Sharding]) -> list[Dims]:
        """A micro-batch counts them from its own first entry, so they are not numbers."""
        name = node.use.name
        is_data = [key in ("self", "tensors", "other") for key, _ in node.use.operands]
        targets = {
            s.points_to for s, data in zip(given, is_data, strict=True) if data or s.points_to
        }
        compares = name in ("eq", "ne") and len(given) == 2
        usable = all(s.kind in (*_PLAIN, Kind.SAMPLES) for s in given) and given[0].points_to
        if len(targets) > 1 or not usable or not (compares or name in _COPYING):
            raise CannotSplit(f"{MIXES} (in {name}, on positions in the batch)")
        return self._on_samples(node, given, None if compares else targets.pop())

    def _survives(self, shard: Shard, kind: Kind, view: Value) -> bool:
        moved = through_view(Sharding(kind, frozenset([shard])), view, self.sizes)
        return bool(moved and moved.shards)

    def _lies_along(self, axis: Axis, span: Span, given: list[Sharding]) -> bool:
        for index, (dim, sharding) in enumerate(zip(axis.ins, given, strict=True)):
            if dim is None:
                if sharding.kind in (Kind.SAMPLES, Kind.NOISE):  # a draw for all would differ too
                    return False
            elif Shard(dim, span) not in sharding.shards or (sharding.kind is Kind.COUNTER) != (
                index == axis.counter
            ):
                return False
        return True

    def _on_samples(
        self, node: Node, given: list[Sharding], points_to: Span | None = None
    ) -> list[Dims]:
        use, known = node.use, axes(node.use)
        if known is None:
            raise CannotSplit(f"there is no rule for its operator {use.name}")
        (shard,) = next(sharding.shards for sharding in given if sharding.kind is Kind.SAMPLES)
        axis = next((axis for axis in known if self._lies_along(axis, shard.span, given)), None)
        if axis is None:
            raise CannotSplit(f"{MIXES} (in {use.name})")
        for value, dim in zip(use.results, axis.outs, strict=True):
            kind = {SUMMED: Kind.SUM, PRIVATE: Kind.PRIVATE}.get(dim, Kind.SAMPLES)
            shards = [Shard(dim, shard.span)] if dim >= 0 else []
            self._set(
                value,
                Sharding(kind, frozenset(shards), points_to),
                grows=dim >= 0 or "rnn" in use.name,
            )
        if use.name in BATCHNORM and use.given["training"]:
            self.uses_batchnorm = True
            self.batchnorm += [v.root for name, v in use.operands if name == "running_mean"]
        self._note_draw(node, shared=False)
        return [axis.ins]

    def _note_draw(self, node: Node, shared: bool) -> None:
        if node.draws:
            self.draws.add(shared)
            self.draws_on_host |= not shared and node.use.results[0].root.device == _CPU

    def _without_samples(self, node: Node, given: list[Sharding]) -> list[Dims]:
        use, kinds = node.use, {sharding.kind for sharding in given}
        first = use.results[0] if use.results else None
        counts = use.name == "arange" and not use.given.get("start")
        counted = self.sizes.counted(0, first.shape[0]) if first and counts else ()
        if first and counted and use.given.get("step", 1) == 1:
            self._set(first, Sharding(Kind.COUNTER, frozenset(counted)))
            return []
        copies = use.name in ("_to_copy", "clone")
        if first and use.name == "repeat" and len(first.shape) == len(use.given["self"].shape):
            copies = all(use.given["repeats"][shard.dim] == 1 for shard in given[0].shards)
        if first and copies and kinds == {Kind.COUNTER}:
            self._set(first, given[0])
            return [(shard.dim,) for shard in given[0].shards]
        shared = bool(first and not first.shape and first.root.device == _CPU)
        self._note_draw(node, shared)
        kind = Kind.NOISE if (node.draws and not shared) or Kind.NOISE in kinds else Kind.SHARED
        found: list[set[Shard]] = [set() for _ in use.results]
        allowed = []
        for axis in axes(use) or ():
            if not first or axis.outs[0] < 0 or axis.counter is not None:
                continue
            spans = {s.span for s in self.sizes.possible(0, first.shape[axis.outs[0]])}
            spans |= {shard.span for sharding in given for shard in sharding.shards}
            for span in spans:
                if self.sizes.fits(first.shape[axis.outs[0]], span) and self._lies_along(
                    axis, span, given
                ):
                    allowed.append(axis.ins)
                    for shards, dim in zip(found, axis.outs, strict=True):
                        shards.update([Shard(dim, span)] if dim >= 0 else [])
        for value, shards in zip(use.results, found, strict=True):
            self._set(value, Sharding(kind, frozenset(shards)))
        return allowed

    def _on_figures(self, node: Node, given: list[Sharding]) -> list[Dims]:
        """An operand is a figure for the whole batch, of which a micro-batch has only its part."""
        name, kinds = node.use.name, [sharding.kind for sharding in given]
        others = set(kinds) - {Kind.SHARED}
        kind = others.pop() if len(others) == 1 else None
        if kind in _OPPOSITE and name in ("logical_not", "bitwise_not"):
            kind = _OPPOSITE[kind]
        elif kind is Kind.SUM:
            adds = name in ("add", "sub") and kinds == [Kind.SUM, Kind.SUM]
            scales = name in _LINEAR and kinds.count(Kind.SUM) == 1
            scales = scales and (name != "div" or kinds[0] is Kind.SUM)
            kind = kind if node.in_backward and (adds or scales) else None
        elif kind is not Kind.LOSS and name not in ("clone", "_to_copy"):
            kind = None
        if kind is None or node.draws:
            raise CannotSplit(f"{MIXES} (in {name}, on a figure for all of them)")
        for value in node.use.results:
            self._set(value, Sharding(kind))
        return []

    def _event(self, node: Node, given: list[Sharding]) -> list[Dims]:
        use, kinds = node.use, {sharding.kind for sharding in given}
        dims = tuple(
            min(x.dim for x in s.shards)
            if s.kind in (Kind.SAMPLES, Kind.PACKING) and s.shards
            else None
            for s in given
        )
        if use.name == LOSS:
            return self._loss(node, given)
        if use.name == GRAD_OUTPUT:  # each micro-batch gives a part of a shared tensor's gradient
            shared = Kind.SAMPLES not in kinds
            self._set(use.results[0], Sharding(Kind.SUM) if shared else given[0])
        elif use.name == GRAD_INPUT:
            if given[1] != (given[0] if given[0].kind is Kind.SAMPLES else Sharding(Kind.SUM)):
                raise CannotSplit("the backward of its custom Function mixes the samples")
        else:
            forced = use.given["forced"] and not node.in_backward
            free = {*_COMBINED} if forced else {Kind.LAST}
            if not (kinds <= {Kind.SHARED, Kind.COUNTER} or kinds <= free):
                raise CannotSplit("its forward takes a decision for the whole batch")
            if forced:
                self.reads.append(Read(use.given["answer"], _COMBINED.get(given[0].kind)))
        return [dims]

    def _loss(self, node: Node, given: list[Sharding]) -> list[Dims]:
        use = node.use
        scores, by_class = use.operands[0][1], use.given["by_class"]
        if given[0].kind is not Kind.SAMPLES:
            raise CannotSplit("its forward computes a loss that is not one of the samples")
        (shard,) = given[0].shards
        ins: list[int | None] = []
        for name, value in use.operands:
            dim: int | None = shard.dim - len(scores.shape) + len(value.shape)
            if name == "shared":
                dim = None
            elif by_class and name != "input":
                same = len(value.shape) == len(scores.shape)
                dim = None if name == "weight" else shard.dim if same else max(0, shard.dim - 1)
            elif dim is not None and (dim < 0 or value.shape[dim] == 1):
                dim = None
            ins.append(dim)
        across = by_class and shard.dim == min(1, len(scores.shape) - 1)
        if across or not self._lies_along(Axis(tuple(ins), ()), shard.span, given):
            raise CannotSplit(f"{MIXES} (in its loss)")
        if any(sharding.kind not in (*_PLAIN, Kind.SAMPLES) for sharding in given):
            raise CannotSplit(f"{MIXES} (in its loss)")
        return [tuple(ins)]

    def _set(self, value: Value, sharding: Sharding, grows: bool | None = None) -> None:
        """A write to a view says what all of its storage holds."""
        root = value.root
        if sharding.shards if grows is None else grows:
            self.growing.add(root)
        if not root.is_made and sharding.kind is not Kind.SHARED:
            raise CannotSplit("its forward updates a buffer from the batch")
        if value is root.first:
            self._roots[root] = sharding if root.is_made else _SHARED
            return
        assert root.first
        before = self._roots.get(root, _SHARED)
        if before.points_to or sharding.points_to:
            raise CannotSplit(f"{MIXES} (in a write to positions in the batch)")
        if sharding.kind is Kind.LOSS and before.kind is Kind.LOSS:
            return
        kept = [
            shard
            for shard in before.shards
            if (view := self._derived(value, Sharding(Kind.SAMPLES, frozenset([shard]))))
            if view.shards <= sharding.shards
        ]
        kinds = {before.kind, sharding.kind}
        if Kind.SAMPLES in kinds and kept and kinds <= {Kind.SAMPLES, Kind.SHARED, Kind.NOISE}:
            self._roots[root] = Sharding(Kind.SAMPLES, frozenset(sorted(kept, key=str)[:1]))
        elif kinds <= set(_PLAIN):
            kind = Kind.NOISE if Kind.NOISE in kinds else Kind.SHARED
            self._roots[root] = Sharding(kind, frozenset(() if Kind.COUNTER in kinds else kept))
        else:
            raise CannotSplit(f"{MIXES} (in a write to a part of a tensor)")

    def allows(self, node: Node, size: int) -> bool:
        """Whether a micro-batch of that size has rightly run this node."""
        shapes = shapes_of(node)
        return any(
            shapes == whole
            or any(self.agree(shapes, whole, dims, size, is_ragged) for dims in allowed)
            for whole, allowed, is_ragged in self.forms.get(node.digest or 0, ())
        )

    def agree(self, shapes: Shapes, whole: Shapes, dims: Dims, size: int, is_ragged: bool) -> bool:
        """Whether the shapes are the whole batch's, but for those dimensions."""
        return list(map(len, shapes)) == list(map(len, whole)) and all(
            own == known if i != dim else is_ragged or own == known // self.samples * size
            for shape, then, dim in zip(shapes, whole, dims, strict=True)
            for i, (own, known) in enumerate(zip(shape, then, strict=True))
        )


def _of_an_input(dim: InDim) -> Sharding:
    if not isinstance(dim, Ragged):
        return along(dim or 0, 1)
    kind = Kind.PACKING if dim.packs else Kind.SAMPLES
    return along(dim.dim, dim.entries, dim.points_to)._replace(kind=kind)


_CPU = torch.device("cpu")


def shapes_of(node: Node) -> Shapes:
    return tuple(value.shape for _, value in node.use.operands)
