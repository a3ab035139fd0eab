"""Looks through autograd graphs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor

from jupyter_gpu.fitting.utils.internals import Node


def node_of(tensor: Tensor) -> Any:
    """Its `grad_fn`, for a tensor that the cell may have no use for any more."""
    try:
        return tensor.grad_fn
    except RuntimeError:  # a view from `no_grad` or `chunk`, whose base has been changed since
        return None


def is_leaf(tensor: Tensor) -> bool:
    """False for a view whose `grad_fn` cannot be asked for."""
    try:
        return tensor.is_leaf
    except RuntimeError:
        return False


def gradient_of(tensor: Tensor) -> Tensor | None:
    return tensor.grad if is_leaf(tensor) else None


def walk(roots: Iterable[Node], enter: Callable[[Node], bool] | None = None) -> Iterator[Node]:
    waiting = [node for node in roots if node is not None]
    seen = set(waiting)
    waiting = list(seen)
    while waiting:
        node = waiting.pop()
        if enter is None or enter(node):
            yield node
            for parent, _ in node.next_functions:
                if parent not in seen and parent is not None:
                    seen.add(parent)
                    waiting.append(parent)


def leaves_of(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Those that a backward from the tensors gives a gradient."""
    tensors = [tensor for tensor in tensors if tensor.requires_grad]
    leaves = {id(tensor): tensor for tensor in tensors if tensor.grad_fn is None}
    for node in walk(tensor.grad_fn for tensor in tensors):
        if type(node).__name__ == "AccumulateGrad":
            leaves[id(node.variable)] = node.variable
    return list(leaves.values())
