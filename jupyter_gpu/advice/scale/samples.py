"""Follows a batch's samples through the operators of a forward, by the engine's table of axes."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from jupyter_gpu.fitting import operators
from jupyter_gpu.fitting.operators import SUMMED, Use
from jupyter_gpu.fitting.programs import Shard, View, locate, shard_of
from jupyter_gpu.fitting.utils import host, internals
from jupyter_gpu.patching import Undo


def share_kept_apart(
    forward: Callable[[], object], inputs: Iterable[tuple[Tensor, int | None]]
) -> float:
    """How much of the forward keeps the samples apart, which lie along those dimensions."""
    follower = _Follower()
    for tensor, dim in inputs:
        if dim is not None:
            follower.mark(tensor, dim, outer=1, samples=tensor.shape[dim])
    with Undo(lambda: internals.remove_dispatch_mode(follower)):
        internals.insert_dispatch_mode(follower)
        forward()
    return 1 if follower.first_to_mix is None else follower.first_to_mix / follower.count


class _Follower(internals.DispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.count = 0  # of the operators so far
        self.first_to_mix: int | None = None
        # With None for a sum over the samples, which must not meet them again.
        self._shards: weakref.WeakKeyDictionary[torch.UntypedStorage, Shard | None] = (
            weakref.WeakKeyDictionary()
        )

    def mark(self, tensor: Tensor, dim: int, outer: int, samples: int) -> None:
        if dim >= 0 and (shard := shard_of(View.of(tensor), dim, outer, samples)):
            self._shards[internals.storage_of(tensor)] = shard
        elif dim == SUMMED:
            self._shards[internals.storage_of(tensor)] = None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operators.is_for_a_subclass(types):
            return NotImplemented
        kwargs, operator = kwargs or {}, operators.operator_of(func)
        if operator.is_composite:
            return internals.decompose(self, func, args, kwargs)
        result = func(*args, **kwargs)
        if not operator.is_view:
            given = operator.bind(args, kwargs)
            operands, results = operators.named_tensors(given), operators.results_in(result)
            use = Use(operator.name, operator.is_pointwise, given, operands, results)
            if self.first_to_mix is None and not self._keeps_them_apart(use):
                self.first_to_mix = self.count
            self.count += 1
        return result

    def _keeps_them_apart(self, use: Use) -> bool:
        """And marks its results."""
        found = {
            index: self._shards[internals.storage_of(tensor)]
            for index, (_, tensor) in enumerate(use.operands)
            if host.is_array(tensor) and internals.storage_of(tensor) in self._shards
        }
        if not found or use.name.startswith("new_"):  # which reads no data
            return True
        # A loss, or the answer to `mask.any()`.
        is_a_total = all(math.prod(result.shape) == 1 for result in use.results)
        if is_a_total or not any(found.values()):
            for result in use.results:
                self.mark(result, SUMMED, outer=1, samples=1)
            return True
        shards = {index: shard for index, shard in found.items() if shard}
        places = {i: locate(shard, View.of(use.operands[i][1])) for i, shard in shards.items()}
        if len(shards) < len(found) or not all(places.values()):
            return False
        dims = {index: place.dim for index, place in places.items() if place}
        outer = next(place.outer for place in places.values() if place)
        for axis in operators.axes(use) or ():
            if all(axis.ins[index] == dim for index, dim in dims.items()):
                for result, dim in zip(use.results, axis.outs, strict=True):
                    self.mark(result, dim, outer, next(iter(shards.values())).samples)
                return True
        return False
