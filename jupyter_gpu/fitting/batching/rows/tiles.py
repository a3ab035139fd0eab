"""Runs a recipe on one tile of rows after another, forward and backward."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from jupyter_gpu.fitting.batching.rows.recipe import Recipe
from jupyter_gpu.fitting.utils import modes, placeholder
from jupyter_gpu.fitting.utils.modes import Settings

Tile = tuple[int | slice, ...]


@dataclass(frozen=True)
class Work:
    """A recipe to run. If it is `summed`, the result is the sum of all its entries."""

    recipe: Recipe
    shape: tuple[int, ...]  # of the rows
    size: int  # rows in a tile
    summed: bool = False
    early: bool = False  # take the sum's gradient in the first pass

    def run(self) -> tuple[Tensor, ...]:
        tensors = placeholder.materialize([operand.value() for operand in self.recipe.operands])
        tensors = [x.clone() if x.is_inference() and _is_trained(tensors) else x for x in tensors]
        results: tuple[Tensor, ...] = InTiles.apply(self, *tensors)
        return results

    def tiles(self) -> Iterator[Tile]:
        """Each has whole trailing dimensions, a slice of the one before, and no more."""
        dim, rows = len(self.shape), 1
        while dim and rows * self.shape[dim - 1] <= self.size:
            dim, rows = dim - 1, rows * self.shape[dim - 1]
        if not (dim and rows):
            yield ()
            return
        step = self.size // rows
        for outer in itertools.product(*map(range, self.shape[: dim - 1])):
            for start in range(0, self.shape[dim - 1], step):
                yield (*outer, slice(start, start + step))

    def parts(self, tensors: Sequence[Tensor], tile: Tile) -> list[Tensor]:
        pairs = zip(self.recipe.operands, tensors, strict=True)
        return [_rows(x[tile]) if operand.by_row else x for operand, x in pairs]

    def on(self, parts: list[Tensor]) -> tuple[Tensor, ...]:
        found = self.recipe.run(parts)
        if self.summed:
            return (found.sum(dtype=torch.float32 if _is_narrow(found) else None),)
        return (found,) if isinstance(found, Tensor) else tuple(found)


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(tensor.shape[:-1].numel(), tensor.shape[-1])


def _is_narrow(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.element_size() == 2


def _is_trained(tensors: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


class _Gradients:
    """Of the operands, added up tile by tile."""

    def __init__(self, work: Work, tensors: Sequence[Tensor], wanted: Sequence[bool]) -> None:
        self._work, self._tensors, self._wanted = work, [x.detach() for x in tensors], wanted
        self.sums: list[Tensor | None] = [None] * len(tensors)

    def add(self, tile: Tile, grad_outputs: Sequence[Tensor | None] | None) -> list[Tensor]:
        """Returns the tile's results. Without `grad_outputs`, it starts from their sum."""
        parts = [x.detach() for x in self._work.parts(self._tensors, tile)]
        wanted = {i: part.requires_grad_() for i, part in enumerate(parts) if self._wanted[i]}
        with Settings(grad=True).applied(), modes.own_graph(), modes.one_thread():
            results = self._work.on(parts)
            seeds = grad_outputs or [torch.ones_like(results[0])]
            pairs = [
                (result, (seed if self._work.summed else seed[tile]).reshape_as(result))
                for result, seed in zip(results, seeds, strict=True)
                if seed is not None and result.requires_grad
            ]
            outputs, seeds = [x for x, _ in pairs], [x.to(y.device) for y, x in pairs]
            sources = list(wanted.values())
            found = torch.autograd.grad(outputs, sources, seeds, allow_unused=True) if pairs else ()
        for index, gradient in zip(wanted, found, strict=False):
            if gradient is not None:
                if (total := self.sums[index]) is None:
                    whole = self._tensors[index]
                    total = self.sums[index] = whole.new_zeros(whole.shape)
                place = total[tile] if self._work.recipe.operands[index].by_row else total
                place.add_(gradient.view_as(place))
        return [result.detach() for result in results]


class InTiles(torch.autograd.Function):
    """The one node that stands for a recipe in the user's graph."""

    @staticmethod
    def forward(ctx: Any, work: Work, *tensors: Tensor) -> tuple[Tensor, ...]:
        early = _Gradients(work, tensors, ctx.needs_input_grad[1:]) if work.early else None
        values, wholes = [tensor.detach() for tensor in tensors], list[Tensor]()
        for tile in work.tiles():
            parts = early.add(tile, None) if early else work.on(work.parts(values, tile))
            if work.summed:
                wholes = [wholes[0] + parts[0]] if wholes else list(parts)
                continue
            wholes = wholes or [x.new_empty(work.shape + x.shape[1:]) for x in parts]
            for whole, part in zip(wholes, parts, strict=True):
                whole[tile].copy_(part.reshape_as(whole[tile]))
            del parts, part
        # Without its operands, which only `saved_tensors` may keep alive.
        ctx.work = Work(work.recipe.emptied(), work.shape, work.size, work.summed)
        ctx.early = early and (early.sums, wholes[0] == 0)
        if any(ctx.needs_input_grad) and not any(tensor.is_inference() for tensor in tensors):
            ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(x for x in wholes if not x.is_floating_point()))
        return tuple(wholes)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor | None) -> Any:
        work, tensors, wanted = ctx.work, ctx.saved_tensors, ctx.needs_input_grad[1:]
        early, ctx.early = ctx.early, None
        if all(gradient is None for gradient in grad_outputs):
            return (None,) * (1 + len(tensors))
        if torch.is_grad_enabled():
            return None, *_differentiable(work, tensors, wanted, grad_outputs)
        if early and (factor := grad_outputs[0]) is not None:
            # A mean over no labels has an infinite grad_output, and a gradient of zeros.
            factor = factor.masked_fill(early[1] & ~factor.isfinite(), 0)
            return None, *(None if total is None else total.mul_(factor) for total in early[0])
        gradients = _Gradients(work, tensors, wanted)
        for tile in work.tiles():
            gradients.add(tile, grad_outputs)
        return None, *gradients.sums


def _differentiable(
    work: Work, tensors: Sequence[Tensor], wanted: Sequence[bool], grad_outputs: Sequence[Any]
) -> list[Tensor | None]:
    """For `create_graph`, which has to keep every row."""
    tensors = [tensor.view_as(tensor) for tensor in tensors]  # so that none leads to another
    pairs = zip(work.on(work.parts(tensors, ())), grad_outputs, strict=True)
    total = sum((x * g.reshape_as(x)).sum() for x, g in pairs if g is not None and x.requires_grad)
    sources = list(itertools.compress(tensors, wanted))
    found = iter(torch.autograd.grad(total, sources, create_graph=True, allow_unused=True))  # type: ignore[arg-type]
    return [next(found) if is_wanted else None for is_wanted in wanted]
