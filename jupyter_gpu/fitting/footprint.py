"""Where a step's memory goes, for the report.

Activations are what autograd saves for the backward of the whole batch. They are counted in the
graph of the first step, and taken from the proof where a call is split and has no such graph. A
call without a backward saves nothing, so there they are its input and the most that it holds at
once. The other parts are weighed after the first optimizer steps and as the cell ends, and the most
counts.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from jupyter_gpu.fitting.capture import Call
from jupyter_gpu.fitting.microbatch import Context
from jupyter_gpu.fitting.planning import MicroBatch, Plan
from jupyter_gpu.fitting.recording import ModelCall, Tape
from jupyter_gpu.fitting.utils import cards, graph, host, internals, pytree
from jupyter_gpu.fitting.utils.logs import log_fault

_FIRST_STEPS = 2


class Footprint:
    def __init__(self, context: Context, tape: Tape, models: Mapping[int, Any]) -> None:
        """`models` has weak references."""
        self._journal, self._budget = context.journal, context.budget
        self._tape, self._models = tape, models
        self._steps: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._is_counted = False

    def before_backward(self, calls: list[ModelCall]) -> None:
        if not calls:
            return
        saved = sum(
            int(call.plan.spec.cost.saved * call.work)
            for call in calls
            if isinstance(call.plan, MicroBatch)
        )
        if not self._is_counted:
            self._is_counted = True
            with _harmlessly():
                saved += self._budget.used or _saved_bytes(self._tape.tensors())
        self._found(saved)

    def after_evaluation(self, call: Call, plan: Plan, made: int) -> None:
        """`made` is the most that the pager saw it hold at once, or 0 if that was off."""
        if isinstance(plan, MicroBatch):
            made = int(plan.spec.cost.peak * plan.work)
        if made:
            self._found(made + _bytes(call.tensors))

    def _found(self, activations: int) -> None:
        if activations > self._journal.memory.activations:
            self._journal.memory = replace(self._journal.memory, activations=activations)

    def after_optimizer(self, optimizer: Optimizer) -> None:
        if (steps := self._steps.get(optimizer, 0)) < _FIRST_STEPS:
            self._steps[optimizer] = steps + 1
            self.weigh()

    def weigh(self) -> None:
        with _harmlessly():
            models = [model for ref in self._models.values() if (model := ref()) is not None]
            weights = [t for model in models for t in (*model.parameters(), *model.buffers())]
            trained = [t for t in weights if t.requires_grad and t.is_leaf]
            state = [*pytree.tensors_in([[*each.state.values()] for each in self._steps])]
            gradients = [weight.grad for weight in trained if weight.grad is not None]
            known = self._journal.memory
            rest = 0
            if torch.cuda.is_initialized() and not (known.weights and self._tape.waiting()):
                rest = cards.allocated_on_all() - _bytes_on_cards([*weights, *gradients, *state])
            self._journal.memory = replace(
                known,
                weights=max(known.weights, _bytes(weights)),
                gradients=max(
                    known.gradients, _bytes(gradients) or _bytes(trained) * self._is_counted
                ),
                optimizer_state=max(known.optimizer_state, _bytes(state)),
                rest=max(known.rest, rest),
            )


@contextmanager
def _harmlessly() -> Iterator[None]:
    """Pages nothing in, and costs the cell nothing if a tensor or a model is of an odd kind."""
    try:
        with internals.no_modes(), internals.as_plain_tensors():
            yield
    except Exception as fault:
        log_fault("The memory could not be counted", fault)


def _saved_bytes(roots: Iterable[Tensor]) -> int:
    sizes: dict[torch.UntypedStorage, int] = {}
    for node in graph.walk(root.grad_fn for root in roots):
        for tensor in internals.peek_saved(node):
            if host.is_dense(tensor) and not host.is_weight(tensor):
                storage = internals.storage_of(tensor)
                sizes[storage] = max(sizes.get(storage, 0), host.counted_bytes(tensor))
    return sum(sizes.values())


def _bytes(tensors: Iterable[Tensor]) -> int:
    return sum({id(t): t.numel() * t.element_size() for t in tensors}.values())


def _bytes_on_cards(tensors: Iterable[Tensor]) -> int:
    storages = {internals.storage_of(t) for t in tensors if t.is_cuda and host.is_array(t)}
    return sum(storage.nbytes() for storage in storages)
