"""Lets a model run, on any device, and leaves no trace in it or in the random generators."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from jupyter_gpu.advice.scale.expression import tensors_in
from jupyter_gpu.fitting.utils import internals, modes, rng
from jupyter_gpu.patching import Undo


def random_state_kept(gpus: Iterable[int] = ()) -> Undo:
    cards = [torch.device("cuda", index) for index in gpus]
    return Undo(rng.RngState(rng.generators(cards)).restore)


@contextlib.contextmanager
def borrowed(
    roots: Iterable[nn.Module], device: torch.device, training: bool
) -> Iterator[list[nn.Parameter]]:
    """Swaps in parameters without gradients or hooks, and copies of all other state.

    A parameter that is on `device` already shares its memory with the original, so that a model
    which fills half of the card can still be measured.
    """
    roots = list(roots)
    twins: dict[int, Any] = {}

    def twin(tensor: Tensor) -> Tensor:
        if id(tensor) not in twins:
            is_weight = isinstance(tensor, nn.Parameter)
            data = tensor.data.to(device, copy=not is_weight)
            if is_weight:
                data = nn.Parameter(data, tensor.requires_grad)
                vars(data).update(vars(tensor))  # quantized layers keep their scales there
            twins[id(tensor)] = data
        return twins[id(tensor)]  # type: ignore[no-any-return]

    with contextlib.ExitStack() as undo:
        undo.enter_context(modes.uncompiled())
        # A model in training mode may hold layers that were frozen on purpose.
        switched = {m for root in roots if not (training and root.training) for m in root.modules()}
        for module in dict.fromkeys(m for root in roots for m in root.modules()):
            state = vars(module)
            undo.callback(_restore, state, dict(state))
            for name, value in list(state.items()):
                if isinstance(value, Tensor):
                    state[name] = twin(value)
                elif type(value) in (list, dict) and name != internals.CHILDREN_KEY:
                    state[name] = value.copy()
            for registry in (state[name] for name in internals.TENSOR_KEYS if name in state):
                for name, tensor in list(registry.items()):
                    if tensor is not None:
                        undo.callback(registry.__setitem__, name, tensor)
                        registry[name] = twin(tensor)
            if module in switched:  # not train(), whose overrides may merge weights
                undo.callback(setattr, module, "training", module.training)
                module.training = training
        yield [tensor for tensor in twins.values() if isinstance(tensor, nn.Parameter)]


def _restore(state: dict[str, Any], saved: dict[str, Any]) -> None:
    state.update(saved)
    for name in state.keys() - saved.keys():
        del state[name]


class WeightGuard:
    """Undoes writes that a forward makes to its own weights (`max_norm`, a moving codebook)."""

    def __init__(self, roots: Iterable[nn.Module]) -> None:
        self._weights: dict[int, list[Tensor]] = {}
        for weight in (weight for root in roots for weight in root.parameters()):
            self._weights.setdefault(id(weight.untyped_storage()), []).append(weight)
        self._saved: list[tuple[Tensor, Tensor]] = []

    def before_write(self, target: object) -> None:
        for tensor in tensors_in(target):
            if tensor.layout == torch.strided:
                for weight in self._weights.pop(id(tensor.untyped_storage()), ()):
                    self._saved.append((weight, weight.data.to("cpu", copy=True)))

    def restore(self) -> None:
        for weight, original in self._saved:
            weight.data.copy_(original)
