"""Runs a job in micro-batches, keeping no activations, and ties the result to the graph."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from jupyter_gpu.fitting import batching
from jupyter_gpu.fitting.batching import Chunk, Ragged, fingerprint
from jupyter_gpu.fitting.microbatch.gradients import Gradients, scaled
from jupyter_gpu.fitting.microbatch.job import ChunkRun, Extension, Job
from jupyter_gpu.fitting.microbatch.joining import join
from jupyter_gpu.fitting.utils import graph, internals, modes, subclasses, tolerances
from jupyter_gpu.fitting.utils.errors import CannotSplit, mark_unrecoverable
from jupyter_gpu.fitting.utils.interception import interception_disabled
from jupyter_gpu.fitting.verify import Outdated


@dataclass
class Pass:
    """What the first pass over a job leaves for its backward."""

    job: Job
    leaves: dict[int, Tensor] = field(default_factory=dict)
    reached: set[int] = field(default_factory=set)  # inputs that the outputs depend on
    trained: set[int] = field(default_factory=set)  # outputs that need a gradient
    marks: dict[int, list[Tensor]] = field(default_factory=dict)
    early: tuple[int, Tensor, dict[int, Tensor]] | None = None  # output, grad_output, gradients
    nodes: int = -1  # of a graph that was seen to reach every weight and nothing else
    fragile: bool = False  # float16 is involved, so the size of grad_output matters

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
    """With `early`, also backpropagates that grad_output from that output, in this pass."""
    done = Pass(job)
    values: dict[int, Tensor] = {}
    grad_outputs: dict[int, Tensor] = {}
    with Gradients(job) as gradients:
        for chunk in job.chunks:
            ran = job.on_chunk(chunk)
            leaves = _survey(done, ran)
            with modes.grad(False):
                for index in range(len(ran.outputs)):
                    join(job, values, index, ran.outputs[index], chunk, index in on_host)
                    if index in done.trained:
                        mark = fingerprint(ran.outputs[index], job.out_dims[index], chunk)
                        done.marks.setdefault(index, []).append(mark)
            if early and (total := early[0] % len(ran.outputs)) in done.trained:
                grad_outputs = grad_outputs or {
                    total: torch.ones_like(values[total]).mul_(early[1])
                }
                gradients.add(ran, chunk, grad_outputs, leaves)
            elif job.keeps_last and chunk == job.chunks[-1]:
                job.last = ran
            del ran
    for index, grad_output in grad_outputs.items():
        done.early = index, grad_output, gradients.sums
    return done, values


def _survey(done: Pass, ran: ChunkRun) -> list[Tensor]:
    done.trained.update(i for i, output in enumerate(ran.outputs) if output.requires_grad)
    if ran.nodes == done.nodes:  # the same graph again, so the walk is saved
        return list(done.leaves.values())
    positions = {id(leaf): index for index, leaf in enumerate(ran.inputs)}
    leaves = []
    for leaf in graph.leaves_of(ran.outputs, ran.since):
        if id(leaf) in positions:
            done.reached.add(positions[id(leaf)])
        elif done.job.lasting is None or id(leaf) in done.job.lasting:
            done.leaves[id(leaf)] = leaf
            leaves.append(leaf)
    inputs = [i for i, x in enumerate(ran.inputs) if getattr(x, "requires_grad", False)]
    trained = {id(weight) for weight in done.job.weights if weight.requires_grad}
    if trained == done.leaves.keys() and done.reached.issuperset(inputs):
        done.nodes = ran.nodes
    return leaves


def _verify(done: Pass, marks: dict[int, list[Tensor]]) -> None:
    job = done.job
    pairs = []
    for index, again in marks.items():
        pair = torch.stack([torch.cat(done.marks[index]), torch.cat(again)])
        if job.out_dims[index] == "total":
            pair = pair.sum((1, 2))
        pairs.append(pair[:, 0] if job.out_dims[index] == "same" else pair)
    flat = torch.cat([pair.flatten().to(pairs[0].device) for pair in pairs]).cpu()  # one wait
    for pair, (then, now) in zip(pairs, internals.take_apart(flat, pairs), strict=True):
        if not tolerances.agree(now, then, max(job.eps, torch.finfo(pair.dtype).eps)):
            raise mark_unrecoverable(
                None,
                f"{job.name} gave another result when it was run again for the backward. Its "
                "forward draws from a generator of its own, or reads something that has changed "
                "since. Draw with torch, or keep the generator as an attribute of the model.",
            )


def _replay(done: Pass, grad_outputs: dict[int, Tensor], leaves: list[Tensor]) -> dict[int, Tensor]:
    job = done.job
    marks: dict[int, list[Tensor]] = {index: [] for index in grad_outputs}
    with interception_disabled(), Gradients(job) as gradients:
        kept = _use_last(job, gradients, grad_outputs, leaves)
        with job.aside():
            for chunk in job.chunks[: -1 if kept else None]:
                ran = job.on_chunk(chunk)
                for index in grad_outputs:
                    marks[index].append(fingerprint(ran.outputs[index], job.out_dims[index], chunk))
                gradients.add(ran, chunk, _grad_outputs_for(job, grad_outputs, chunk), leaves)
                del ran
    for index in grad_outputs if kept else ():
        marks[index].append(done.marks[index][-1])
    _verify(done, marks)
    return gradients.sums


def _use_last(
    job: Job, gradients: Gradients, grad_outputs: dict[int, Tensor], leaves: list[Tensor]
) -> bool:
    """Outside `job.aside()`, which writes to buffers that the graph may have saved."""
    last, job.last = job.last, None
    if last:
        gradients.prepare(leaves)
        with job.as_it_is():
            gradients.add(
                last, job.chunks[-1], _grad_outputs_for(job, grad_outputs, job.chunks[-1]), leaves
            )
    return last is not None


def _grad_outputs_for(job: Job, grad_outputs: dict[int, Tensor], chunk: Chunk) -> dict[int, Tensor]:
    return {
        index: batching.take(grad_output, out_dim, chunk)
        if isinstance(out_dim := job.out_dims[index], int | Ragged)
        else grad_output
        for index, grad_output in grad_outputs.items()
        if chunk.start == 0 or job.out_dims[index] != "same"
    }


def _early_gradients(done: Pass, grad_outputs: dict[int, Tensor]) -> dict[int, Tensor] | None:
    early, done.early = done.early, None
    if early is None or list(grad_outputs) != [early[0]]:
        return None
    index, grad_output, sums = early
    return scaled(sums, grad_outputs[index] / grad_output, done.fragile)


class _Derivative(Extension):
    """The job's backward as a job, so that a second derivative is split like the first."""

    def __init__(
        self, done: Pass, grad_outputs: dict[int, Tensor], sources: dict[int, Tensor]
    ) -> None:
        job = done.job
        super().__init__(job)
        self._with_grad, self._sources, self._leaves = list(grad_outputs), sources, done.leaves
        out_dims = [job.out_dims[index] for index in grad_outputs]
        self.inputs = [*job.inputs, *grad_outputs.values()]
        self.dims = [
            *job.dims,
            *(out_dim if isinstance(out_dim, int | Ragged) else None for out_dim in out_dims),
        ]
        dims = [None if key in done.leaves else job.dims[key] for key in sources]
        self.out_dims = ["total" if dim is None else dim for dim in dims]

    def run(self, inputs: list[Any], chunk: Chunk) -> list[Tensor]:
        count = len(self.base.inputs)
        outputs = self.base.run(inputs[:count], chunk)
        pairs = [
            (outputs[index], grad_output)
            for index, grad_output in zip(self._with_grad, inputs[count:], strict=True)
            if outputs[index].requires_grad
            and (chunk.start == 0 or self.base.out_dims[index] != "same")
        ]
        sources = [self._leaves[k] if k in self._leaves else inputs[k] for k in self._sources]
        with graph.Sinks(lambda *_: None) as muted, modes.grad(True):
            muted.tap(self._leaves.values())
            return list(
                torch.autograd.grad(
                    [output for output, _ in pairs],
                    sources,
                    [grad_output for _, grad_output in pairs],
                    create_graph=True,
                    materialize_grads=True,
                )
            )


