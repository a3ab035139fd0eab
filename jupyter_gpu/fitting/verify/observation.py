"""Looks for side effects in a real call, which runs as it would without that."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from jupyter_gpu.fitting.batching import rows_of
from jupyter_gpu.fitting.capture import Call
from jupyter_gpu.fitting.utils import internals, pytree, subclasses
from jupyter_gpu.fitting.verify.record import Root
from jupyter_gpu.fitting.verify.rehearsal import has_survivors
from jupyter_gpu.fitting.verify.trace import Trace
from jupyter_gpu.fitting.verify.tracing import TAKES_AN_ADDRESS, Tracing


class Observation:
    """A forward with side effects is never rehearsed, checkpointed, or left to a rewind."""

    def __init__(self) -> None:
        self.effect: str | None = None
        self.only_takes_addresses = False  # as Triton does. What its kernel then writes is unknown
        self.trace: Trace | None = None  # while the call runs
        self._culprits: set[int] | None = set()  # None if any module may be one
        self._strays: list[Root] = []

    def run(self, call: Call, function: Callable[[], Any]) -> Any:
        trace = self.trace = Trace(
            call.leaves,
            call.snapshot.buffers.covers,
            strict=False,
            may_seed=call.anatomy.is_adapted,
        )
        try:
            with Tracing(trace).around():
                result = function()
        finally:
            self.effect, self.trace = trace.effect, None
            self.only_takes_addresses = trace.is_on and trace.effects == {TAKES_AN_ADDRESS}
            self._culprits = trace.culprits if trace.is_on else None
        kept = pytree.Tree(
            (result, list(call.snapshot.changes().values()), call.args, call.kwargs), _opened
        )
        tensors = [*kept.leaves, *call.snapshot.buffers.now()]
        with internals.no_torch_function():
            known = {
                trace.value_of(tensor).root for tensor in tensors if isinstance(tensor, Tensor)
            }
        self._strays = [
            Root(0, r.storage, True, r.from_inputs) for r in trace.roots if r not in known
        ]
        return result

    def acquits(self, module: nn.Module) -> bool:
        """Whether no side effect was seen within this part of the model."""
        return self._culprits is not None and id(module) not in self._culprits

    def inherit(self, other: Observation) -> None:
        """From an earlier run of the cell, whose modules may be gone."""
        self.effect, self._culprits = other.effect, None if other.effect else set()
        self.only_takes_addresses = other.only_takes_addresses

    def is_clean(self) -> bool:
        """Whether it is certain already that `conclude` will find nothing."""
        return not (self.effect or has_survivors(self._strays))

    def conclude(self) -> None:
        """Once the call's graph is gone, nothing that it made from the batch should be left."""
        strays, self._strays = self._strays, []
        if has_survivors(strays):
            self._culprits = None
            self.only_takes_addresses = False
            self.effect = self.effect or "its forward leaves a tensor outside the model"


def _opened(tensor: Tensor) -> tuple[pytree.Maker, list[Any]] | None:
    """What a result holds besides its own values."""
    if rows := rows_of(tensor):
        return pytree.Maker(), [operand.tensor for operand in rows.recipe.operands]
    if subclasses.is_dressed(tensor):
        return pytree.Maker(), [subclasses.bare(tensor), dict(vars(tensor))]
    return None
