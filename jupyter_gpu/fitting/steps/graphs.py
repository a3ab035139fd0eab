"""The autograd graphs that the cell has built: which are still alive, and how to free them."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn

from torch import Tensor

from jupyter_gpu.fitting.utils import graph, heap, internals, pytree
from jupyter_gpu.fitting.utils.errors import FitbatchError

_KEY = "jupyter_gpu.mark"


@dataclass(eq=False)
class Mark:
    """It hangs on the node of a model's output, and dies with that."""

    step: int
    is_training: bool  # the model's flag


class Graphs:
    def __init__(self) -> None:
        self.alive: weakref.WeakSet[Mark] = weakref.WeakSet()
        self._first_node = internals.next_sequence_number()

    def mark(self, result: Any, step: int, is_training: bool) -> weakref.ref[Mark] | None:
        """None if the result has no graph that can be seen."""
        with internals.no_torch_function():
            nodes: list[Any] = [
                tensor.grad_fn for tensor in pytree.tensors_in(result) if tensor.grad_fn
            ]
        if not nodes:
            return None
        mark = Mark(step, is_training)
        for node in nodes:
            node.metadata[_KEY] = mark
        self.alive.add(mark)
        return weakref.ref(mark)

    def drop(self, is_in_the_way: Callable[[Tensor], bool] = lambda _: True) -> None:
        """Frees what they have saved, although the user may still hold them.

        A graph from before the cell is left as it is, even where a step went on from it.
        """

        def is_the_cells(node: internals.Node) -> bool:
            return internals.sequence_number(node) >= self._first_node

        with internals.no_modes():
            roots = [tensor.grad_fn for tensor in heap.tensors_with_a_graph()]
            for node in graph.walk(roots, is_the_cells):
                if any(map(is_in_the_way, internals.peek_saved(node))):
                    internals.replace_saved(node, lambda _: None, _dropped)


def _dropped(_: object) -> NoReturn:
    raise FitbatchError(
        "%%fitbatch freed this graph's activations, for which neither the device nor the host had "
        "room. Run the forward again."
    )