def _differentiable(
    done: Pass, grad_outputs: dict[int, Tensor], sources: dict[int, Tensor]
) -> dict[int, Tensor]:
    job = _Derivative(done, grad_outputs, sources)
    with interception_disabled(), job.aside():
        second, values = forward(job)
    return dict(zip(sources, second.tie(values).values(), strict=True))


def _persist(job: Job, attempt: Callable[[], dict[int, Tensor]]) -> dict[int, Tensor]:
    try:
        return job.persist(attempt)
    except (CannotSplit, Outdated) as signal:
        since = str(signal) or "it took another branch"
        why = f"{job.name} could not be run again for the backward, since {since}."
        raise mark_unrecoverable(None, why) from None


class _Replay(torch.autograd.Function):
    """The one node that stands for a whole job in the user's graph."""

    @staticmethod
    def forward(ctx: Any, payload: tuple[Pass, dict[int, Tensor]], *_: Tensor) -> Any:
        done, values = payload
        ctx.done, ctx.indices, ctx.count = done, list(values), len(done.sources())
        ctx.forget_gradients = functools.partial(_forget, done)
        ctx.set_materialize_grads(False)
        return tuple(value.data for value in values.values())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        grad_outputs = {
            i: subclasses.bare(g)
            for i, g in zip(ctx.indices, gradients, strict=True)
            if g is not None
        }
        if not grad_outputs:
            return (None,) * (1 + ctx.count)
        done: Pass | None = ctx.done
        if done is None:
            raise RuntimeError("Trying to backward through the graph a second time.")
        done.job.differentiated(grad_outputs)
        wanted = done.job.wanted.ids
        sources = {
            key: source
            for key, source in done.sources().items()
            if source.requires_grad and (wanted is None or source.grad_fn or id(source) in wanted)
        }
        if torch.is_grad_enabled():
            done.job.drop_last()
            sums = _persist(done.job, lambda: _differentiable(done, grad_outputs, sources))
        else:
            leaves = [source for key, source in sources.items() if key in done.leaves]
            sums = _early_gradients(done, grad_outputs) or _persist(
                done.job, lambda: _replay(done, grad_outputs, leaves)
            )
        if not internals.backward_keeps_graph():
            ctx.done = ctx.forget_gradients = None
        return None, *(sums.pop(key, None) for key in done.sources())


def _forget(done: Pass, freed: graph.Freed) -> None:
    for gradient in done.early[2].values() if done.early else ():
        freed.note(gradient)
    done.early = None
    done.job.drop_last(for_good=True)
