"""Checks the branches that the cuts of a batch took, where the probe has not vouched for them.

`if mask.any():` is decided for the whole batch. An arm that is new must not mix the rows. Where
cuts took different arms, each must come out the same beside rows that cause the other arms.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from jupyter_gpu.fitting import contents, reads, rows, trial
from jupyter_gpu.fitting.call import Call
from jupyter_gpu.fitting.callers import Line
from jupyter_gpu.fitting.errors import CannotSplit, clear_frames, is_oom
from jupyter_gpu.fitting.joining import fingerprint
from jupyter_gpu.fitting.judge import Disagreement, Judge
from jupyter_gpu.fitting.probe import Layout, check_structure
from jupyter_gpu.fitting.reads import NODES, Path
from jupyter_gpu.fitting.rows import Cut
from jupyter_gpu.fitting.trial import Trial
from jupyter_gpu.fitting.undo import Replaced

DECIDES = "its forward takes a decision for the whole batch"
_ALWAYS_CHECKED = 32  # forks at a line of the user's; after that, and in libraries, at 2, 4, 8, ...
_MOST_WAYS = 4  # that are compared in one check


@dataclass
class Vouched:
    """What has passed so far."""

    arms: set[tuple[Line, Hashable]] = field(default_factory=set)
    forks: Counter[Line] = field(default_factory=Counter)

    def is_due(self, line: Line) -> bool:
        count = self.forks[line] + 1
        return count.bit_count() == 1 or (line.is_users and count <= _ALWAYS_CHECKED)


def check(
    call: Call,
    layout: Layout,
    paths: dict[Cut, Path],
    vouched: Vouched,
    make_room: Callable[[], object],
) -> None:
    """Raises CannotSplit."""
    vouched.arms |= layout.arms
    for cut, path in paths.items():
        if new := reads.arms(path) - vouched.arms:
            make_room()
            lines = {line for line, _ in new}
            _attempt(lines, functools.partial(_check_arms, call, layout, cut, lines))
            vouched.arms |= new
    forks = _forks(list(paths.values()))
    if due := set(filter(vouched.is_due, forks)):
        make_room()
        _attempt(due, functools.partial(_check_fork, call, layout, paths, due))
    vouched.forks.update(forks)


def _attempt(lines: set[Line], test: Callable[[], None]) -> None:
    """Without room for the test, a library's shortcuts are trusted, and the user's are not."""
    try:
        return test()
    except Disagreement:
        pass
    except RuntimeError as error:
        if not is_oom(error):
            raise
        clear_frames(error)
        if not any(line.is_users for line in lines):
            return None
    raise CannotSplit(DECIDES)


def _forks(paths: list[Path]) -> set[Line]:
    lines = {line for path in paths for line in path if line != NODES}
    forks = {line for line in lines if len({path.get(line) for path in paths}) > 1}
    ways = [_way(path, forks) for path in paths]
    sizes = {(way, path.get(NODES)) for way, path in zip(ways, paths, strict=True)}
    return forks | {NODES} if len(sizes) > len(set(ways)) else forks


def _way(path: Path, lines: set[Line]) -> Hashable:
    return tuple(path.get(line) for line in lines)


def _witness(call: Call, layout: Layout, cut: Cut, lines: set[Line], least: int) -> list[int]:
    """A few of the cut's rows that take its way by themselves."""

    def way(indices: list[int]) -> Hashable:
        return _way(trial.run(call, layout.guess, indices).path, lines)

    found = list(range(cut.start, cut.stop))
    wanted = way(found)
    while len(found) > least:
        size = -(-len(found) // 2)
        half = next((half for half in (found[:size], found[-size:]) if way(half) == wanted), None)
        if half is None:
            break
        found = half
    return found


def _check_arms(call: Call, layout: Layout, cut: Cut, lines: set[Line]) -> None:
    few = _witness(call, layout, cut, lines, 2)[: max(cut.size // 2, 2)]
    twice, once = (trial.run(call, layout.guess, indices) for indices in (few + few, few))
    _check_kind(layout, [twice, once])
    check_structure(twice, once, layout.rules)


def _check_fork(call: Call, layout: Layout, paths: dict[Cut, Path], lines: set[Line]) -> None:
    size = max(cut.size for cut in paths)
    ways = {cut: _way(path, lines) for cut, path in paths.items()}
    counts = Counter(ways.values())
    examples = {way: cut for cut, way in ways.items()}
    witnesses = {
        way: _witness(call, layout, examples[way], lines, 2)[: max(size // _MOST_WAYS, 2)]
        for way in sorted(counts, key=counts.__getitem__)[:_MOST_WAYS]
    }
    firsts = [examples[way] for way in witnesses]
    is_users = any(line.is_users for line in lines)
    # In 16 bits, a change to one row's output can be lost in the rounding of the others.
    coarse = layout.eps > torch.finfo(torch.float32).eps
    in_float32 = is_users or (NODES in lines and contents.is_users(type(call.module)))
    settings = call.settings._replace(autocast=()) if in_float32 else call.settings
    with Replaced([(vars(call), "settings", settings)]):
        for cut in paths if is_users else firsts:
            company = [row for way, few in witnesses.items() if way != ways[cut] for row in few]
            own = list(range(cut.start, cut.stop))
            chunks = rows.even_cuts(cut.size, max(size - len(company), -(-size // 2)))
            mixed = [own[chunk.start : chunk.stop] + company for chunk in chunks]
            _regroup(call, layout, [own, *[company] * len(mixed)], mixed, coarse or cut in firsts)


def _regroup(
    call: Call, layout: Layout, apart: list[list[int]], mixed: list[list[int]], gradients: bool
) -> None:
    for offload in (False, True) if gradients and call.settings.grad else ():
        try:
            run = functools.partial(_grouped, call, layout, layout.seed, offload)
            return _compare(layout, run, apart, mixed)
        except RuntimeError as error:
            if not is_oom(error):
                raise
            clear_frames(error)
    return _compare(layout, functools.partial(_grouped, call, layout, 0.0, False), apart, mixed)


def _check_kind(layout: Layout, parts: list[Trial]) -> None:
    if any(len(p.outputs) != len(layout.rules) or len(p.totals) != 2 * layout.terms for p in parts):
        raise Disagreement(DECIDES)


def _compare(
    layout: Layout, run: Callable[..., Trial], apart: list[list[int]], mixed: list[list[int]]
) -> None:
    judge, got = Judge(run(apart), lambda: run(apart, jitter=True)), run(mixed)
    for index, value in enumerate(got.outputs):
        judge.values(value, index)
    for index, value in enumerate(got.totals):
        judge.total(value, index)
    if not judge.gradients_match([got], layout.guess):
        raise Disagreement(DECIDES)


def _grouped(
    call: Call,
    layout: Layout,
    seed: float,
    offload: bool,
    groups: list[list[int]],
    jitter: bool = False,
) -> Trial:
    """Runs the groups one by one, and sums them up in a form that no grouping should change."""
    order = torch.tensor([row for group in groups for row in group], device="cpu").argsort()
    parts = [trial.run(call, layout.guess, group, seed, jitter, offload) for group in groups]

    def by_row(pieces: list[Tensor], axis: int) -> Tensor:
        cuts = [Cut(0, part.rows, part.rows) for part in parts]
        marks = [fingerprint(x, axis, cut) for x, cut in zip(pieces, cuts, strict=True)]
        return torch.cat(marks)[order]

    _check_kind(layout, parts)
    outputs = [
        by_row([part.outputs[index] for part in parts], rule)
        for index, rule in enumerate(layout.rules)
        if isinstance(rule, int) and parts[0].outputs[index].numel()
    ]
    totals = [torch.stack(each).sum() for each in zip(*(p.totals for p in parts), strict=True)]
    gradients: dict[int, Tensor] = {}
    for part in parts:
        for key, sketch in part.gradients.items():
            gradients[key] = gradients.get(key, 0) + sketch
    for key in set.intersection(*(set(part.input_gradients) for part in parts)):
        pieces = [part.input_gradients[key] for part in parts]
        gradients[key] = by_row(pieces, layout.guess.axes[key] or 0)
    return replace(
        parts[0], outputs=outputs, totals=totals, gradients=gradients, input_gradients={}
    )
