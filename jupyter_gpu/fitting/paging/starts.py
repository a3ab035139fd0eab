"""What has to be put back before an operator that has failed runs again."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from jupyter_gpu.fitting.operators import Operator, flat_tensors
from jupyter_gpu.fitting.utils import rng
from jupyter_gpu.fitting.utils.rng import RngState


class Start:
    """What an operator may have changed by the time that it fails, besides its results."""

    def __init__(self, operator: Operator, args: Any, kwargs: Any, device: torch.device) -> None:
        self._operator, self._given, self._device = operator, operator.bind(args, kwargs), device
        self._rng_state: RngState | None = None
        self._statistics: list[tuple[Tensor, Tensor]] | None = None

    @staticmethod
    def matters(operator: Operator) -> bool:
        return operator.is_seeded or "running_mean" in operator.arguments

    def keep(self) -> None:
        given = self._given
        if self._rng_state is None and self._operator.draws(given):
            own = given.get("generator")
            self._rng_state = RngState([own] if own else rng.generators([self._device], False)[-1:])
        if self._statistics is None and given.get("training"):
            found = flat_tensors([given.get("running_mean"), given.get("running_var")])
            self._statistics = [(tensor, tensor.clone()) for tensor in found]

    def restore(self) -> None:
        if self._rng_state and self._rng_state.torch_has_drawn():
            self._rng_state.restore()
        for tensor, values in self._statistics or ():
            tensor.copy_(values)
