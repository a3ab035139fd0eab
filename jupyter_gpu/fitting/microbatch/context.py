"""What all the calls of one watched cell share."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import nn

from jupyter_gpu.fitting.batching import head_shapes
from jupyter_gpu.fitting.capture import Call
from jupyter_gpu.fitting.checkpointing import Checkpoints, Choice
from jupyter_gpu.fitting.microbatch.job import WantedLeaves
from jupyter_gpu.fitting.microbatch.last_chunk import LastChunk
from jupyter_gpu.fitting.paging import Pager
from jupyter_gpu.fitting.planning import Budget, Checkpoint, Plan, Planner, Strategy, strategy_of
from jupyter_gpu.fitting.utils import host, modes
from jupyter_gpu.fitting.utils.journal import Journal


@dataclass
class Context:
    """One is made for each run of a cell, and handed to whatever runs a call."""

    planner: Planner
    journal: Journal
    budget: Budget
    pager: Pager
    checkpoints: Checkpoints = field(default_factory=Checkpoints)
    last_chunk: LastChunk = field(default_factory=LastChunk)
    wanted: WantedLeaves = field(default_factory=WantedLeaves)

    @contextmanager
    def surroundings(self, call: Call, plan: Plan, split_part: Any = None) -> Iterator[None]:
        """Within it, the call's forward keeps to the budget and follows the plan's strategy."""
        strategy = strategy_of(plan)
        with ExitStack() as stack:
            if self.budget.active:
                stack.enter_context(self.budget.around(call.devices()))
            stack.enter_context(modes.without_reentry())
            if strategy is not Strategy.NONE:
                stack.enter_context(modes.uncompiled())
                stack.enter_context(self.checkpoints.tiling_attention(call.tile_budget))
            if strategy is Strategy.OFFLOAD:  # the pager sees nothing of a counted budget
                stack.enter_context(host.OffloadSaved())
            elif strategy is Strategy.CHECKPOINT and not (
                isinstance(plan, Checkpoint) and plan.by_call
            ):
                choice = self._choice(call, plan, split_part)
                stack.enter_context(self.checkpoints.on_blocks(call.module, choice))
            yield

    def _choice(self, call: Call, plan: Plan, split_part: Any) -> Choice:
        site, heads = self.planner.site(call), head_shapes(call.weights)

        def allows(module: nn.Module) -> bool:
            inner = list(module.modules())
            has_head = any(isinstance(m, nn.Linear) and m.weight.shape in heads for m in inner)
            return not has_head and all(map(site.proofs.observation.acquits, inner))

        if not isinstance(plan, Checkpoint):
            return Choice(allows)
        verdict = site.recomputation.verdict if plan.trial else None
        return Choice(allows, plan.kept, verdict, split_part if plan.splits_parts else None)
