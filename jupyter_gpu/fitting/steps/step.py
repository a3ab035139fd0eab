"""What is known of the step that is running."""

from __future__ import annotations

import math
import weakref
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from jupyter_gpu.fitting.planning import Plan


@dataclass
class Step:
    """From a model call to the end of its backward, or else until a model is called again."""

    module: weakref.ref[nn.Module] | None  # the first that it called
    model: str
    kind: tuple[str, bool]  # steps of one kind are taken to be alike in their needs
    lengths: tuple[int, ...]  # of its first input's first two dimensions
    batch: int | None  # the one of those that is taken to count the samples
    sent_before: int  # bytes that the pager had sent away by its start
    input_bytes: int = 0
    made_before: int = 0  # bytes that had been made under the mode by its start
    training: bool = False
    autocast: bool = False
    is_recorded: bool = False
    began_for_real: bool = False  # whether any of its calls has run, and was not recorded
    has_run_out: bool = False
    plans: list[Plan] = field(default_factory=list)
    called: weakref.WeakSet[nn.Module] = field(default_factory=weakref.WeakSet)
    graph: weakref.ref[Any] | None = None  # lives as long as its first call's graph does

    @staticmethod
    def starting_with(
        module: nn.Module | None, inputs: list[Tensor], training: bool, sent: int
    ) -> Step:
        """Without a module, it starts in a compiled function."""
        name = "compiled code" if module is None else type(module).__name__
        first = next((x for x in inputs if x.dim() and not x.is_nested), None)
        lengths = () if first is None else tuple(first.shape[:2])
        if isinstance(module, nn.DataParallel) and module.device_ids and module.dim < len(lengths):
            sizes = list(lengths)  # each card has its share of the samples
            sizes[module.dim] = math.ceil(sizes[module.dim] / len(module.device_ids))
            lengths = tuple(sizes)
        reference = None if module is None else weakref.ref(module)
        batch = lengths[0] if lengths else None
        step = Step(reference, name, (name, training), lengths, batch, sent)
        step.input_bytes = sum([x.numel() * x.itemsize for x in inputs])
        return step

    def began_with(self, module: nn.Module | None) -> bool:
        return (self.module and self.module()) is module

    def ends_before(self, module: nn.Module | None) -> bool:
        """Whether a call of that belongs to the next step, since no backward is to come."""
        mark = self.graph() if self.graph else None
        if self.graph and mark is None:  # its outputs have been dropped
            return True
        # In evaluation mode, people forget `no_grad`.
        awaits_a_backward = self.training and (mark is None or mark.is_training)
        return not awaits_a_backward and (self.began_with(module) or module in self.called)

    def has_samples(self, count: int) -> None:
        """A layer knows where its samples lie, which tells if the input is time-major."""
        if count in self.lengths:
            self.batch = count
