"""What has to be put back before an operator that has failed runs again."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from jupyter_gpu.fitting.operators import Operator, flat_tensors, is_foreign
from jupyter_gpu.fitting.utils import cards, host, rng
from jupyter_gpu.fitting.utils.rng import RngState

_SMALL = 1 << 16  # bytes
_SHARE_OF_FREE = 1 / 16


class Start:
    """What an operator may have changed by the time that it fails, besides its results."""

    def __init__(self, operator: Operator, args: Any, kwargs: Any, device: torch.device) -> None:
        self._operator = operator
        self._given = operator.bind(args, kwargs)
        self._device = device
        self._rng_state: RngState | None = None
        self._kept: list[tuple[Tensor, Tensor]] | None = None  # operands, and their old values

    @staticmethod
    def matters(operator: Operator) -> bool:
        has_statistics = "running_mean" in operator.arguments or "running_min" in operator.writes
        return operator.is_seeded or has_statistics or _may_write_and_then_fail(operator)

    def keep(self) -> None:
        given = self._given
        if self._rng_state is None and self._operator.draws(given):
            own = given.get("generator")
            self._rng_state = RngState([own] if own else rng.generators([self._device], False)[-1:])
        if self._kept is None:
            self._kept = [(tensor, _copy_of(tensor)) for tensor in self._at_risk()]

    def restore(self) -> None:
        if self._rng_state and self._rng_state.torch_has_drawn():
            self._rng_state.restore()
        for tensor, values in self._kept or ():
            tensor.copy_(values)

    def _at_risk(self) -> list[Tensor]:
        """PyTorch's own kernels allocate before they write, except to running statistics."""
        operator, given = self._operator, self._given
        if _may_write_and_then_fail(operator) or "running_min" in operator.writes:
            names = operator.writes
        else:
            names = ("running_mean", "running_var") if given.get("training") else ()
        return flat_tensors([given.get(name) for name in names])


def _may_write_and_then_fail(operator: Operator) -> bool:
    """An extension's kernel may. A collective is no kernel, and goes on after it has returned."""
    return bool(operator.writes) and is_foreign(operator.name) and "c10d" not in operator.name


def _copy_of(tensor: Tensor) -> Tensor:
    """On the device only if that is sure to leave the operator its room."""
    if tensor.nbytes <= _SMALL:
        return tensor.clone()
    if tensor.is_cuda and tensor.nbytes < _SHARE_OF_FREE * cards.unallocated(tensor.device):
        return tensor.clone()
    return host.copy(tensor)
