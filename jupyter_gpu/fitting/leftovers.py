"""Frees what an earlier cell's failed step still holds.

A cell usually gets `%%fitbatch` because it has just run out of memory. Its traceback then keeps the
variables of every function that the error passed through, and the loop's own variables, such as
`loss`, keep the rest of the graph. Together that is most of the card.

The frames of an OOM are emptied as the cell starts, since only a debugger can miss them. The graph
is left until memory runs out, because the new cell might yet go on from it.
"""

from __future__ import annotations

import gc
import sys
import traceback
import weakref

import torch
from torch import Tensor

from jupyter_gpu.fitting import errors, graph, internals, memory, tree


class Leftovers:
    def __init__(self) -> None:
        self._roots: list[weakref.ref[Tensor]] = []  # of the failed step's graph
        self._due = True
        error = _last_error()
        if error is None or errors.classify(error) == "never" or errors.has_tag(error, "emptied"):
            return
        errors.tag(error, "emptied")
        self._roots = [weakref.ref(t) for t in _tensors_of(error) if t.grad_fn is not None]
        errors.clear_frames(error)
        gc.collect()
        memory.empty_cache()  # the failed step's blocks would be cut up for whatever comes first

    @property
    def holds_a_graph(self) -> bool:
        return any(root() is not None for root in self._roots)

    def free(self) -> int:
        """At the first OOM. Returns the bytes that came back, as far as they can be counted."""
        if not self._due:
            return 0
        self._due, freed, before = False, graph.Freed(), _allocated()
        roots, self._roots = self._roots, []
        with internals.as_plain_tensors():
            graph.drop([t.grad_fn for root in roots if (t := root()) is not None], 0, (), freed)
        if error := _last_error():  # of any kind: an interrupted step holds as much
            memory.release(error, None, freed)
        gc.collect()
        memory.empty_cache()
        return max(before - _allocated(), freed.total())


def _last_error() -> BaseException | None:
    """IPython and Python's own prompt both keep it here."""
    error = getattr(sys, "last_value", None)
    return error if isinstance(error, BaseException) else None


def _tensors_of(error: BaseException) -> list[Tensor]:
    """The variables of its frames. In a cell's frame, those that the failed statement names."""
    values = [
        frame.f_locals.get(name)
        for link in errors.chain(error)
        for frame, _ in traceback.walk_tb(link.__traceback__)
        for name in (frame.f_code.co_names if frame.f_locals is frame.f_globals else frame.f_locals)
    ]
    return list(tree.tensors_among(values))


def _allocated() -> int:
    cards = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    return sum(map(torch.cuda.memory_allocated, cards))
