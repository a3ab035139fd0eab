"""A computation that can be done on any cut of a batch, and the sum of its cuts' gradients."""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jupyter_gpu.fitting import graph, internals, rows
from jupyter_gpu.fitting.probe import Rule
from jupyter_gpu.fitting.rows import Cut


class Piece(NamedTuple):
    inputs: list[Any]
    outputs: list[Tensor]
    since: int
    nodes: int  # how many its graph has


class Job:
    """A function of `inputs` that can be computed on any cut of their rows."""

    inputs: list[Any]
    axes: list[int | None]
    rules: list[Rule]
    cuts: list[Cut]
    eps: float
    name: str
    weights: Sequence[Tensor] = ()  # every leaf that it is expected to use

    lasting: Collection[int] | None = None  # the ids of the only leaves that outlive a cut
    keeps_tail = False
    tail: Piece | None = None  # the last cut of the first pass, with its graph

    @functools.cached_property
    def trained(self) -> list[bool]:
        """Which inputs needed a gradient when the job first ran."""
        return [getattr(leaf, "requires_grad", False) for leaf in self.inputs]

    def run(self, inputs: list[Any], cut: Cut) -> list[Tensor]:
        raise NotImplementedError

    def aside(self) -> AbstractContextManager[Any]:
        """The surroundings for running it again later. Refuses if those are gone."""
        raise NotImplementedError

    def recover(self, error: BaseException) -> bool:
        """After an OOM in a replay: arranges for another try that needs less, if it can."""
        raise NotImplementedError

    def as_it_is(self) -> AbstractContextManager[Any]:
        """The surroundings for the tail's backward, which leaves no more trace than a replay."""
        raise NotImplementedError

    def drop_tail(self, for_good: bool = False) -> bool:
        tail, self.tail = self.tail, None
        return tail is not None

    def differentiated(self, seeds: dict[int, Tensor]) -> None:
        """Tells which outputs a backward started from."""

    def piece(self, cut: Cut) -> Piece:
        since = internals.next_sequence_number()
        inputs = []
        for whole, axis, trained in zip(self.inputs, self.axes, self.trained, strict=True):
            if isinstance(whole, Tensor):
                part = rows.take(whole.detach(), axis, cut)
                part = part.contiguous() if axis and whole.is_contiguous() else part
                inputs.append(part.detach().requires_grad_(trained))
            else:
                inputs.append(rows.take(whole, axis, cut))
        outputs = self.run(inputs, cut)
        return Piece(inputs, outputs, since, internals.next_sequence_number() - since)


class Extension(Job):
    """A job that runs another one and goes on from its outputs."""

    def __init__(self, base: Job) -> None:
        self.base, self.eps, self.name = base, base.eps, base.name
        self.inputs, self.axes = base.inputs, base.axes
        self.weights, self.lasting = base.weights, base.lasting

    @property
    def cuts(self) -> list[Cut]:  # type: ignore[override]
        return self.base.cuts

    def aside(self) -> AbstractContextManager[Any]:
        return self.base.aside()

    def recover(self, error: BaseException) -> bool:
        return self.base.recover(error)


class Gradients(graph.Sinks):
    """Adds up the gradients of the cuts: of the job's inputs by position, of leaves by id."""

    def __init__(self, job: Job) -> None:
        self.sums: dict[int, Tensor] = {}
        super().__init__(functools.partial(_add_to_leaf, self.sums))
        self._job = job

    def add(self, piece: Piece, cut: Cut, seeds: dict[int, Tensor], leaves: list[Tensor]) -> None:
        seeds = {i: seed for i, seed in seeds.items() if piece.outputs[i].requires_grad}
        outputs = [piece.outputs[index] for index in seeds]
        piece.outputs.clear()  # the others may be large, and the backward does not need them
        positions = [i for i, x in enumerate(piece.inputs) if getattr(x, "requires_grad", False)]
        inputs = [piece.inputs[index] for index in positions]
        found = self.backward(outputs, list(seeds.values()), inputs, leaves)
        for index, gradient in zip(positions, found, strict=True):
            if gradient is not None:
                if index not in self.sums:
                    self.sums[index] = torch.zeros_like(self._job.inputs[index])
                rows.take(self.sums[index], self._job.axes[index], cut).add_(gradient)


def _add_to_leaf(sums: dict[int, Tensor], leaf: Tensor, gradient: Tensor) -> None:
    known = sums.get(id(leaf))
    if known is None:
        sparse = gradient.layout is not torch.strided
        sums[id(leaf)] = gradient.clone() if sparse else torch.empty_like(leaf).copy_(gradient)
    elif known.layout is torch.strided:
        known.add_(gradient)
    else:
        sums[id(leaf)] = gradient + known
