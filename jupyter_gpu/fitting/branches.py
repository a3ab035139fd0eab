"""Notices when the cuts of a batch took different ways through a forward, and checks if it matters.

`if mask.any():` is decided for the whole batch. Where all cuts decide alike, so would the batch.
Where they do not, it is a harmless shortcut only if the rows come out the same in other company.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jupyter_gpu.fitting import callers, internals, trial
from jupyter_gpu.fitting.call import Call
from jupyter_gpu.fitting.errors import CannotSplit, clear_frames, is_oom
from jupyter_gpu.fitting.joining import fingerprint
from jupyter_gpu.fitting.judge import Disagreement, Judge
from jupyter_gpu.fitting.probe import Layout
from jupyter_gpu.fitting.rows import Cut
from jupyter_gpu.fitting.trial import Trial
from jupyter_gpu.fitting.undo import Undo

DECIDES = "its forward takes a decision for the whole batch"
_COMPARING = ("equal", "allclose")
_READING = ("__bool__", "__int__", "__float__", "item", "tolist", "numpy", *_COMPARING)
_NUMBERS = (int, float, list, np.ndarray)

Path = dict[Hashable, list[Hashable]]  # what Python learnt, by the line that asked
_paths: dict[int, Path] = {}  # by thread


def _noting(read: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(read)
    def noted(*args: Any, **kwargs: Any) -> Any:
        result = read(*args, **kwargs)
        path = _paths.get(threading.get_ident())
        of_a_mask = type(result) in _NUMBERS and args[0].dtype is torch.bool
        if path is not None and (type(result) is bool or of_a_mask):
            frame, values = callers.caller(), np.asarray(result)
            line = frame and (frame.f_code.co_filename, frame.f_lineno)
            path.setdefault(line, []).append((values.any(), values.all()))
        return result

    return noted


@functools.cache
def _patches(may_compile: bool) -> list[tuple[Any, str, Any, Any]]:
    """Each owner, name, own value and replacement. A function mode would slow every operator."""
    hide: Any = torch.compiler.disable if may_compile else lambda function: function
    places = [(Tensor, name) for name in _READING] + [(torch, name) for name in _COMPARING]
    return [(o, name, vars(o).get(name), hide(_noting(getattr(o, name)))) for o, name in places]


@contextmanager
def recorded(path: Path) -> Iterator[None]:
    """Notes each truth value that Python takes from a tensor, and the size of the graph."""
    patches, thread = _patches("torch._dynamo" in sys.modules), threading.get_ident()

    def put_back() -> None:
        _paths.pop(thread, None)
        for owner, name, own, new in patches:
            if vars(owner).get(name) is new:
                setattr(owner, name, own) if own else delattr(owner, name)

    since = internals.next_sequence_number()
    with Undo(put_back):
        _paths[thread] = path
        for owner, name, own, new in patches:
            if vars(owner).get(name) is own:
                setattr(owner, name, new)
        yield
    path["nodes"] = [internals.next_sequence_number() - since]


def check(call: Call, layout: Layout, paths: dict[Cut, Path], passed: Counter[Hashable]) -> None:
    """Raises CannotSplit. A line that was harmless is checked again at forks 2, 4, 8 and so on."""
    (first, usual), *others = paths.items()
    forks = {
        line: cut
        for cut, path in reversed(others)
        for line in path.keys() | usual.keys()
        if path.get(line) != usual.get(line)
    }
    for cut in {cut for line, cut in forks.items() if (passed[line] + 1).bit_count() == 1}:
        _check_pair(call, layout, first, cut)
    passed.update(forks.keys())


def _check_pair(call: Call, layout: Layout, one: Cut, other: Cut) -> None:
    a, b = list(range(one.start, one.stop)), list(range(other.start, other.stop))
    i, j = -(-len(a) // 2), len(b) // 2
    mixed = [a[:i] + b[:j], a[i:] + b[j:]] if min(len(a), len(b)) > 1 else [a + b]
    ways = [(1.0, False), (1.0, True)] if call.settings.grad else []
    for seed, offload in [*ways, (0.0, False)]:
        try:
            run = functools.partial(_grouped, call, layout, seed, offload)
            return _compare(layout, run, [a, b], mixed)
        except Disagreement:
            break
        except RuntimeError as error:
            if not is_oom(error):
                raise
            clear_frames(error)
    raise CannotSplit(DECIDES)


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

    if any(len(p.outputs) != len(layout.rules) or len(p.totals) != 2 * layout.terms for p in parts):
        raise Disagreement(DECIDES)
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
