"""What all the calls of one watched cell share."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from jupyter_gpu.fitting.capture import Call
from jupyter_gpu.fitting.checkpointing import Checkpoints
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
    def surroundings(self, call: Call, plan: Plan) -> Iterator[None]:
        """Within it, the call's forward keeps to the budget and follows the plan's strategy."""
        strategy = strategy_of(plan)
        with ExitStack() as stack:
            if self.budget.active:
                stack.enter_context(self.budget.around(call.devices()))
            stack.enter_context(modes.without_reentry())
            if strategy is not Strategy.NONE:
                stack.enter_context(modes.uncompiled())
            if strategy is Strategy.OFFLOAD:  # the pager sees nothing of a counted budget
                stack.enter_context(host.OffloadSaved())
            elif strategy is Strategy.CHECKPOINT:
                kept = plan.kept if isinstance(plan, Checkpoint) else 0
                stack.enter_context(self.checkpoints.on_blocks(call.module, kept))
            yield
