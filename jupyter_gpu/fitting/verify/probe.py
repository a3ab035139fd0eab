"""Finds out whether a call's samples can be run apart, along which dimensions, and at what cost."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jupyter_gpu.fitting import batching
from jupyter_gpu.fitting.batching import Chunk, ChunkSpec, Cost, Formula, InDims, OutDim
from jupyter_gpu.fitting.capture import Call, Line
from jupyter_gpu.fitting.utils import pytree, tolerances
from jupyter_gpu.fitting.utils.errors import (
    CannotSplit,
    Reason,
    RunsBackward,
    Why,
    is_oom,
    mark_unrecoverable,
    reason_of,
    why_it_failed,
)
from jupyter_gpu.fitting.verify import reads, trial
from jupyter_gpu.fitting.verify.judge import MIXES, Disagreement, Judge
from jupyter_gpu.fitting.verify.thresholds import Thresholds
from jupyter_gpu.fitting.verify.trial import Trial
from jupyter_gpu.oom import clear_frames

_BACKOFF = 64
_LEAST_GRAD_OUTPUT = 2.0**-18  # float16 ends at 2**-24


@dataclass(frozen=True)
class Proof(ChunkSpec):
    """A Proof, and what the probe that found it has covered."""

    grad_output: float  # a size of grad_output at which a trial's gradients do not overflow
    counts: bool  # whether the forward keeps a count, on which anything may depend
    branches: frozenset[tuple[Line, Hashable]]  # of branches, that the probe has been through
    thresholds: Thresholds | None


class Attempt(NamedTuple):
    """How to probe: the samples in each half, and with a grad_output also the backward."""

    size: int
    grad_output: float
    offload: bool = False


def run_probe(call: Call, known: Proof | None, affordable: Callable[[Cost], int]) -> Proof:
    """Raises CannotSplit. `affordable` tells how many samples fit when no activations are kept."""
    leaves = call.inputs()
    extra = (None,) * (len(leaves) - len(call.leaves))
    candidates = [InDims(in_dims.dims + extra) for in_dims in batching.likely_in_dims(call.leaves)]
    reasons = []
    for in_dims in [known.in_dims] if known else candidates:
        try:
            return _largest_probe(call, in_dims, known, affordable)
        except Exception as error:
            if isinstance(error, RunsBackward) or reason_of(error):
                raise
            if is_oom(error):
                reasons.append(Why(Reason.TOO_LARGE))
            elif isinstance(error, CannotSplit):
                reasons.append(error.why)
            else:
                reasons.append(why_it_failed(error))
            final = is_oom(error) or type(error) is CannotSplit
            clear_frames(error)
        if final:
            break
    raise CannotSplit(reasons[0] if reasons else "its arguments have no batch dimension")


def _largest_probe(
    call: Call, in_dims: InDims, known: Proof | None, affordable: Callable[[Cost], int]
) -> Proof:
    total = in_dims.samples(call.inputs())
    grad_output = call.settings.grad * (known.grad_output if known else 1.0)
    attempts = [Attempt(size, grad_output) for size in (2, 1) if 2 * size < total]
    attempts.append(Attempt(1, grad_output, offload=bool(grad_output)))
    if grad_output and not call.anatomy.is_custom:
        attempts.append(
            Attempt(1, 0.0)
        )  # torch's own layers do not mix samples in the backward alone
    for attempt in attempts[:-1]:
        try:
            return _probe(call, in_dims, attempt, known, affordable)
        except RuntimeError as error:
            if not is_oom(error):
                raise
            clear_frames(error)
    return _probe(call, in_dims, attempts[-1], known, affordable)


def _probe(
    call: Call,
    in_dims: InDims,
    attempt: Attempt,
    known: Proof | None,
    affordable: Callable[[Cost], int],
) -> Proof:
    total = in_dims.samples(call.inputs())
    size, grad_output = attempt.size, attempt.grad_output
    run = functools.partial(trial.run, call, in_dims, offload=attempt.offload)
    indices = [round(i * (total - 1) / (2 * size - 1)) for i in range(2 * size)]
    groups = indices, indices[:size], indices[size:]
    whole, *halves = trials = [run(group, grad_output) for group in groups]
    _check_leaks(call, whole, halves[1])
    if grad_output > _LEAST_GRAD_OUTPUT and any(
        each.overflowed for each in trials
    ):  # as GradScaler does
        return _probe(
            call, in_dims, attempt._replace(grad_output=grad_output / _BACKOFF), known, affordable
        )
    out_dims = _out_dims(whole, halves)
    learnt = in_dims._replace(outputs=tuple(r if isinstance(r, int) else 0 for r in out_dims))
    if _thinned_across_samples(whole, in_dims, learnt):
        return _probe(call, learnt, attempt, known, affordable)
    in_dims = learnt
    check_structure(whole, halves[0], out_dims)
    judge = Judge(whole, lambda: run(indices, grad_output, jitter=True))
    for index, out_dim in enumerate(out_dims):
        if isinstance(out_dim, int):
            judge.values(torch.cat([half.outputs[index] for half in halves], out_dim), index)
    for index in range(len(whole.totals)):
        judge.total(halves[0].totals[index] + halves[1].totals[index], index)
    if not judge.gradients_match(halves, in_dims):
        raise Disagreement(MIXES)
    linear = bool(known and known.linear)
    if grad_output and not known:
        scaled = run(indices[:size], grad_output * (4.0 if whole.trace.float16 else 4096.0))
        if scaled.overflowed:
            scaled = run(indices[:size], grad_output / 4)
        linear = Judge(halves[0], lambda: halves[0]).gradients_match([scaled], in_dims)
    cost = _cost(call, whole, out_dims, total)
    thresholds = None
    if call.anatomy.is_custom:
        thresholds = Thresholds(call, in_dims, size, known.thresholds if known else None)
        _check_many_samples(
            call, in_dims, halves[1], indices[size:], out_dims, judge, affordable(cost)
        )
    return Proof(
        in_dims,
        out_dims,
        len(whole.totals) // 2,
        frozenset(whole.places),
        cost,
        whole.trace.eps,
        whole.batchnorm,
        whole.random,
        whole.trace.float16,
        frozenset(whole.gradients) if whole.makes_leaves else None,
        linear,
        grad_output or 1.0,
        whole.counts,
        reads.branches(whole.path) & reads.branches(halves[0].path),
        thresholds,
    )


def _thinned_across_samples(whole: Trial, assumed: InDims, learnt: InDims) -> bool:
    return any(
        like is not None and like.shape != kept.shape and dim != assumed.output_dim(index)
        for index, (like, kept, dim) in enumerate(
            zip(whole.likes, whole.outputs, learnt.outputs, strict=True)
        )
    )


def _check_leaks(call: Call, first: Trial, last: Trial) -> None:
    if first.trace.survivors() or last.trace.survivors():
        gc.collect()
    if first.trace.survivors():
        raise mark_unrecoverable(
            None,
            f"the forward of {call.name} adds tensors to a list or the like outside the model, "
            "which now holds extra entries. Return them from the forward instead.",
        )
    if last.trace.survivors():
        raise CannotSplit("its forward leaves a tensor outside the model")


def _out_dims(whole: Trial, halves: list[Trial]) -> tuple[OutDim | Formula, ...]:
    for half in halves:
        if not (pytree.same(half.spec, whole.spec) and len(half.totals) == len(whole.totals)):
            raise Disagreement("it returns something besides tensors that depends on the batch")
        for place in half.state.keys() | whole.state.keys():
            if not _alike(half.state.get(place), whole.state.get(place)):
                raise CannotSplit(f"its forward sets {place[1]!r} from the batch")
    out_dims: list[OutDim | Formula] = []
    for index, value in enumerate(whole.outputs):
        parts = [half.outputs[index] for half in halves]
        likes = [each.likes[index] for each in (whole, *halves)]
        if formula := whole.formulas[index]:
            if not all(pytree.same(half.formulas[index], formula) for half in halves):
                raise Disagreement("its loss depends on the number of samples")
            out_dims.append(formula)
        elif (
            len(shapes := [x.shape for x in likes if x is not None]) == 3 and shapes[0] != shapes[1]
        ):
            full, first, second = shapes
            sizes = enumerate(zip(full, first, strict=False))
            dims = [dim for dim, (size, half) in sizes if size != half]
            if len(dims) != 1 or first != second or not (
                len(full) == len(first)
                and full[dims[0]] == 2 * first[dims[0]]
                and full[dims[0]] % whole.samples == 0
            ):  # fmt: skip
                raise Disagreement("its output does not have a fixed part for each sample")
            out_dims.append(dims[0])
        elif whole.origins[index].samples or not all(_alike(part, value) for part in parts):
            raise Disagreement("it returns a figure for the whole batch that is no built-in loss")
        else:
            out_dims.append("same")
    return tuple(out_dims)


def _alike(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return tolerances.agree(a, b, tolerances.coarsest([a]))
    if type(a) in (tuple, list) and type(b) is type(a):
        return len(a) == len(b) and all(map(_alike, a, b))
    return pytree.same(a, b)


def check_structure(whole: Trial, half: Trial, out_dims: tuple[OutDim | Formula, ...]) -> None:
    """Catches a path across the samples that has no effect yet, as behind a closed gate."""
    across = whole.trace.limits
    read = whole.trace.read
    for name in {event.name for event in whole.trace.events}:
        full = [(bit, e) for bit, e in enumerate(whole.trace.events) if e.name == name]
        halved = [event for event in half.trace.events if event.name == name]
        if len(full) == len(halved):
            for (bit, event), other in zip(full, halved, strict=True):
                doubled = any(a == 2 * b for a, b in zip(event.sizes, other.sizes, strict=False))
                if doubled and event.bounds == other.bounds:
                    across |= 1 << bit
    pairs = zip(whole.origins, out_dims, strict=True)
    origins = [origin for origin, out_dim in pairs if isinstance(out_dim, int)] + whole.loss_origins
    if read & across or any(origin.events & across for origin in origins):
        raise Disagreement(MIXES)


def _check_many_samples(
    call: Call,
    in_dims: InDims,
    alone: Trial,
    indices: list[int],
    out_dims: tuple[OutDim | Formula, ...],
    judge: Judge,
    count: int,
) -> None:
    """The last samples must come out the same behind many others, where a capacity may bind."""
    total = in_dims.samples(call.inputs())
    before = (
        max(min(count, total), 5) - alone.samples - 1
    ) | 1  # odd, for models that pair samples up
    count = before + alone.samples
    if count > total:
        return
    try:
        crowded = trial.run(call, in_dims, [*range(before), *indices])
        others = trial.run(call, in_dims, list(range(before))) if crowded.totals else None
    except RuntimeError as error:
        if not is_oom(error):
            raise
        clear_frames(error)
        return
    for index, out_dim in enumerate(out_dims):
        if isinstance(out_dim, int):
            last = batching.take(crowded.outputs[index], out_dim, Chunk(before, count, count))
            judge.values(last, index, alone)
    for index, value in enumerate(others.totals if others else ()):
        judge.total(value + alone.totals[index], index, crowded)


def _cost(call: Call, whole: Trial, out_dims: tuple[OutDim | Formula, ...], total: int) -> Cost:
    width = call.work() / total
    work = width * whole.samples
    sizes = whole.leaf_sizes or [w.nbytes for w in call.weights if w.requires_grad] or [0]
    trained = call.settings.grad
    pairs = zip(whole.likes, out_dims, strict=True)
    outputs = [
        like.nbytes for like, out_dim in pairs if like is not None and isinstance(out_dim, int)
    ]
    made = {device: n for device, n in whole.trace.made.items() if n and device.type != "cpu"}
    peak = whole.trace.live[True].peak
    if trained and (
        whole.offload or not whole.leaf_sizes
    ):  # the trial kept no activations on the device
        peak += whole.saved
    return Cost(
        whole.trace.live[False].peak + trained * (sum(sizes) + max(sizes)),
        max(sizes),
        max(peak, 1) / work,
        whole.saved / work,
        whole.trace.largest / work,
        sum(outputs) / work,
        max(outputs, default=0) / work,
        width,
        {device: size / sum(made.values()) for device, size in made.items()},
    )
