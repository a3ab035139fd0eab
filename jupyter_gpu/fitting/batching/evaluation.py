"""Runs a call on other inputs than its own, and takes its result apart."""

from __future__ import annotations

from collections.abc import MutableMapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass
from operator import is_
from typing import Any, NamedTuple

from torch import Tensor

from jupyter_gpu.fitting.batching import losses, rows
from jupyter_gpu.fitting.batching.collecting import Collector
from jupyter_gpu.fitting.capture import Call
from jupyter_gpu.fitting.utils import internals, modes, placeholder, pytree, subclasses
from jupyter_gpu.fitting.utils.errors import CannotSplit, blamed_on
from jupyter_gpu.fitting.utils.placeholder import Lazy
from jupyter_gpu.patching import Replaced


@dataclass
class Result:
    """What one run of a call returned. Its figures for the whole batch are set apart as `terms`."""

    spec: pytree.TreeSpec
    leaves: list[Any]
    terms: list[losses.Term]

    def formulas(self) -> list[losses.Formula | None]:
        return [x.formula if isinstance(x, losses.Traced) else None for x in self.leaves]

    def makers(self) -> tuple[pytree.Maker, ...]:
        kinds = (node.kind for node in pytree.containers(self.spec))
        return tuple(kind for kind in kinds if isinstance(kind, pytree.Maker))


class Filled(NamedTuple):
    """In place of a result, from a forward that returns the dictionary that it was given."""

    entries: dict[Any, Any]  # that it has set


def taken_apart(result: Any) -> pytree.Tree:
    """Its leaves are plain tensors: hidden states in place of logits, and no subclass."""
    return pytree.Tree(result, _opened)


def _opened(tensor: Tensor) -> tuple[pytree.Maker, list[Any]] | None:
    if (found := rows.rows_of(tensor)) and (parts := found.taken_apart()):
        return parts[0], list(parts[1])
    if type(tensor) is Lazy:
        real = placeholder.materialize(tensor)
        return None if real is tensor else (subclasses.Dress(Tensor), [real, {}])
    if isinstance(tensor, losses.Traced) or not subclasses.is_dressed(tensor):
        return None
    return subclasses.Dress(type(tensor)), [subclasses.bare(tensor), dict(vars(tensor))]


def evaluate(
    call: Call,
    leaves: list[Any],
    collector: Collector | None,
    around: AbstractContextManager[Any] | None = None,
) -> Result:
    """Runs the call on these leaves. Any beyond its own stand for its computed weights."""
    args, kwargs = arguments = pytree.build(call.spec, leaves)
    given = dict(args[0]) if args and isinstance(args[0], MutableMapping) else None
    versions = [internals.version(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
    places = call.computed_weights()
    stand_ins = leaves[call.count :]
    with ExitStack() as stack:
        stack.enter_context(modes.one_thread())  # for a forward that takes a gradient
        stack.enter_context(rows.deferring_head(call.weights, call.tile_budget))
        stack.enter_context(call.context())
        stack.enter_context(internals.with_subclasses())
        if places:
            swaps = [
                (home, key, new) for (home, key, _), new in zip(places, stand_ins, strict=True)
            ]
            stack.enter_context(Replaced(swaps))  # type: ignore[arg-type]
        if collector:
            unbatched = {
                id(x): i for i, x in enumerate(leaves) if isinstance(x, Tensor) and not x.dim()
            }
            stack.enter_context(collector.collecting(unbatched))
        with blamed_on("model"), around or nullcontext():
            returned = call.function(*args, **kwargs)
        if given is not None and returned is args[0] and given.keys() <= returned.keys():
            returned = Filled({k: x for k, x in returned.items() if given.get(k, given) is not x})
            for key in returned.entries.keys() - given.keys():
                del args[0][key]
            args[0].update(given)
        parts = taken_apart(returned)
    after = pytree.Tree(arguments)
    if not pytree.same(after.spec, call.spec) or not all(map(is_, after.leaves, leaves)):
        raise CannotSplit("its forward changes an object that it is given")
    if versions != [internals.version(leaf) for leaf in leaves if isinstance(leaf, Tensor)]:
        raise CannotSplit("its forward changes its input in place")
    return Result(parts.spec, parts.leaves, collector.terms if collector else [])


def handed_back(call: Call, result: Any) -> Any:
    """What the caller gets for the joined result."""
    if not isinstance(result, Filled):
        return result
    call.args[0].update(result.entries)
    return call.args[0]
