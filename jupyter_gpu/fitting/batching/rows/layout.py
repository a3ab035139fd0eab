"""Functions that only rearrange the rows of a wide tensor, and are done to its operands instead."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from jupyter_gpu.fitting.batching.rows.recipe import Recipe, Step
from jupyter_gpu.fitting.batching.rows.value import Rows
from jupyter_gpu.fitting.utils import internals, placeholder, pytree
from jupyter_gpu.fitting.utils.modes import Settings

_RESHAPING = frozenset(
    ["view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous"]
)
_PERMUTING = frozenset(["transpose", "permute", "swapaxes", "movedim", "t"])
_ALL = slice(None)
_MARK = 7919  # a size by which the wide dimension is known again after it has moved


def rearranged(function: Any, name: str, args: Any, kwargs: Any, rows: Rows) -> Any:
    def again(tensor: Tensor) -> Tensor:
        found: Tensor = function(tensor, *args[1:], **kwargs)
        return found

    if name == "__getitem__":
        return _indexed(args[0], args[1], rows, again)
    if name not in _RESHAPING | _PERMUTING or any(
        True for _ in pytree.tensors_in((args[1:], kwargs))
    ):
        return None
    source, dim = rows.like.detach(), rows.form.dim
    try:
        with internals.no_modes():
            like = again(source)
            if name in _PERMUTING:
                marked = source.new_empty([_MARK if i == dim else 1 for i in range(source.dim())])
                dim = again(marked).shape.index(_MARK)
    except (RuntimeError, TypeError, IndexError):
        return None  # the real operation will raise the real error
    if like is source:
        return args[0]
    if name in _PERMUTING:
        recipe = rows.recipe.with_rows(
            lambda x: again(x.movedim(-1, rows.form.dim)).movedim(dim, -1)
        )
    elif like.shape == source.shape and like.dtype == source.dtype:
        recipe = rows.recipe
    elif (
        rows.is_last
        and like.dim() > 1
        and (like.shape[-1], like.dtype) == (rows.form.width, source.dtype)
    ):
        dim = like.dim() - 1
        recipe = rows.recipe.with_rows(lambda x: x.reshape(*like.shape[:-1], x.shape[-1]))
    else:
        return None
    return _derived(rows, recipe, dim, like, again)


def _derived(
    rows: Rows, recipe: Recipe, dim: int, like: Tensor | None, again: Callable[[Tensor], Tensor]
) -> Tensor:
    form = replace(
        rows.form, dim=dim, requires_grad=rows.form.requires_grad and torch.is_grad_enabled()
    )
    if form.requires_grad != rows.form.requires_grad:
        recipe = Recipe(Step(Tensor.detach, (recipe.last,), {}, Settings.now()))
    if like is not None:
        form = replace(form, width=like.shape[dim])
    derived = Rows(recipe, form, like)
    if like is not None and internals.base_of(like) is not None:
        derived.view_of = rows, again
    return derived.placeholder()


def _indexed(whole: Tensor, index: Any, rows: Rows, again: Callable[[Tensor], Tensor]) -> Any:
    items = list(placeholder.materialize(index) if type(index) is tuple else [index])
    if not rows.is_last or not all(
        item is None or item is ... or type(item) in (int, slice, Tensor, range) for item in items
    ):
        return None
    taken = sum(map(_dims_taken, items))
    gap = [_ALL] * (whole.dim() - taken)
    dots = [place for place, item in enumerate(items) if item is ...] or [len(items)]
    items[dots[0] : dots[0] + 1] = gap
    *leading, last = items
    if taken > whole.dim() or len(dots) > 1 or _dims_taken(last) != 1:
        return None
    is_basic = not any(isinstance(item, Tensor | range) for item in leading)
    if isinstance(last, Tensor):  # as in log_probs[arange(n), labels]
        picks = (
            all(isinstance(item, Tensor | range) for item in leading) and last.dtype == torch.int64
        )
        if not picks or any(_dims_taken(x) != 1 or _shape(x) != last.shape for x in leading):
            return None
        columns = last.to(rows.device) % rows.form.width
        return whole[tuple(leading)].gather(-1, columns.unsqueeze(-1)).squeeze(-1)
    if type(last) is not slice or (last != _ALL and not is_basic):
        return None
    recipe = rows.recipe.with_rows(lambda x: x[(*leading, _ALL)])
    if last != _ALL:
        recipe = Recipe(Step(Tensor.__getitem__, (recipe.last, (_ALL, last)), {}, Settings.now()))
    if (dim := recipe.by_row[0].tensor.dim() - 1) == 0:
        recipe = recipe.with_rows(lambda x: x[None])  # a single row is small
        return Rows(recipe, replace(rows.form, dim=1)).work().run()[0][0]
    with internals.no_modes():
        like = again(rows.like.detach()) if is_basic else None
    return _derived(rows, recipe, dim, like, again)


def _shape(index: Tensor | range) -> tuple[int, ...]:
    if isinstance(index, range):
        return (len(index),)
    return (-1,) if index.dtype == torch.bool else tuple(index.shape)


def _dims_taken(item: Any) -> int:
    if isinstance(item, Tensor) and item.dtype == torch.bool:
        return item.dim()
    return int(item is not None and item is not ...)
