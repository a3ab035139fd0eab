"""Lets a model run, on any device, and leaves no trace in it or in the random generators."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, UntypedStorage, nn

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
            undo.callback(restore_entries, state, dict(state))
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


def restore_entries(table: dict[str, Any], saved: dict[str, Any]) -> None:
    table.update(saved)
    for name in table.keys() - saved.keys():
        del table[name]


class WriteGuard:
    """Undoes writes into tensors that were there before, which it is told of by a `Tracer`.

    A forward may change its own weights (`max_norm`, a moving codebook), and a training step
    anything: weights by a hand-written update, an averaged model, another model's statistics.
    """

    def __init__(self) -> None:
        # Weak, so that the copies which a measurement makes of buffers and inputs can be freed.
        self._saved: WeakKeyDictionary[UntypedStorage, UntypedStorage] = WeakKeyDictionary()

    def before_write(self, storage: UntypedStorage) -> None:
        if storage not in self._saved and _has_data(storage):
            self._saved[storage] = _bytes(storage).to("cpu", copy=True).untyped_storage()

    def restore(self) -> None:
        for storage, original in list(self._saved.items()):
            # An operator with `out=` may have made it larger.
            _bytes(storage)[: original.nbytes()].copy_(_bytes(original))


def _has_data(storage: UntypedStorage) -> bool:
    try:
        return bool(storage.data_ptr())
    except RuntimeError:  # a wrapper subclass's storage is only a size
        return False


def _bytes(storage: UntypedStorage) -> Tensor:
    """A tensor of its own, so that writing to it moves no version counter of the user's."""
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
