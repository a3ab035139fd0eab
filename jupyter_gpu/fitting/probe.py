"""Finds out whether a call's rows can be run apart, along which axes, and at what cost."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from jupyter_gpu.fitting import precision, reads, rows, tree, trial
from jupyter_gpu.fitting.call import Call
from jupyter_gpu.fitting.callers import Line
from jupyter_gpu.fitting.errors import (
    CannotSplit,
    RunsBackward,
    clear_frames,
    failure_text,
    is_oom,
    reason_of,
    refuse,
)
from jupyter_gpu.fitting.judge import MIXES, Disagreement, Judge
from jupyter_gpu.fitting.losses import Formula
from jupyter_gpu.fitting.thresholds import Thresholds
from jupyter_gpu.fitting.trial import Trial

TOO_LARGE = "not even two rows fit"
_BACKOFF = 64
_LEAST_SEED = 2.0**-18  # float16 ends at 2**-24

Rule = int | Literal["same", "total"]  # joined along that axis, alike in every cut, or added up


@dataclass(frozen=True)
class Cost:
    """Bytes. All but `fixed` and `weight` are per unit of the call's work."""

    fixed: float
    weight: int  # the largest one
    peak: float
    saved: float
    largest: float
    outputs: float
    main_output: float  # the largest one
    width: float  # the work per row that this was measured at
    shares: dict[torch.device, float]  # of the activations, on each device other than the CPU


@dataclass(frozen=True)
class Layout:
    """How to split calls of one signature."""

    guess: rows.Guess
    rules: tuple[Rule | Formula, ...]  # for each leaf of the result
    terms: int
    state: frozenset[tuple[int, str]]  # attributes that the forward sets
    cost: Cost
    eps: float
    batchnorm: bool
    random: bool
    float16: bool
    seed: float  # a size of grad_output at which a trial's gradients do not overflow
    leaves: frozenset[int] | None  # the ids of outside ones, if the forward also makes its own
    counts: bool  # whether the forward keeps a count, on which anything may depend
    linear: bool  # whether the backward may start from any multiple of the true gradient
    arms: frozenset[tuple[Line, Hashable]]  # of branches, that the probe has been through
    thresholds: Thresholds | None


class Way(NamedTuple):
    """How to probe: the rows in each half, and with a seed also the backward."""

    size: int
    seed: float
    offload: bool = False


def probe(call: Call, known: Layout | None, affordable: Callable[[Cost], int]) -> Layout:
    """Raises CannotSplit. `affordable` tells how many rows fit when no activations are kept."""
    leaves = call.inputs()
    extra = (None,) * (len(leaves) - len(call.leaves))
    guesses = [rows.Guess(guess.axes + extra) for guess in rows.guesses(call.leaves)]
    reasons = []
    for guess in [known.guess] if known else guesses:
        try:
            return _largest_probe(call, guess, known, affordable)
        except Exception as error:
            if isinstance(error, RunsBackward) or reason_of(error):
                raise
            if is_oom(error):
                reasons.append(TOO_LARGE)
            elif isinstance(error, CannotSplit):
                reasons.append(str(error))
            else:
                reasons.append(failure_text(error))
            final = is_oom(error) or type(error) is CannotSplit
            clear_frames(error)
        if final:
            break
    raise CannotSplit(reasons[0] if reasons else "its arguments have no batch axis")


def _largest_probe(
    call: Call, guess: rows.Guess, known: Layout | None, affordable: Callable[[Cost], int]
) -> Layout:
    total = guess.rows(call.inputs())
    seed = call.settings.grad * (known.seed if known else 1.0)
    ways = [Way(size, seed) for size in (2, 1) if 2 * size < total]
    ways.append(Way(1, seed, offload=bool(seed)))
    if seed and not call.anatomy.is_custom:
        ways.append(Way(1, 0.0))  # torch's own layers do not mix rows in the backward alone
    for way in ways[:-1]:
        try:
            return _probe(call, guess, way, known, affordable)
        except RuntimeError as error:
            if not is_oom(error):
                raise
            clear_frames(error)
    return _probe(call, guess, ways[-1], known, affordable)


