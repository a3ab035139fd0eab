"""Runs a job in micro-batches, keeping no activations, and ties the result to the graph."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from jupyter_gpu.fitting import engagement, graph, internals, modes, precision, rows
from jupyter_gpu.fitting.errors import CannotSplit, is_oom, refuse
from jupyter_gpu.fitting.job import Extension, Gradients, Job, Piece
from jupyter_gpu.fitting.joining import fingerprint, join
from jupyter_gpu.fitting.rows import Cut

# The ids of the only leaves that the running backward asks for, if it names any.
wanted: set[int] | None = None


@dataclass
class Pass:
    """What the first pass over a job leaves for its backward."""

    job: Job
    leaves: dict[int, Tensor] = field(default_factory=dict)
    reached: set[int] = field(default_factory=set)  # inputs that the outputs depend on
    trained: set[int] = field(default_factory=set)  # outputs that need a gradient
    marks: dict[int, list[Tensor]] = field(default_factory=dict)
    early: tuple[int, Tensor, dict[int, Tensor]] | None = None  # output, seed and gradients
    nodes: int = -1  # of a graph that was seen to reach every weight and nothing else
    fragile: bool = False  # float16 is involved, so the size of the seed matters

    def sources(self) -> dict[int, Tensor]:
        return {index: self.job.inputs[index] for index in sorted(self.reached)} | self.leaves

    def tie(self, values: dict[int, Tensor]) -> dict[int, Tensor]:
        """The values of some outputs, with a gradient that leads back through the job."""
        tied = {index: value for index, value in values.items() if index in self.trained}
        if not tied:
            return values
        with modes.inference(False), modes.grad(True):
            results = _Replay.apply((self, tied), *self.sources().values())
        return values | dict(zip(tied, results, strict=True))


def forward(
    job: Job, on_host: Collection[int] = (), early: tuple[int, Tensor | float] | None = None
) -> tuple[Pass, dict[int, Tensor]]:
    """With `early`, also takes the gradient of that output, seeded so, while it is at hand."""
    done = Pass(job)
    values: dict[int, Tensor] = {}
    seeds: dict[int, Tensor] = {}
    with Gradients(job) as gradients:
        for cut in job.cuts:
            piece = job.piece(cut)
            leaves = _survey(done, piece)
            with modes.grad(False):
                for index in range(len(piece.outputs)):
                    join(job, values, index, piece.outputs[index], cut, index in on_host)
                    if index in done.trained:
                        mark = fingerprint(piece.outputs[index], job.rules[index], cut)
                        done.marks.setdefault(index, []).append(mark)
            if early and (total := early[0] % len(piece.outputs)) in done.trained:
                seeds = seeds or {total: torch.ones_like(values[total]).mul_(early[1])}
                gradients.add(piece, cut, seeds, leaves)
            elif job.keeps_tail and cut == job.cuts[-1]:
                job.tail = piece
            del piece
    for index, seed in seeds.items():
        done.early = index, seed, gradients.sums
    return done, values


def _survey(done: Pass, piece: Piece) -> list[Tensor]:
    done.trained.update(i for i, output in enumerate(piece.outputs) if output.requires_grad)
    if piece.nodes == done.nodes:  # the same graph again, so the walk is saved
        return list(done.leaves.values())
    positions = {id(leaf): index for index, leaf in enumerate(piece.inputs)}
    leaves = []
    for leaf in graph.leaves_of(piece.outputs, piece.since):
        if id(leaf) in positions:
            done.reached.add(positions[id(leaf)])
        elif done.job.lasting is None or id(leaf) in done.job.lasting:
            done.leaves[id(leaf)] = leaf
            leaves.append(leaf)
    inputs = [i for i, x in enumerate(piece.inputs) if getattr(x, "requires_grad", False)]
    trained = {id(weight) for weight in done.job.weights if weight.requires_grad}
    if trained == done.leaves.keys() and done.reached.issuperset(inputs):
        done.nodes = piece.nodes
    return leaves


def _verify(done: Pass, marks: dict[int, list[Tensor]]) -> None:
    job = done.job
    for index, again in marks.items():
        then, now = torch.cat(done.marks[index]), torch.cat(again)
        if job.rules[index] == "total":
            then, now = then.sum(), now.sum()
        elif job.rules[index] == "same":
            then, now = then[0], now[0]
        allowed = precision.tolerance(max(job.eps, torch.finfo(now.dtype).eps))
        if precision.distance(now, then) > allowed:
            raise refuse(
                None,
                f"{job.name} gave another result when it was run again for the backward. Its "
                "forward draws from a generator of its own, or reads something that has changed "
                "since. Draw with torch, or keep the generator as an attribute of the model.",
            )


def _replay(done: Pass, seeds: dict[int, Tensor], leaves: list[Tensor]) -> dict[int, Tensor]:
    job = done.job
    marks: dict[int, list[Tensor]] = {index: [] for index in seeds}
    with engagement.engaged(), Gradients(job) as gradients:
        kept = _use_tail(job, gradients, seeds, leaves)
        with job.aside():
            for cut in job.cuts[: -1 if kept else None]:
                piece = job.piece(cut)
                for index in seeds:
                    marks[index].append(fingerprint(piece.outputs[index], job.rules[index], cut))
                gradients.add(piece, cut, _seeds_for(job, seeds, cut), leaves)
                del piece
    for index in seeds if kept else ():
        marks[index].append(done.marks[index][-1])
    _verify(done, marks)
    return gradients.sums


def _use_tail(
    job: Job, gradients: Gradients, seeds: dict[int, Tensor], leaves: list[Tensor]
) -> bool:
    """Outside `job.aside()`, which writes to buffers that the graph may have saved."""
    tail, job.tail = job.tail, None
    if tail:
        gradients.tap(leaves)
        with job.as_it_is():
            gradients.add(tail, job.cuts[-1], _seeds_for(job, seeds, job.cuts[-1]), leaves)
    return tail is not None


def _seeds_for(job: Job, seeds: dict[int, Tensor], cut: Cut) -> dict[int, Tensor]:
    return {
        index: rows.take(seed, rule, cut) if isinstance(rule := job.rules[index], int) else seed
        for index, seed in seeds.items()
        if cut.start == 0 or job.rules[index] != "same"
    }


def _early_gradients(done: Pass, seeds: dict[int, Tensor]) -> dict[int, Tensor] | None:
    early, done.early = done.early, None
    if early is None or list(seeds) != [early[0]]:
        return None
    index, seed, sums = early
    factor = seeds[index] / seed
    # A mean over no labels has an infinite grad_output. The real backward drops that with the
    # ignored labels, where scaling would turn every zero into NaN.
    if not math.isfinite(size := float(factor)):
        return None
    # A new loss scale, or an overflow, has to show as it would in the plain cell.
    if done.fragile and not (0.51 < size < 1.96 and _finite(sums.values(), factor.device)):
        return None
    for total in sums.values():
        total.mul_(factor.to(total.device))
    return sums


def _finite(gradients: Iterable[Tensor], device: torch.device) -> bool:
    dense = (g.coalesce().values() if g.is_sparse else g for g in gradients)
    return all(torch.stack([g.isfinite().all().to(device) for g in dense]).tolist())


class _Derivative(Extension):
    """The job's backward as a job, so that a second derivative is split like the first."""

    def __init__(self, done: Pass, seeds: dict[int, Tensor], sources: dict[int, Tensor]) -> None:
        job = done.job
        super().__init__(job)
        self._seeded, self._sources, self._leaves = list(seeds), sources, done.leaves
        rules = [job.rules[index] for index in seeds]
        self.inputs = [*job.inputs, *seeds.values()]
        self.axes = [*job.axes, *(rule if isinstance(rule, int) else None for rule in rules)]
        axes = [None if key in done.leaves else job.axes[key] for key in sources]
        self.rules = ["total" if axis is None else axis for axis in axes]

    def run(self, inputs: list[Any], cut: Cut) -> list[Tensor]:
        count = len(self.base.inputs)
        outputs = self.base.run(inputs[:count], cut)
        pairs = [
            (outputs[index], seed)
            for index, seed in zip(self._seeded, inputs[count:], strict=True)
            if outputs[index].requires_grad and (cut.start == 0 or self.base.rules[index] != "same")
        ]
        sources = [self._leaves[k] if k in self._leaves else inputs[k] for k in self._sources]
        with graph.Sinks(lambda *_: None) as muted, modes.grad(True):
            muted.tap(self._leaves.values())
            return list(
                torch.autograd.grad(
                    [output for output, _ in pairs],
                    sources,
                    [seed for _, seed in pairs],
                    create_graph=True,
                    materialize_grads=True,
                )
            )


