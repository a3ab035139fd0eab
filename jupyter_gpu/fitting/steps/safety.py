"""Tells when a step is sure to fit, so that it can run with no mode and pay for nothing.

The allocator keeps its segments, so a step that has fitted fits again, whatever other processes
take. What is left to look out for is a step that is not like those: a larger or longer input, more
model calls, more weights that train, a graph of the gradients, a new optimizer, or less free memory
at the step's start.
"""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Hashable

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from jupyter_gpu.fitting.utils import cards, internals

_STEPS = 2  # that must have fitted. The second has the optimizer's state beside it
_FALLEN = 0.005  # of the free memory
_NEAR = 1.5  # times a step's peak


class _Model:
    def __init__(self, module: nn.Module) -> None:
        self.weights = [weakref.ref(weight) for weight in module.parameters()]
        self.largest: dict[Hashable, int] = {}  # entries of a step's inputs, by the settings
        # By the argument: the entries of its tensors, and their dimensions but for the first.
        self.most_entries: Counter[Hashable] = Counter()
        self.longest: Counter[Hashable] = Counter()

    def settings(self, module: nn.Module) -> Hashable:
        """What decides how much it saves for the backward, beside its inputs."""
        trained = 0
        if torch.is_grad_enabled():
            weights = [weight() for weight in self.weights]
            trained = sum([weight is not None and weight.requires_grad for weight in weights])
        return trained, module.training, internals.any_autocast()


class Safety:
    def __init__(self) -> None:
        self.has_varied = False  # whether steps have differed in size, or may
        self._models: weakref.WeakKeyDictionary[nn.Module, _Model] = weakref.WeakKeyDictionary()
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._entries: Counter[tuple[_Model, Hashable]] = Counter()  # in the running step
        self._steps_to_watch = _STEPS
        self._is_blind = False  # whether memory has run out where nobody can ask for the room
        self._peak = 0
        self._most_free = 0
        self._free: int | None = None  # at the start of the last step that was watched

    @property
    def step_will_fit(self) -> bool:
        """In doubt it says no."""
        return not (self._steps_to_watch or self._is_blind)

    def ran_out(self, card: torch.device) -> None:
        """Once that has happened, a step is safe only on a card that has much to spare."""
        self.has_varied = True
        self._is_blind = card.type != "cuda"

    def step_begins(self, card: torch.device) -> None:
        """The CPU does not tell its room, so there only sizes count."""
        if card.type != "cuda":
            return
        free = cards.unallocated(card)
        has_fallen = self._free is not None and free < (1 - _FALLEN) * self._free
        self._most_free = max(self._most_free, free)
        # What piles up is often copied to be added to, as by `cat`.
        need = self._peak + (self._most_free - free) * has_fallen
        # Where sizes vary, so do the gaps, and a smaller step may fail where a larger fitted.
        if free < _NEAR * need and (has_fallen or self.has_varied):
            self._steps_to_watch = _STEPS
        if self._steps_to_watch:
            self._free = free

    def note_call(self, module: nn.Module, inputs: dict[Hashable, list[Tensor]]) -> None:
        """`inputs` has the tensors of each argument."""
        if (model := self._models.get(module)) is None:
            model = self._models[module] = _Model(module)
        entries = {name: sum([x.numel() for x in tensors]) for name, tensors in inputs.items()}
        self._count(model, model.settings(module), sum(entries.values()))
        # An entry of one argument may cost far more than one of another, as a decoder's labels do.
        for name, tensors in inputs.items():
            # Attention may grow with the square of a length, although the batch has fewer samples.
            lengths = [max(x.shape[1:], default=0) for x in tensors if not x.is_nested]
            longest = max(lengths, default=0)
            if longest > model.longest[name] or entries[name] > model.most_entries[name]:
                model.longest[name] = max(model.longest[name], longest)
                model.most_entries[name] = max(model.most_entries[name], entries[name])
                self._steps_to_watch = _STEPS

    def note_graph_of_gradients(self) -> None:
        """With `create_graph`, a backward saves about as much again as the step's calls have."""
        for (model, settings), entries in list(self._entries.items()):
            self._count(model, settings, entries)

    def _count(self, model: _Model, settings: Hashable, entries: int) -> None:
        self._entries[model, settings] += entries
        if self._entries[model, settings] > model.largest.get(settings, -1):
            self._steps_to_watch = _STEPS

    def note_optimizer(self, optimizer: Optimizer) -> None:
        if optimizer not in self._optimizers:
            self._optimizers.add(optimizer)
            self._steps_to_watch = max(self._steps_to_watch, 1)

    def step_ended(self, peak: int) -> None:
        """`peak` is the most that has been made under the mode, or 0 if that is off."""
        for (model, settings), entries in self._entries.items():
            largest = model.largest.get(settings, entries)
            self.has_varied |= largest != entries
            model.largest[settings] = max(largest, entries)
        self._entries.clear()
        self._steps_to_watch = max(self._steps_to_watch - 1, 0)
        self._peak = max(self._peak, peak)
