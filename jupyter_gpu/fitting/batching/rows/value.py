"""What the placeholder for a wide tensor stands for."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import Tensor

from jupyter_gpu.fitting.batching.rows.recipe import Operand, Recipe, Step
from jupyter_gpu.fitting.batching.rows.tiles import Work
from jupyter_gpu.fitting.utils import modes, pytree
from jupyter_gpu.fitting.utils.modes import Settings
from jupyter_gpu.fitting.utils.placeholder import Lazy, Value

_BESIDE_THE_STEPS = 3  # tensors of a tile's size that its backward holds


@dataclass(frozen=True)
class Form:
    """All about a wide tensor that does not depend on its rows."""

    width: int
    dim: int  # the wide dimension
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool
    budget: int = field(compare=False)  # the bytes that a tile may take


class Rows(Value):
    """The recipe's operands have the wide dimension last, wherever the tensor has it."""

    rules: ClassVar[Callable[[Any, Any, dict[str, Any]], Any]]  # set by `functions`

    def __init__(self, recipe: Recipe, form: Form, like: Tensor | None = None) -> None:
        self.recipe, self.form = recipe, form
        self.shape = tuple(recipe.by_row[0].tensor.shape[:-1])
        self.view_of: tuple[Rows, Callable[[Tensor], Tensor]] | None = None
        if like is None:
            like = torch.empty((*self.shape, form.width), dtype=form.dtype, device="meta")
            like = like.movedim(-1, form.dim)
        super().__init__(like.detach().requires_grad_(form.requires_grad), form.device)

    @property
    def is_pending(self) -> bool:
        """Once it has memory, that may have been written to."""
        return self.real is None and (self.view_of is None or self.view_of[0].is_pending)

    @property
    def is_last(self) -> bool:
        return self.form.dim == len(self.shape)

    def postpone(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return Rows.rules(function, args, kwargs)

    def work(self, last: Step | None = None) -> Work:
        recipe = Recipe(last) if last else self.recipe
        entry = max(4, self.form.dtype.itemsize, *(x.tensor.itemsize for x in recipe.by_row[:1]))
        row = self.form.width * entry * (len(recipe.steps) + _BESIDE_THE_STEPS)
        return Work(recipe, self.shape, max(1, self.form.budget // row))

    def on_host(self) -> Tensor:
        with modes.grad(False):
            step = Step(Tensor.cpu, (self.recipe.last,), {}, Settings(grad=False))
            return self.work(step).run()[0].movedim(-1, self.form.dim)

    def _compute(self) -> Tensor:
        with modes.grad(self.form.requires_grad):
            if self.view_of:
                return self.view_of[1](self.view_of[0].get())
            whole = self.work().run()[0]
            whole = whole if self.is_last else whole.movedim(-1, self.form.dim)
            return whole.contiguous() if self.like.is_contiguous() else whole

    def become(self, real: Tensor) -> None:
        super().become(real)
        del self.recipe  # and with it the operands

    def taken_apart(self) -> tuple[Template, list[Tensor]] | None:
        """None if its rows share more than weights, which might differ between micro-batches."""
        recipe = self.recipe
        shared = [operand.value() for operand in recipe.operands if not operand.by_row]
        if not all(isinstance(tensor, torch.nn.Parameter) for tensor in shared):
            return None
        places, is_contiguous = tuple(map(id, shared)), self.like.is_contiguous()
        template = Template(str(recipe), places, self.form, is_contiguous, recipe.emptied(), shared)
        return template, [operand.value() for operand in recipe.by_row]


@dataclass(frozen=True)
class Template(pytree.Maker):
    """Makes the same wide tensor from other rows, such as those of all micro-batches."""

    text: str
    ids: tuple[int, ...] = field(repr=False)  # of the weights
    form: Form
    is_contiguous: bool = field(compare=False)
    recipe: Recipe = field(compare=False, repr=False)
    weights: list[Tensor] = field(compare=False, repr=False)

    def make(self, parts: list[Any]) -> Tensor:
        tensors = {True: iter(parts), False: iter(self.weights)}
        recipe = self.recipe.with_operands(
            {old: Operand(next(tensors[old.by_row]), old.by_row) for old in self.recipe.operands}
        )
        rows = Rows(recipe, self.form)
        if self.is_contiguous and not rows.is_last:
            rows = Rows(recipe, self.form, rows.like.contiguous())
        return rows.placeholder()


def rows_of(tensor: Any) -> Rows | None:
    """If it is the placeholder of a recipe that still holds."""
    value = tensor.value if type(tensor) is Lazy else None
    return value if isinstance(value, Rows) and value.is_pending else None
