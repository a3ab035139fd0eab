"""What has to be put back before an operator that has failed runs again."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from jupyter_gpu.fitting.operators import Operator, flat_tensors, is_foreign
from jupyter_gpu.fitting.utils import cards, host, rng
from jupyter_gpu.fitting.utils.rng import RngState

_SMALL = 1 << 16  # bytes
# Of the free memory, by which an operand is compared.
_SHARE_TO_CLONE = 1 / 16
_SHARE_IN_NEED = 1 / 5  # a kernel seldom takes more than five times its operand


class Start:
    """What an operator may have changed by the time that it fails, besides its results."""

    def __init__(self, operator: Operator, args: Any, kwargs: Any, device: torch.device) -> None:
        self._operator = operator
        self._given = operator.bind(args, kwargs)
        self._device = device
        self._rng_state: RngState | None = None
        # Operands, and their old values. None where those have not been kept.
        self._kept: list[tuple[Tensor, Tensor | None]] | None = None

    @staticmethod
    def matters(operator: Operator) -> bool:
        has_statistics = "running_mean" in operator.arguments or "running_min" in operator.writes
        return operator.is_seeded or has_statistics or _is_an_extensions_kernel(operator)

    def keep(self) -> None:
        if self._rng_state is None and (generators := self._generators()):
            self._rng_state = RngState(generators)
        if self._kept is None:
            self._kept = [(tensor, _copy_of(tensor)) for tensor in self._at_risk()]

    def restore(self) -> bool:
        """False if an operand may have been written to, and cannot be put back."""
        if self._rng_state and self._rng_state.torch_has_drawn():
            self._rng_state.restore()
        kept = self._kept or []
        for tensor, values in kept:
            if values is not None:
                tensor.copy_(values)
        return all(values is not None for _, values in kept)

    def _generators(self) -> list[Any]:
        """Those that it may draw from. An extension need not say that it draws."""
        own = [x for x in self._given.values() if isinstance(x, torch.Generator)]
        if _is_an_extensions_kernel(self._operator):
            return [] if cards.is_capturing() else own + rng.generators([self._device], host=False)
        if self._operator.draws(self._given):
            return own or rng.generators([self._device], host=False)[-1:]
        return []

    def _at_risk(self) -> list[Tensor]:
        """PyTorch's own kernels allocate before they write, except to running statistics."""
        operator, given = self._operator, self._given
        if _is_an_extensions_kernel(operator) or "running_min" in operator.writes:
            names = operator.writes
        else:
            names = ("running_mean", "running_var") if given.get("training") else ()
        return flat_tensors([given.get(name) for name in names])


def _is_an_extensions_kernel(operator: Operator) -> bool:
    """A collective is no kernel, and goes on after it has returned."""
    return is_foreign(operator.name) and "c10d" not in operator.name


def _copy_of(tensor: Tensor) -> Tensor | None:
    """It must not cost a cell that fits anything much, so a large one is copied only in need."""
    free = cards.unallocated(tensor.device) if tensor.is_cuda and tensor.nbytes > _SMALL else 0
    if tensor.nbytes <= max(_SMALL, _SHARE_TO_CLONE * free):
        return tensor.clone()
    is_in_need = tensor.nbytes > _SHARE_IN_NEED * free
    return host.copy(tensor) if is_in_need and host.has_room(tensor.nbytes) else None
