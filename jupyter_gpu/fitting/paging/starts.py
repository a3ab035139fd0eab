"""What has to be put back before an operator that has failed runs again."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from jupyter_gpu.fitting.operators import Operator, flat_tensors
from jupyter_gpu.fitting.paging.extensions import is_an_extensions
from jupyter_gpu.fitting.utils import cards, rng
from jupyter_gpu.fitting.utils.rng import RngState

_OF_BATCHNORM = "running_mean", "running_var"
_OF_AN_OBSERVER = "running_min", "running_max"  # in quantization-aware training


class Start:
    """What an operator may have changed by the time that it fails, besides its results."""

    def __init__(self, operator: Operator, args: Any, kwargs: Any, device: torch.device) -> None:
        self._operator = operator
        self._given = operator.bind(args, kwargs)
        self._device = device
        self._rng_state: RngState | None = None
        self._statistics: list[tuple[Tensor, Tensor]] | None = None  # with their old values

    @staticmethod
    def matters(operator: Operator) -> bool:
        has_statistics = "running_mean" in operator.arguments or "running_min" in operator.writes
        return operator.is_seeded or has_statistics or is_an_extensions(operator)

    def keep(self) -> None:
        given = self._given
        if self._rng_state is None and self._may_draw():
            *_, of_the_device = rng.generators([self._device], host=False)
            self._rng_state = RngState([given.get("generator") or of_the_device])
        if self._statistics is None:
            names = _OF_BATCHNORM if given.get("training") else _OF_AN_OBSERVER
            found = flat_tensors([given.get(name) for name in names])
            self._statistics = [(tensor, tensor.clone()) for tensor in found]

    def restore(self) -> None:
        if self._rng_state and self._rng_state.torch_has_drawn():
            self._rng_state.restore()
        for tensor, values in self._statistics or ():
            tensor.copy_(values)

    def _may_draw(self) -> bool:
        if is_an_extensions(self._operator):  # which need not say so
            has_operands = bool(flat_tensors(self._given.values()))  # unlike the profiler's
            return has_operands and not cards.is_capturing()
        return self._operator.draws(self._given)
