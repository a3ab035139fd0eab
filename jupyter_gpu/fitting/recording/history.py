"""The operators of a step that runs for real, so that its activations can become pending after all.

It refers to storages weakly, and so keeps nothing alive. When paging has no room left, the same
operators are recorded, in their order, on pending *twins* of the storages that they made:

    an operand has a twin                       the twin is read
    it has none, is alive and is unchanged      the real storage is read
    otherwise                                   the operator is passed over, and has no twins

A storage that has a twin at the end needs its data no longer.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from jupyter_gpu.fitting.operators import BATCHNORM, Operator, is_foreign, named_tensors, results_in
from jupyter_gpu.fitting.programs import View
from jupyter_gpu.fitting.recording.forms import can_be_recorded, is_written
from jupyter_gpu.fitting.utils import internals, pytree

aten = torch.ops.aten
Storage = torch.UntypedStorage

_MOST_CALLS = 1 << 16  # beyond that it starts over, as in a loop that no backward ends


@dataclass(eq=False, slots=True)
class _Life:
    """Of one storage."""

    storage: weakref.ref[Storage]
    last_write: int = -1  # a position among the calls


class _Operand(NamedTuple):
    life: _Life
    view: View


class _Call(NamedTuple):
    func: Any  # None for a write that cannot be repeated
    given: dict[str, Any]  # with an `_Operand` in place of each tensor
    written: list[_Life]
    results: list[_Operand]


class Recording(Protocol):
    def record_again(self, func: Any, given: dict[str, Any]) -> Any: ...
    def laid_out(self, tensor: Tensor, layout: View) -> Tensor: ...
    def is_shared(self, storage: Storage) -> bool: ...


class History:
    def __init__(self) -> None:
        self.is_on = False
        self._calls: list[_Call] = []
        self._lives: dict[int, _Life] = {}  # by the storage's id

    def start_over(self, is_on: bool) -> None:
        self.is_on = is_on
        self._calls, self._lives = [], {}

    def _life_of(self, storage: Storage) -> _Life:
        life = self._lives.get(id(storage))
        if life is None or life.storage() is not storage:
            life = self._lives[id(storage)] = _Life(weakref.ref(storage))
        return life

    def _described(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return _Operand(self._life_of(internals.storage_of(value)), View.of(value))
        return [self._described(item) for item in value] if type(value) is list else value

    def note_write(self, storages: list[Storage]) -> None:
        """Of data that cannot be computed again."""
        if self.is_on and storages:
            self._add(_Call(None, {}, [self._life_of(storage) for storage in storages], []))

    def note(self, func: Any, operator: Operator, given: dict[str, Any], result: Any) -> None:
        """For an operator that has run."""
        operands, results = named_tensors(given), results_in(result)
        is_unknown = is_foreign(operator.name)
        written = [
            storage
            for name, tensor in operands
            if is_unknown or is_written(operator, name, given)
            for storage in internals.storages_in(tensor)
        ]
        tensors = [tensor for _, tensor in operands] + results
        is_odd = is_unknown or operator.name == "set" or not all(map(can_be_recorded, tensors))
        if is_odd or (operator.draws(given) and func is not aten.native_dropout.default):
            return self.note_write(written)
        described = {name: self._described(value) for name, value in given.items()}
        lives = [self._life_of(storage) for storage in written]
        return self._add(_Call(func, described, lives, self._described(results)))

    def _add(self, call: _Call) -> None:
        for life in call.written:
            life.last_write = len(self._calls)
        self._calls.append(call)
        if len(self._calls) > _MOST_CALLS:
            self.start_over(is_on=True)

    def twins(self, recorder: Recording) -> Iterator[tuple[Storage, Storage]]:
        """Each twin, with the living storage whose data it can compute."""
        twins: dict[_Life, Storage] = {}
        for position, original in enumerate(self._calls):
            call = _without_effects(original)
            given = _with_tensors(call.given, position, twins, recorder) if call.func else None
            result = None if given is None else recorder.record_again(call.func, given)
            if result is None or call is not original:
                for life in original.written:
                    twins.pop(life, None)
            for (life, view), twin in zip(call.results, results_in(result), strict=False):
                is_alike = (twin.shape, twin.dtype, 0) == (view.size, view.dtype, view.offset)
                if is_alike and twin.numel() and life not in call.written:
                    twins[life] = internals.storage_of(recorder.laid_out(twin, view))
        for life, twin_storage in twins.items():
            if (storage := life.storage()) is not None:
                yield twin_storage, storage


def _with_tensors(
    given: dict[str, Any], position: int, twins: dict[_Life, Storage], recorder: Recording
) -> dict[str, Any] | None:
    """The arguments of the call at that position. None if an operand's data is gone."""
    storages = {}
    for value in given.values():
        for item in value if type(value) is list else [value]:
            if not isinstance(item, _Operand):
                continue
            life, real = item.life, item.life.storage()
            if life in twins:
                storages[life] = twins[life]
            elif real is not None and life.last_write < position and not recorder.is_shared(real):
                storages[life] = real
            else:
                return None

    def tensor_for(operand: _Operand) -> Tensor:
        return internals.tensor_on(storages[operand.life], *operand.view)

    return {name: pytree.swap(value, _Operand, tensor_for) for name, value in given.items()}


def _without_effects(call: _Call) -> _Call:
    """The call that gives its first result again, with no new draw and no step of statistics."""
    given = call.given
    if call.func is aten.native_dropout.default:
        if given["train"] is False or not 0 < given["p"] < 1:
            return call._replace(func=None)
        result, mask = call.results
        again = {"grad_output": given["input"], "mask": mask, "scale": 1 / (1 - given["p"])}
        return _Call(aten.native_dropout_backward.default, again, [], [result])
    if call.func and call.func.overloadpacket.__name__ in BATCHNORM and given.get("training"):
        again = {name: given[name] for name in ("input", "weight", "bias", "training")}
        again |= {"running_mean": None, "running_var": None, "momentum": 0.0}
        again["eps"] = given.get("eps", given.get("epsilon"))
        return _Call(aten.native_batch_norm.default, again, [], call.results[:1])
    return call
