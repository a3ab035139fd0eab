"""Looks through autograd graphs, frees them, and takes gradients without touching `.grad`."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NoReturn

import torch
from torch import Tensor

from jupyter_gpu.fitting.utils import host, internals, modes
from jupyter_gpu.fitting.utils.errors import CannotSplit, FitbatchError
from jupyter_gpu.fitting.utils.internals import Node
from jupyter_gpu.fitting.utils.modes import Settings
from jupyter_gpu.patching import Undo


class Dropped(FitbatchError):
    """A backward reached activations that were freed to make room."""

    def __init__(self) -> None:
        super().__init__(
            "%%fitbatch freed this graph's activations after an out-of-memory error. "
            "Run the forward again."
        )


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


def claim_derivative(results: Iterable[Tensor | None], sources: Iterable[Tensor]) -> None:
    """Counts the graph of a `create_graph=True` backward as made now, on this thread.

    A device thread has built it, and each thread numbers its nodes by itself. That backward is not
    moved to this thread, since the numbers also decide the order in which gradients are added.
    """
    older = set(walk(source.grad_fn for source in sources))
    roots = (result.grad_fn for result in results if result is not None)
    for node in walk(roots, lambda node: node not in older and leaf_of(node) is None):
        internals.renumber(node)


def leaf_of(node: Node) -> Tensor | None:
    return node.variable if type(node).__name__ == "AccumulateGrad" else None


def leaves_of(tensors: Iterable[Tensor], since: int = 0) -> list[Tensor]:
    """The leaves that the tensors depend on, through nodes made `since` that sequence number."""
    tensors = [tensor for tensor in tensors if tensor.requires_grad]
    leaves = {id(tensor): tensor for tensor in tensors if tensor.grad_fn is None}
    for node in walk(tensor.grad_fn for tensor in tensors):
        if (leaf := leaf_of(node)) is not None:
            leaves[id(leaf)] = leaf
        elif since and internals.sequence_number(node) < since:
            raise CannotSplit("it uses a tensor with a graph that it was not given as an argument")
    return list(leaves.values())


class Freed:
    """Counts the bytes that really come free, among the tensors that it was shown."""

    def __init__(self) -> None:
        self._storages: dict[int, tuple[weakref.ref[Any], int]] = {}

    def note(self, tensor: Tensor) -> None:
        # What NumPy owns cannot be resized, and is on the host.
        if host.is_dense(tensor) and (storage := internals.storage_of(tensor)).resizable():
            self._storages[id(storage)] = weakref.ref(storage), storage.nbytes()

    def total(self) -> int:
        return sum(size for storage, size in self._storages.values() if storage() is None)


def _dropped(*_: object) -> NoReturn:
    raise Dropped


def drop(roots: Iterable[Node], since: int, spare: Collection[Node], freed: Freed) -> None:
    """Frees what the nodes made `since` have saved, although the user may still hold the graph."""

    def is_ours(node: Node) -> bool:
        return internals.sequence_number(node) >= since and node not in spare

    for node in walk(roots, is_ours):
        internals.replace_saved(node, freed.note, _dropped)
        if forget := getattr(node, "forget_gradients", None):
            forget(freed)


def drop_checkpoints(spans: list[range], freed: Freed) -> None:
    """Frees the inputs of the user's checkpoints that were made within these sequence numbers."""
    if spans:
        internals.empty_checkpoints(
            lambda n: any(n in span for span in spans), freed.note, _dropped
        )


class Sinks(ExitStack):
    """Hands each leaf's gradient to `consume` as soon as it is known, so that none pile up.

    The user's hooks on those leaves are muted: they will see the whole batch's gradient later.
    """

    def __init__(self, consume: Callable[[Tensor, Tensor], None]) -> None:
        super().__init__()
        self._consume = consume
        self._tapped: set[int] = set()
        self._zeros: dict[tuple[torch.device, torch.dtype, torch.Size], Tensor] = {}
        self._open = False

    def tap(self, leaves: Iterable[Tensor]) -> None:
        new = [leaf for leaf in leaves if id(leaf) not in self._tapped]
        if not new:
            return
        users = [dict(internals.gradient_hooks(leaf)) for leaf in new]
        self.enter_context(Undo(functools.partial(self._untap, new, users)))
        for leaf in new:
            self._tapped.add(id(leaf))
            internals.gradient_hooks(leaf).clear()
            leaf.register_hook(functools.partial(self._swallow, leaf))

    def _untap(self, leaves: list[Tensor], users: list[dict[int, Any]]) -> None:
        """Also reached when an Undo that was entered earlier ends first."""
        for leaf, own in zip(leaves, users, strict=True):
            self._tapped.discard(id(leaf))
            hooks = internals.gradient_hooks(leaf)
            hooks.clear()
            hooks.update(own)

    def _swallow(self, leaf: Tensor, gradient: Tensor | None) -> Tensor | None:
        if not self._open or gradient is None:
            return None
        self._consume(leaf, gradient)
        if gradient.layout is not torch.strided:
            return None
        key = gradient.device, gradient.dtype, gradient.shape
        if key not in self._zeros:
            self._zeros[key] = gradient.new_zeros(()).expand(gradient.shape)
        return self._zeros[key]

    def backward(
        self,
        outputs: Sequence[Tensor],
        grad_outputs: Sequence[Tensor],
        inputs: Sequence[Tensor],
        leaves: Sequence[Tensor],
    ) -> Sequence[Tensor | None]:
        """Returns the gradients of `inputs`. Those of `leaves` are consumed."""
        if not outputs or not (inputs or leaves):
            return [None] * len(inputs)
        self.tap(leaves)
        self._open = True
        try:
            # On this thread, which is the one whose hooks and reads are being watched.
            with Settings(grad=False).applied(), modes.one_thread():
                found = torch.autograd.grad(
                    outputs, [*inputs, *leaves], grad_outputs, allow_unused=True
                )
        finally:
            self._open = False
        return found[: len(inputs)]
