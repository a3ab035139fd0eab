"""Watches the backward passes that an expression runs by itself, as a training step does."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from jupyter_gpu.advice.scale.expression import tensors_in
from jupyter_gpu.patching import Patched, Undo


class Enough(BaseException):
    """Ends a training step early. It is no `Exception`, which the step itself might catch."""

    def __init__(self, loss: Any = None) -> None:
        super().__init__()
        self.loss = loss


def _replacing_backward(replacement: Callable[..., None]) -> Patched:
    """For this thread. `Tensor.backward` ends in the function that is replaced."""
    original, thread = torch.autograd.backward, threading.get_ident()

    def backward(*args: Any, **kwargs: Any) -> None:
        chosen = replacement if threading.get_ident() == thread else original
        chosen(*args, **kwargs)

    return Patched([(torch.autograd, "backward", backward)])


def up_to_the_loss(run: Callable[[], Any]) -> Any:
    """The result of `run`, or the loss on which it first calls `backward`."""

    def stop(tensors: Any, *_: Any, **__: Any) -> None:
        raise Enough(tensors)

    try:
        with _replacing_backward(stop):
            return run()
    except Enough as enough:
        return enough.loss


@contextlib.contextmanager
def own_backwards(weights: Iterable[Tensor], after_each: Callable[[], None]) -> Iterator[None]:
    """Lets them run, and afterwards gives each leaf but `weights` the gradient that it had."""
    original = torch.autograd.backward
    borrowed = {id(weight) for weight in weights}
    others: dict[int, tuple[Tensor, Tensor | None]] = {}
    depth = 0

    def backward(tensors: Any, *args: Any, **kwargs: Any) -> None:
        nonlocal depth
        for leaf in _leaves(tensors_in(tensors)):
            if id(leaf) not in borrowed and id(leaf) not in others:
                others[id(leaf)] = leaf, leaf.grad
                leaf.grad = None  # or autograd would add to the user's tensor in place
        depth += 1
        try:
            original(tensors, *args, **kwargs)
        finally:
            depth -= 1
        if not depth:  # a reentrant checkpoint runs a backward within the backward
            after_each()

    def restore() -> None:
        for leaf, gradient in others.values():
            leaf.grad = gradient

    with Undo(restore), _replacing_backward(backward):
        yield


def _leaves(roots: list[Tensor]) -> Iterator[Tensor]:
    yield from (root for root in roots if root.is_leaf and root.requires_grad)
    pending: list[Any] = [root.grad_fn for root in roots]
    seen = set()
    while pending:
        node = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        pending += [parent for parent, _ in node.next_functions]
        if isinstance(leaf := getattr(node, "variable", None), Tensor):
            yield leaf
