"""A computation that can be done on any chunk of a batch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from jupyter_gpu.fitting import batching
from jupyter_gpu.fitting.batching import Chunk, InDim, OutDim
from jupyter_gpu.fitting.utils import internals
from jupyter_gpu.patching import Replaced

_T = TypeVar("_T")


class ChunkRun(NamedTuple):
    """One micro-batch's forward, with its graph."""

    inputs: list[Any]
    outputs: list[Tensor]
    since: int
    nodes: int  # how many its graph has


@dataclass
class WantedLeaves:
    """The only leaves that the running backward asks for, if it names any."""

    ids: set[int] | None = None

    def only(self, inputs: Sequence[Any]) -> Replaced:
        known = inputs and all(isinstance(tensor, Tensor) for tensor in inputs)
        return Replaced([(vars(self), "ids", set(map(id, inputs)) if known else None)])


class Job:
    """A function of `inputs` that can be computed on any chunk of their samples."""

    inputs: list[Any]
    dims: list[InDim]
    out_dims: list[OutDim]
    chunks: list[Chunk]
    eps: float
    name: str
    wanted: WantedLeaves
    weights: Sequence[Tensor] = ()  # every leaf that it is expected to use

    lasting: Collection[int] | None = None  # the ids of the only leaves that outlive a micro-batch
    spare = 0.0  # bytes that the gradients of a micro-batch may pile up to
    keeps_last = False
    last: ChunkRun | None = None  # the last micro-batch of the first pass, with its graph

    @functools.cached_property
    def trained(self) -> list[bool]:
        """Which inputs needed a gradient when the job first ran."""
        return [getattr(leaf, "requires_grad", False) for leaf in self.inputs]

    def run(self, inputs: list[Any], chunk: Chunk) -> list[Tensor]:
        raise NotImplementedError

    def aside(self) -> AbstractContextManager[Any]:
        """The surroundings for running it again later. Refuses if those are gone."""
        raise NotImplementedError

    def persist(self, attempt: Callable[[], _T]) -> _T:
        """Runs a replay, and gets it past an OOM if it can."""
        raise NotImplementedError

    def as_it_is(self) -> AbstractContextManager[Any]:
        """For the kept micro-batch's backward, which must leave no more trace than a replay."""
        raise NotImplementedError

    def drop_last(self, for_good: bool = False) -> bool:
        last, self.last = self.last, None
        return last is not None

    def differentiated(self, grad_outputs: dict[int, Tensor]) -> None:
        """Tells which outputs a backward started from."""

    def on_chunk(self, chunk: Chunk) -> ChunkRun:
        since = internals.next_sequence_number()
        inputs = batching.inputs_of(self.inputs, self.dims, chunk, self.trained)
        outputs = self.run(inputs, chunk)
        return ChunkRun(inputs, outputs, since, internals.next_sequence_number() - since)


class Extension(Job):
    """A job that runs another one and goes on from its outputs."""

    def __init__(self, base: Job) -> None:
        self.base, self.eps, self.name = base, base.eps, base.name
        self.inputs, self.dims = base.inputs, base.dims
        self.weights, self.lasting, self.wanted = base.weights, base.lasting, base.wanted
        self.spare = base.spare

    @property
    def chunks(self) -> list[Chunk]:  # type: ignore[override]
        return self.base.chunks

    def aside(self) -> AbstractContextManager[Any]:
        return self.base.aside()

    def persist(self, attempt: Callable[[], _T]) -> _T:
        return self.base.persist(attempt)
