"""Where a step's memory goes, for the report.

Activations are what autograd saves for the backward of the whole batch. They are counted in the
graph of the first step, and in that of the first recorded one. A step without a backward saves
nothing, so there they are its input and the most that it holds at once. The other parts are weighed
after the first optimizer steps and as the cell ends, and the most counts.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from jupyter_gpu.fitting.report.journal import Journal
from jupyter_gpu.fitting.steps import Step
from jupyter_gpu.fitting.utils import cards, graph, host, internals, pytree
from jupyter_gpu.fitting.utils.logs import log_fault

_FIRST_STEPS = 2


class Footprint:
    def __init__(self, journal: Journal, models: Iterable[nn.Module]) -> None:
        """`models` is added to as the cell calls them."""
        self._journal = journal
        self._models = models
        self._steps: weakref.WeakKeyDictionary[Optimizer, int] = weakref.WeakKeyDictionary()
        self._counted: set[bool] = set()  # whether each graph that was counted was a recorded one

    def before_backward(self, roots: Any, is_recorded: bool, counted: int) -> None:
        """`counted` is what a budget has seen saved, behind hooks that hide it."""
        if is_recorded not in self._counted:
            self._counted.add(is_recorded)
            self._found(counted)
            self.count(pytree.tensors_in(roots))

    def count(self, roots: Iterable[Tensor]) -> None:
        with _harmlessly():
            self._found(_saved_bytes(roots))

    def step_ended(self, step: Step, made: int) -> None:
        """`made` is the most that the pager has seen it hold at once."""
        if not step.training:
            self._found(step.input_bytes + max([made, *(p.unchanged_peak for p in step.plans)]))

    def _found(self, activations: int) -> None:
        if activations > self._journal.memory.activations:
            self._journal.memory = replace(self._journal.memory, activations=activations)

    def after_optimizer(self, optimizer: Optimizer) -> None:
        if (steps := self._steps.get(optimizer, 0)) < _FIRST_STEPS:
            self._steps[optimizer] = steps + 1
            self.weigh(is_between_steps=True)

    def weigh(self, is_between_steps: bool = False) -> None:
        with _harmlessly():
            weights = [t for model in self._models for t in (*model.parameters(), *model.buffers())]
            trained = [t for t in weights if t.requires_grad and t.is_leaf]
            state = [*pytree.tensors_in([[*each.state.values()] for each in self._steps])]
            gradients = [weight.grad for weight in trained if weight.grad is not None]
            gradient_bytes = _bytes(gradients) or _bytes(trained if self._counted else ())
            known, rest = self._journal.memory, 0
            if torch.cuda.is_initialized() and (is_between_steps or not known.weights):
                rest = cards.allocated_on_all() - _bytes_on_cards([*weights, *gradients, *state])
            self._journal.memory = replace(
                known,
                weights=max(known.weights, _bytes(weights)),
                gradients=max(known.gradients, gradient_bytes),
                optimizer_state=max(known.optimizer_state, _bytes(state)),
                rest=max(known.rest, rest),
            )


@contextmanager
def _harmlessly() -> Iterator[None]:
    """Pages nothing in, and costs the cell nothing if a tensor or a model is of an odd kind."""
    try:
        with internals.no_modes():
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
