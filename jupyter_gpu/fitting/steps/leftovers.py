"""Clears away what an earlier cell's failed step has left.

A cell usually gets `%%fitbatch` because it has just run out of memory. Its traceback then keeps the
variables of every function that the error passed through, and the loop's own variables, such as
`loss`, keep the rest of the graph. Together that is most of the card. An interrupt leaves as much,
and a typo may have become the last error since.

So after an error of any kind, every graph that is alive as the cell starts is suspect. It is left
alone until memory runs out, because the cell might go on from it. For the same reason its
activations then move to the host, or stay where they are if that has no room. The frames
of an OOM are emptied at once, since only a debugger can miss them.

A backward that ran out of memory has also given some weights a gradient and others none. A loop
that calls `zero_grad()` last would add to those, so they are cleared.
"""

from __future__ import annotations

import gc
import sys
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from jupyter_gpu.fitting.utils import cards, errors, graph, heap, host, internals, pytree
from jupyter_gpu.oom import classify, clear_frames

_unfinished: Any = WeakIdKeyDictionary()  # for such a gradient, its weight and its version


def note_failure(error: BaseException) -> None:
    """While the error still has its frames: notes the gradients of a backward that it cut short."""
    if classify(error) == "never" or errors.has_tag(error, "noted"):
        return  # the gradients that are there later may be good ones
    errors.tag(error, "noted")
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_code.co_name == "backward" and frame.f_globals is vars(torch.autograd):
            for leaf in graph.leaves_of(pytree.tensors_in(frame.f_locals.get("tensors"))):
                if leaf.grad is not None and leaf.grad not in _unfinished:
                    _unfinished[leaf.grad] = weakref.ref(leaf), internals.version(leaf.grad)


def _clear_unfinished(say: Callable[[str], None]) -> None:
    """Those that nobody has replaced, zeroed or added to since."""
    stale = [
        weight
        for gradient, (leaf, version) in list(_unfinished.items())
        if (weight := leaf()) is not None
        if weight.grad is gradient and internals.version(gradient) == version
    ]
    _unfinished.clear()
    for weight in stale:
        weight.grad = None
    if stale:
        say("An earlier backward ran out of memory half way, so its gradients have been cleared.")


class Leftovers:
    """Made as a cell starts."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self._roots: list[weakref.ref[Tensor]] = []  # of the suspect graphs
        self._is_due = True
        error = _last_error()
        if error is not None and not errors.has_tag(error, "seen"):
            errors.tag(error, "seen")
            note_failure(error)
            if classify(error) != "never":
                clear_frames(error)
            gc.collect()
            cards.empty_cache()  # or whatever comes first would keep the failed step's segments
            self._roots = [weakref.ref(tensor) for tensor in heap.tensors_with_a_graph()]
        _clear_unfinished(say)

    def free(self) -> int:
        """At the first OOM. Returns the bytes that came back, as far as they can be counted."""
        if not self._is_due:
            return 0
        self._is_due = False
        before = cards.allocated_on_all()
        if error := _last_error():
            clear_frames(error)
        gc.collect()
        roots, self._roots = self._roots, []
        freed = _offload([tensor for root in roots if (tensor := root()) is not None])
        cards.empty_cache()
        return max(before - cards.allocated_on_all(), freed)


def _last_error() -> BaseException | None:
    """IPython and Python's own prompt both keep it here."""
    error = getattr(sys, "last_value", None)
    return error if isinstance(error, BaseException) else None


def _offload(roots: list[Tensor]) -> int:
    """Returns the bytes of the storages that have come free."""
    hooks = host.OffloadSaved()
    storages: dict[int, tuple[weakref.ref[torch.UntypedStorage], int]] = {}

    def can_leave(tensor: Tensor) -> bool:
        return host.is_worth_moving(tensor) and host.has_room(tensor.nbytes)

    def pack(tensor: Tensor) -> Any:
        if host.is_dense(tensor):
            storage = internals.storage_of(tensor)
            storages[id(storage)] = weakref.ref(storage), storage.nbytes()
        return hooks.pack_hook(tensor)

    with internals.as_plain_tensors():
        for node in sorted(graph.walk(t.grad_fn for t in roots), key=internals.sequence_number):
            internals.replace_saved(node, pack, hooks.unpack_hook, can_leave)
    return sum(size for storage, size in storages.values() if storage() is None)
