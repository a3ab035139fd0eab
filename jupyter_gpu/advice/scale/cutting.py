"""Finds where the samples lie in a step's operands.

Shapes only suggest it: an LSTM's batch is its second dimension, class weights may be as many as
the samples, and a detector takes a list of images. So each guess must first run at another batch
size. Of those that do, the one wins whose samples every operator keeps apart, in the whole
expression or else in its first model call. Failing that, it is the one that gets furthest.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from dataclasses import replace
from types import CodeType
from typing import Any

import torch
from torch import Tensor

from jupyter_gpu.advice.scale.backward import up_to_the_loss
from jupyter_gpu.advice.scale.expression import (
    Cut,
    Step,
    is_list_of_samples,
    tensors_in,
)
from jupyter_gpu.advice.scale.samples import share_kept_apart
from jupyter_gpu.advice.scale.sandbox import WriteGuard, borrowed
from jupyter_gpu.advice.scale.tracing import Tracer
from jupyter_gpu.oom import is_out_of_memory

_CLEAR_LEAD = 0.1  # of the forward
_MOST_GUESSES = 8  # for each dimension of the leading tensor


def find_batch(
    step: Step, device: torch.device, train: bool, guard: WriteGuard
) -> tuple[Step, str | None]:
    """The step with its cut, and a note unless that is proven and the usual one."""

    def inputs_of(guess: Step) -> dict[str, Any]:
        return guess.inputs(3 if guess.batch == 2 else 2, device)

    @functools.cache
    def runs(cut: Cut) -> bool:
        guess = replace(step, cut=cut)
        try:
            with borrowed(step.modules, device, train), Tracer(guard.before_write), torch.no_grad():
                up_to_the_loss(lambda: guess(inputs_of(guess)))
        except Exception as error:
            return is_out_of_memory(error)
        return True

    def proven_share(cut: Cut, code: CodeType) -> float:
        guess = replace(step, cut=cut)
        try:
            with borrowed(step.modules, device, train), Tracer(guard.before_write), torch.no_grad():
                inputs = inputs_of(guess)
                forward = functools.partial(up_to_the_loss, lambda: eval(code, inputs))
                return share_kept_apart(forward, zip(tensors_in(inputs), cut.dims, strict=True))
        except Exception:  # that part of the expression need not run by itself
            return 0

    lists, cuts = list(_lists(step)), list(_dimensions(step))
    shares = dict.fromkeys(cuts, 0.0)
    if not (lists and _is_ragged(step)):
        for code, cut in itertools.product((step.code, step.first_call), cuts):
            shares[cut] = proven_share(cut, code) if runs(cut) else 0
            if shares[cut] == 1:
                found = replace(step, cut=cut)
                return found, f"The batch is {_place(found)}." if _leading_dim(found) else None
    furthest = [cut for cut in cuts if shares[cut] >= max(shares.values()) - _CLEAR_LEAD]
    found = replace(step, cut=next(filter(runs, lists + furthest), cuts[0]))
    return found, (
        f"The batch is taken to be {_place(found)}, which could not be proven. If your batch size "
        f"is not {found.batch:,}, these figures are wrong."
    )


def _holder(step: Step) -> str:
    """The name of the operand that has the leading tensor."""
    found = step.operands.items()
    return next(name for name, v in found if any(t is step.leading for t in tensors_in(v)))


def _lists(step: Step) -> Iterator[Cut]:
    if is_list_of_samples(value := step.operands[_holder(step)]):
        yield Cut(len(value))


def _is_ragged(step: Step) -> bool:
    items = step.operands[_holder(step)]
    return len({item.shape[:1] for item in items if isinstance(item, Tensor)}) > 1


def _dimensions(step: Step) -> Iterator[Cut]:
    """Likeliest first."""
    for axis, batch in enumerate(step.leading.shape[:2]):
        options = [
            [axis] if tensor is step.leading else _options(tensor, axis, batch)
            for tensor in tensors_in(step.operands)
        ]
        ranks = itertools.islice(itertools.product(*(range(len(each)) for each in options)), 4096)
        for rank in sorted(ranks, key=sum)[: _MOST_GUESSES * bool(batch)]:
            yield Cut(batch, tuple(each[n] for each, n in zip(options, rank, strict=True)))


def _options(tensor: Tensor, axis: int, batch: int) -> list[int | None]:
    dims = [dim for dim, size in enumerate(tensor.shape[:3]) if size == batch]
    is_flattened = tensor.ndim and len(tensor) > batch > 0 and len(tensor) % batch == 0
    return [*sorted(dims, key=lambda dim: dim != axis), None, *([0] if is_flattened else [])]


def _leading_dim(step: Step) -> int | None:
    pairs = zip(tensors_in(step.operands), step.cut.dims, strict=False)
    return next((dim for tensor, dim in pairs if tensor is step.leading), None)


def _place(step: Step) -> str:
    dim, text = _leading_dim(step), step.texts[_holder(step)]
    return f"the items of `{text}`" if dim is None else f"dimension {dim} of `{text}`"
