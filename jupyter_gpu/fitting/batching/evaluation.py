"""Runs a call on other inputs than its own, and sets its built-in losses apart."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import dataclass
from operator import is_
from typing import Any

from torch import Tensor

from jupyter_gpu.fitting.batching import losses
from jupyter_gpu.fitting.batching.losses import OnLoss
from jupyter_gpu.fitting.capture import Call
from jupyter_gpu.fitting.utils import internals, modes, pytree
from jupyter_gpu.fitting.utils.errors import CannotSplit, blamed_on
from jupyter_gpu.patching import Replaced


@dataclass
class Result:
    """What one run of a call returned. The built-in losses inside it are set apart as `terms`."""

    spec: pytree.TreeSpec
    leaves: list[Any]
    terms: list[losses.Term]

    def formulas(self) -> list[losses.Formula | None]:
        return [x.formula if isinstance(x, losses.Traced) else None for x in self.leaves]


def evaluate(call: Call, leaves: list[Any], on_loss: OnLoss | None) -> Result:
    """Runs the call on these leaves. Any beyond its own stand for its computed weights.

    With `on_loss`, built-in losses are collected, and each is computed through it.
    """
    args, kwargs = arguments = pytree.build(call.spec, leaves)
    versions = [internals.version(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
    terms: list[losses.Term] = []
    places = call.computed_weights()
    stand_ins = leaves[call.count :]
    with ExitStack() as stack:
        stack.enter_context(modes.one_thread())  # for a forward that takes a gradient
        if places:
            swaps = [
                (home, key, new) for (home, key, _), new in zip(places, stand_ins, strict=True)
            ]
            stack.enter_context(Replaced(swaps))  # type: ignore[arg-type]
        if on_loss:
            unbatched = {
                id(x): i for i, x in enumerate(leaves) if isinstance(x, Tensor) and not x.dim()
            }
            stack.enter_context(losses.collecting(terms, unbatched, on_loss))
        with blamed_on("model"):
            returned = call.function(*args, **kwargs)
        parts = pytree.Tree(returned)
    after = pytree.Tree(arguments)
    if not pytree.same(after.spec, call.spec) or not all(map(is_, after.leaves, leaves)):
        raise CannotSplit("its forward changes an object that it is given")
    if versions != [internals.version(leaf) for leaf in leaves if isinstance(leaf, Tensor)]:
        raise CannotSplit("its forward changes its input in place")
    return Result(parts.spec, parts.leaves, terms)
