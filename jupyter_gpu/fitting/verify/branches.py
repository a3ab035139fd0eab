"""Checks the branches that micro-batches took, where the probe has not vouched for them.

`if mask.any():` is decided for the whole batch. A branch that is new must not mix the samples.
Where micro-batches took different branches, each must come out the same beside samples that cause
the others.
"""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from jupyter_gpu.fitting import batching, capture
from jupyter_gpu.fitting.batching import Chunk, fingerprint
from jupyter_gpu.fitting.capture import Call, Line
from jupyter_gpu.fitting.utils.errors import CannotSplit, is_oom
from jupyter_gpu.fitting.verify import reads, trial
from jupyter_gpu.fitting.verify.judge import Disagreement, Judge
from jupyter_gpu.fitting.verify.probe import Proof, check_structure
from jupyter_gpu.fitting.verify.reads import NODES, Path
from jupyter_gpu.fitting.verify.trial import Trial
from jupyter_gpu.oom import clear_frames
from jupyter_gpu.patching import Replaced

DECIDES = "its forward takes a decision for the whole batch"
_ALWAYS_CHECKED = (
    32  # divergences at a line of the user's; after that, and in libraries, at 2, 4, 8, ...
)
_MOST_ROUTES = 4  # that are compared in one check


@dataclass
class Vouched:
    """What has passed so far."""

    branches: set[tuple[Line, Hashable]] = field(default_factory=set)
    divergences: Counter[Line] = field(default_factory=Counter)

    def is_due(self, line: Line) -> bool:
        count = self.divergences[line] + 1
        return count.bit_count() == 1 or (line.is_users and count <= _ALWAYS_CHECKED)


def check_branches(
    call: Call,
    spec: Proof,
    paths: dict[Chunk, Path],
    vouched: Vouched,
    make_room: Callable[[], object],
) -> None:
    """Raises CannotSplit."""
    vouched.branches |= spec.branches
    for chunk, path in paths.items():
        if new := reads.branches(path) - vouched.branches:
            make_room()
            lines = {line for line, _ in new}
            _attempt(lines, functools.partial(_check_branches, call, spec, chunk, lines))
            vouched.branches |= new
    divergences = _divergences(list(paths.values()))
    if due := set(filter(vouched.is_due, divergences)):
        make_room()
        _attempt(due, functools.partial(_check_divergence, call, spec, paths, due))
    vouched.divergences.update(divergences)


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


def _divergences(paths: list[Path]) -> set[Line]:
    lines = {line for path in paths for line in path if line != NODES}
    divergences = {line for line in lines if len({path.get(line) for path in paths}) > 1}
    routes = [_route(path, divergences) for path in paths]
    sizes = {(route, path.get(NODES)) for route, path in zip(routes, paths, strict=True)}
    return divergences | {NODES} if len(sizes) > len(set(routes)) else divergences


def _route(path: Path, lines: set[Line]) -> Hashable:
    return tuple(path.get(line) for line in lines)


