"""A graph of steps that computes any rows of a wide tensor from the same rows of its operands."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from jupyter_gpu.fitting.utils import internals, modes, placeholder, pytree
from jupyter_gpu.fitting.utils.errors import mark_unrecoverable
from jupyter_gpu.fitting.utils.modes import Settings
from jupyter_gpu.fitting.utils.placeholder import Lazy

_NOTHING = torch.empty(0, device="meta")
_unkept: weakref.WeakSet[Operand] = weakref.WeakSet()  # the shared ones, as they were given


class Node:
    """An operand or a step."""


class Operand(Node):
    """`by_row`, its shape is that of the rows and one more dimension. Or else all share it."""

    def __init__(self, tensor: Tensor, by_row: bool) -> None:
        self.tensor, self.by_row = tensor, by_row
        self._version = None if type(tensor) is Lazy else internals.version(tensor)
        self._checksum: Tensor | None = None
        if not by_row and tensor is not _NOTHING:
            _unkept.add(self)

    def value(self) -> Tensor:
        if self._version is not None:
            placeholder.check_unchanged([(self.tensor, self._version)])
        if self._checksum is not None and not torch.equal(self._checksum, _checksum(self.tensor)):
            raise mark_unrecoverable(
                None,
                "a model's frozen weights were changed before its logits from an earlier step "
                "were used. Use the logits first.",
            )
        return self.tensor

    def keep(self) -> None:
        if internals.version(self.tensor) != self._version:
            return
        if self.tensor.requires_grad:
            with Settings(grad=True).applied():
                self.tensor = self.tensor.clone()
            self._version = internals.version(self.tensor)
        else:
            self.tensor, self._checksum = self.tensor.detach(), _checksum(self.tensor)


def _checksum(tensor: Tensor) -> Tensor:
    with Settings(grad=False).applied():
        return tensor.sum(-1).nan_to_num()


def keep_weights() -> None:
    """Before anything may update them: those of each recipe that somebody still holds."""
    for operand in list(_unkept):
        operand.keep()
        _unkept.discard(operand)


@dataclass(frozen=True, eq=False)
class Step(Node):
    """A torch function on a matrix of rows. Its arguments have a node in place of each tensor."""

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    settings: Settings

    def on(self, values: Callable[[Node], Any]) -> Any:
        args, kwargs = pytree.swap((self.args, self.kwargs), Node, values)
        with self.settings.applied():
            return self.function(*args, **kwargs)


class Recipe:
    """A step with all that it depends on, in an order in which they can be run."""

    def __init__(self, last: Step) -> None:
        self.last, self.steps, self.operands = last, list[Step](), list[Operand]()
        self._add(last)

    def _add(self, node: Node) -> None:
        if isinstance(node, Operand) and node not in self.operands:
            self.operands.append(node)
        elif isinstance(node, Step) and node not in self.steps:
            pytree.swap((node.args, node.kwargs), Node, self._add)
            self.steps.append(node)

    @property
    def by_row(self) -> list[Operand]:
        return [operand for operand in self.operands if operand.by_row]

    def run(self, tensors: list[Tensor]) -> Any:
        """From a tensor for each operand."""
        values: dict[Node, Any] = dict(zip(self.operands, tensors, strict=True))
        for step in self.steps:
            values[step] = step.on(values.__getitem__)
        return values[self.last]

    def with_operands(self, operands: dict[Operand, Operand]) -> Recipe:
        new: dict[Node, Node] = {old: operands.get(old, old) for old in self.operands}
        for step in self.steps:
            args, kwargs = pytree.swap((step.args, step.kwargs), Node, new.__getitem__)
            new[step] = last = Step(step.function, args, kwargs, step.settings)
        return Recipe(last)

    def with_rows(self, change: Callable[[Tensor], Tensor]) -> Recipe:
        return self.with_operands({x: Operand(change(x.value()), True) for x in self.by_row})

    def emptied(self) -> Recipe:
        """Without its tensors, for which it has to be given others."""
        return self.with_operands({x: Operand(_NOTHING, x.by_row) for x in self.operands})

    def __str__(self) -> str:
        """The same for two recipes that compute the same from their operands."""
        names = {node: f"%{i}" for i, node in enumerate((*self.operands, *self.steps))}
        return "; ".join(
            f"{step.function.__name__}{pytree.swap((step.args, step.kwargs), Node, names.get)}"
            f"{step.settings[:2]}"
            for step in self.steps
        )


def tried(step: Step, likes: Callable[[Node], Tensor]) -> Any:
    """Its result for no rows, which has the width and the dtype, as autocast chooses it."""
    with internals.no_modes(), modes.own_graph():
        return step.on(likes)