def _probe(
    call: Call,
    guess: rows.Guess,
    way: Way,
    known: Layout | None,
    affordable: Callable[[Cost], int],
) -> Layout:
    total = guess.rows(call.inputs())
    size, seed = way.size, way.seed
    run = functools.partial(trial.run, call, guess, offload=way.offload)
    indices = [round(i * (total - 1) / (2 * size - 1)) for i in range(2 * size)]
    groups = indices, indices[:size], indices[size:]
    whole, *halves = trials = [run(group, seed) for group in groups]
    _check_leaks(call, whole, halves[1])
    if seed > _LEAST_SEED and any(each.overflowed for each in trials):  # as GradScaler does
        return _probe(call, guess, way._replace(seed=seed / _BACKOFF), known, affordable)
    rules = _rules(whole, halves)
    learnt = guess._replace(outputs=tuple(r if isinstance(r, int) else 0 for r in rules))
    if _thinned_across_rows(whole, guess, learnt):
        return _probe(call, learnt, way, known, affordable)
    guess = learnt
    check_structure(whole, halves[0], rules)
    judge = Judge(whole, lambda: run(indices, seed, jitter=True))
    for index, rule in enumerate(rules):
        if isinstance(rule, int):
            judge.values(torch.cat([half.outputs[index] for half in halves], rule), index)
    for index in range(len(whole.totals)):
        judge.total(halves[0].totals[index] + halves[1].totals[index], index)
    if not judge.gradients_match(halves, guess):
        raise Disagreement(MIXES)
    linear = bool(known and known.linear)
    if seed and not known:
        scaled = run(indices[:size], seed * (4.0 if whole.trace.float16 else 4096.0))
        if scaled.overflowed:
            scaled = run(indices[:size], seed / 4)
        linear = Judge(halves[0], lambda: halves[0]).gradients_match([scaled], guess)
    cost = _cost(call, whole, rules, total)
    thresholds = None
    if call.anatomy.is_custom:
        thresholds = Thresholds(call, guess, size, known.thresholds if known else None)
        _check_many_rows(call, guess, halves[1], indices[size:], rules, judge, affordable(cost))
    return Layout(
        guess,
        rules,
        len(whole.totals) // 2,
        frozenset(whole.places),
        cost,
        whole.trace.eps,
        whole.batchnorm,
        whole.random,
        whole.trace.float16,
        seed or 1.0,
        frozenset(whole.gradients) if whole.makes_leaves else None,
        whole.counts,
        linear,
        reads.arms(whole.path) & reads.arms(halves[0].path),
        thresholds,
    )


def _thinned_across_rows(whole: Trial, assumed: rows.Guess, learnt: rows.Guess) -> bool:
    return any(
        like is not None and like.shape != kept.shape and axis != assumed.output_axis(index)
        for index, (like, kept, axis) in enumerate(
            zip(whole.likes, whole.outputs, learnt.outputs, strict=True)
        )
    )


def _check_leaks(call: Call, first: Trial, last: Trial) -> None:
    if first.trace.survivors() or last.trace.survivors():
        gc.collect()
    if first.trace.survivors():
        raise refuse(
            None,
            f"the forward of {call.name} adds tensors to a list or the like outside the model, "
            "which now holds extra entries. Return them from the forward instead.",
        )
    if last.trace.survivors():
        raise CannotSplit("its forward leaves a tensor outside the model")