def _differentiable(
    done: Pass, seeds: dict[int, Tensor], sources: dict[int, Tensor]
) -> dict[int, Tensor]:
    job = _Derivative(done, seeds, sources)
    with engagement.engaged(), job.aside():
        second, values = forward(job)
    return dict(zip(sources, second.tie(values).values(), strict=True))


def _persist(job: Job, attempt: Callable[[], dict[int, Tensor]]) -> dict[int, Tensor]:
    while True:
        try:
            return attempt()
        except CannotSplit as reason:
            why = f"{job.name} could not be run again for the backward, since {reason}."
            raise refuse(None, why) from None
        except RuntimeError as error:
            if not (is_oom(error) and job.recover(error)):
                raise


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, payload: tuple[Pass, dict[int, Tensor]], *_: Tensor) -> Any:
        done, values = payload
        ctx.done, ctx.indices, ctx.count = done, list(values), len(done.sources())
        ctx.forget_gradients = functools.partial(_forget, done)
        ctx.set_materialize_grads(False)
        return tuple(value.data for value in values.values())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        seeds = {i: g for i, g in zip(ctx.indices, gradients, strict=True) if g is not None}
        if not seeds:
            return (None,) * (1 + ctx.count)
        done: Pass | None = ctx.done
        if done is None:
            raise RuntimeError("Trying to backward through the graph a second time.")
        done.job.differentiated(seeds)
        sources = {
            key: source
            for key, source in done.sources().items()
            if source.requires_grad and (wanted is None or source.grad_fn or id(source) in wanted)
        }
        if torch.is_grad_enabled():
            done.job.drop_tail()
            sums = _persist(done.job, lambda: _differentiable(done, seeds, sources))
        else:
            leaves = [source for key, source in sources.items() if key in done.leaves]
            sums = _early_gradients(done, seeds) or _persist(
                done.job, lambda: _replay(done, seeds, leaves)
            )
        if not internals.backward_keeps_graph():
            ctx.done = ctx.forget_gradients = None
        return None, *(sums.pop(key, None) for key in done.sources())


def _forget(done: Pass, freed: graph.Freed) -> None:
    for gradient in done.early[2].values() if done.early else ():
        freed.note(gradient)
    done.early = None
    done.job.drop_tail(for_good=True)