def _witness(call: Call, spec: Proof, chunk: Chunk, lines: set[Line], least: int) -> list[int]:
    """A few of the micro-batch's samples that take its route by themselves."""

    def route(indices: list[int]) -> Hashable:
        return _route(trial.run(call, spec.in_dims, indices).path, lines)

    found = list(range(chunk.start, chunk.stop))
    wanted = route(found)
    while len(found) > least:
        size = -(-len(found) // 2)
        half = next((half for half in (found[:size], found[-size:]) if route(half) == wanted), None)
        if half is None:
            break
        found = half
    return found


def _check_branches(call: Call, spec: Proof, chunk: Chunk, lines: set[Line]) -> None:
    few = _witness(call, spec, chunk, lines, 2)[: max(chunk.size // 2, 2)]
    twice, once = (trial.run(call, spec.in_dims, indices) for indices in (few + few, few))
    _check_kind(spec, [twice, once])
    check_structure(twice, once, spec.out_dims)


def _check_divergence(call: Call, spec: Proof, paths: dict[Chunk, Path], lines: set[Line]) -> None:
    size = max(chunk.size for chunk in paths)
    routes = {chunk: _route(path, lines) for chunk, path in paths.items()}
    counts = Counter(routes.values())
    examples = {route: chunk for chunk, route in routes.items()}
    witnesses = {
        route: _witness(call, spec, examples[route], lines, 2)[: max(size // _MOST_ROUTES, 2)]
        for route in sorted(counts, key=counts.__getitem__)[:_MOST_ROUTES]
    }
    firsts = [examples[route] for route in witnesses]
    is_users = any(line.is_users for line in lines)
    # In 16 bits, a change to one sample's output can be lost in the rounding of the others.
    coarse = spec.eps > torch.finfo(torch.float32).eps
    in_float32 = is_users or (NODES in lines and capture.is_users_class(type(call.module)))
    settings = call.settings._replace(autocast=()) if in_float32 else call.settings
    with Replaced([(vars(call), "settings", settings)]):
        for chunk in paths if is_users else firsts:
            company = [
                sample
                for route, few in witnesses.items()
                if route != routes[chunk]
                for sample in few
            ]
            own = list(range(chunk.start, chunk.stop))
            groups = batching.even_chunks(chunk.size, max(size - len(company), -(-size // 2)))
            mixed = [own[group.start : group.stop] + company for group in groups]
            _regroup(call, spec, [own, *[company] * len(mixed)], mixed, coarse or chunk in firsts)


def _regroup(
    call: Call, spec: Proof, apart: list[list[int]], mixed: list[list[int]], gradients: bool
) -> None:
    for offload in (False, True) if gradients and call.settings.grad else ():
        try:
            run = functools.partial(_grouped, call, spec, spec.grad_output, offload)
            return _compare(spec, run, apart, mixed)
        except RuntimeError as error:
            if not is_oom(error):
                raise
            clear_frames(error)
    return _compare(spec, functools.partial(_grouped, call, spec, 0.0, False), apart, mixed)


def _check_kind(spec: Proof, parts: list[Trial]) -> None:
    if any(len(p.outputs) != len(spec.out_dims) or len(p.totals) != 2 * spec.terms for p in parts):
        raise Disagreement(DECIDES)


def _compare(
    spec: Proof, run: Callable[..., Trial], apart: list[list[int]], mixed: list[list[int]]
) -> None:
    judge, got = Judge(run(apart), lambda: run(apart, jitter=True)), run(mixed)
    for index, value in enumerate(got.outputs):
        judge.values(value, index)
    for index, value in enumerate(got.totals):
        judge.total(value, index)
    if not judge.gradients_match([got], spec.in_dims):
        raise Disagreement(DECIDES)


def _grouped(
    call: Call,
    spec: Proof,
    grad_output: float,
    offload: bool,
    groups: list[list[int]],
    jitter: bool = False,
) -> Trial:
    """Runs the groups one by one, and sums them up in a form that no grouping should change."""
    order = torch.tensor([sample for group in groups for sample in group], device="cpu").argsort()
    parts = [trial.run(call, spec.in_dims, group, grad_output, jitter, offload) for group in groups]

    def by_sample(slices: list[Tensor], dim: int) -> Tensor:
        chunks = [Chunk(0, part.samples, part.samples) for part in parts]
        marks = [fingerprint(x, dim, chunk) for x, chunk in zip(slices, chunks, strict=True)]
        return torch.cat(marks)[order]

    _check_kind(spec, parts)
    outputs = [
        by_sample([part.outputs[index] for part in parts], out_dim)
        for index, out_dim in enumerate(spec.out_dims)
        if isinstance(out_dim, int) and parts[0].outputs[index].numel()
    ]
    totals = [torch.stack(each).sum() for each in zip(*(p.totals for p in parts), strict=True)]
    gradients: dict[int, Tensor] = {}
    for part in parts:
        for key, sketch in part.gradients.items():
            gradients[key] = gradients.get(key, 0) + sketch
    for key in set.intersection(*(set(part.input_gradients) for part in parts)):
        slices = [part.input_gradients[key] for part in parts]
        gradients[key] = by_sample(slices, spec.in_dims.dims[key] or 0)
    return replace(
        parts[0], outputs=outputs, totals=totals, gradients=gradients, input_gradients={}
    )