def _rules(whole: Trial, halves: list[Trial]) -> tuple[Rule | Formula, ...]:
    for half in halves:
        if not (tree.same(half.shape, whole.shape) and len(half.totals) == len(whole.totals)):
            raise Disagreement("it returns something besides tensors that depends on the batch")
        for place in half.state.keys() | whole.state.keys():
            if not _alike(half.state.get(place), whole.state.get(place)):
                raise CannotSplit(f"its forward sets {place[1]!r} from the batch")
    rules: list[Rule | Formula] = []
    for index, value in enumerate(whole.outputs):
        parts = [half.outputs[index] for half in halves]
        likes = [each.likes[index] for each in (whole, *halves)]
        if formula := whole.formulas[index]:
            if not all(tree.same(half.formulas[index], formula) for half in halves):
                raise Disagreement("its loss depends on the number of rows")
            rules.append(formula)
        elif (
            len(shapes := [x.shape for x in likes if x is not None]) == 3 and shapes[0] != shapes[1]
        ):
            full, first, second = shapes
            sizes = enumerate(zip(full, first, strict=False))
            axes = [axis for axis, (size, half) in sizes if size != half]
            if len(axes) != 1 or first != second or not (
                len(full) == len(first)
                and full[axes[0]] == 2 * first[axes[0]]
                and full[axes[0]] % whole.rows == 0
            ):  # fmt: skip
                raise Disagreement("its output does not have a fixed part for each row")
            rules.append(axes[0])
        elif whole.origins[index].rows or not all(_alike(part, value) for part in parts):
            raise Disagreement("it returns a figure for the whole batch that is no stock loss")
        else:
            rules.append("same")
    return tuple(rules)


def _alike(a: Any, b: Any) -> bool:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return precision.distance(a, b) <= precision.tolerance(precision.coarsest([a]))
    if type(a) in (tuple, list) and type(b) is type(a):
        return len(a) == len(b) and all(map(_alike, a, b))
    return tree.same(a, b)


def check_structure(whole: Trial, half: Trial, rules: tuple[Rule | Formula, ...]) -> None:
    """Catches a path across the rows that has no effect yet, such as one behind a closed gate."""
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
    pairs = zip(whole.origins, rules, strict=True)
    origins = [origin for origin, rule in pairs if isinstance(rule, int)] + whole.loss_origins
    if read & across or any(origin.events & across for origin in origins):
        raise Disagreement(MIXES)


def _check_many_rows(
    call: Call,
    guess: rows.Guess,
    alone: Trial,
    indices: list[int],
    rules: tuple[Rule | Formula, ...],
    judge: Judge,
    count: int,
) -> None:
    """The last rows must come out the same behind many others: a capacity may only bind there."""
    total = guess.rows(call.inputs())
    before = (max(min(count, total), 5) - alone.rows - 1) | 1  # odd, for models that pair rows up
    count = before + alone.rows
    if count > total:
        return
    try:
        crowded = trial.run(call, guess, [*range(before), *indices])
        others = trial.run(call, guess, list(range(before))) if crowded.totals else None
    except RuntimeError as error:
        if not is_oom(error):
            raise
        clear_frames(error)
        return
    for index, rule in enumerate(rules):
        if isinstance(rule, int):
            last = rows.take(crowded.outputs[index], rule, rows.Cut(before, count, count))
            judge.values(last, index, alone)
    for index, value in enumerate(others.totals if others else ()):
        judge.total(value + alone.totals[index], index, crowded)


def _cost(call: Call, whole: Trial, rules: tuple[Rule | Formula, ...], total: int) -> Cost:
    width = call.work() / total
    work = width * whole.rows
    sizes = whole.leaf_sizes or [w.nbytes for w in call.weights if w.requires_grad] or [0]
    trained = call.settings.grad
    pairs = zip(whole.likes, rules, strict=True)
    outputs = [like.nbytes for like, rule in pairs if like is not None and isinstance(rule, int)]
    made = {device: n for device, n in whole.trace.made.items() if n and device.type != "cpu"}
    peak = whole.trace.peak[True]
    if trained and (
        whole.offload or not whole.leaf_sizes
    ):  # the trial kept no activations on the device
        peak += whole.saved
    return Cost(
        whole.trace.peak[False] + trained * (sum(sizes) + max(sizes)),
        max(sizes),
        max(peak, 1) / work,
        whole.saved / work,
        whole.trace.largest / work,
        sum(outputs) / work,
        max(outputs, default=0) / work,
        width,
        {device: size / sum(made.values()) for device, size in made.items()},
    )
