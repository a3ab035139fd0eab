"""Decides how each call is run, and learns from each one that fails."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable
from dataclasses import replace
from typing import Any, NamedTuple

from torch import nn

from jupyter_gpu.fitting.batching import Cost
from jupyter_gpu.fitting.capture import Call, anatomy_of
from jupyter_gpu.fitting.planning import memory
from jupyter_gpu.fitting.planning.budget import Budget
from jupyter_gpu.fitting.planning.leftovers import Leftovers
from jupyter_gpu.fitting.planning.memory import Shortage
from jupyter_gpu.fitting.planning.memory_model import WORTH_GROWING, MemoryModel
from jupyter_gpu.fitting.planning.plans import (
    PLAIN,
    Checkpoint,
    Hints,
    MicroBatch,
    Offload,
    Plain,
    Plan,
    Role,
    Strategy,
    Submodules,
    is_stopgap,
)
from jupyter_gpu.fitting.planning.proofs import Finding
from jupyter_gpu.fitting.planning.site import Site
from jupyter_gpu.fitting.utils import errors, graph
from jupyter_gpu.fitting.utils.errors import CannotSplit, Reason, Why
from jupyter_gpu.fitting.utils.logs import log
from jupyter_gpu.fitting.verify import Proof, run_probe

_KEPT_AT_FIRST = 0.3  # of the layers; the second stage of checkpointing keeps the last block only
_SAFELY_SMALLER = 0.6  # of the work that did not fit, where there is no estimate
_MOST_REMEMBERED = 256
# The stages for a call that cannot be split. Its submodules may be, for most reasons.
_BY_SUBMODULES: list[Any] = [Submodules, Offload, functools.partial(Submodules, offload=True)]
_BY_BLOCKS: list[Any] = [
    functools.partial(Checkpoint, kept=_KEPT_AT_FIRST),
    Checkpoint,
    *_BY_SUBMODULES[1:],
]
_ALSO_FOR_SUBMODULES = Reason.SINGLE_SAMPLE, Reason.EXACT, Reason.OUTPUT_INSPECTED, Reason.TOO_LARGE


class Remembered(NamedTuple):
    """What earlier runs have learnt, by the cell and the model's build, and which cell this is."""

    sites: dict[Hashable, Site]
    cell: Hashable


class Planner:
    """Keeps a `Site` for each model, and turns what that knows into a `Plan`."""

    def __init__(
        self, micro_batch: int | None, exact: bool, budget: Budget, remembered: Remembered
    ) -> None:
        self._micro_batch, self._exact = micro_batch, exact
        self._budget, self._remembered = budget, remembered
        self._sites: dict[Hashable, Site] = {}
        self.leftovers = Leftovers()

    def site(
        self, call: Call, stand_in: tuple[nn.Module, Hashable] | None = None, stage: int = 0
    ) -> Site:
        """A `stand_in` names a short-lived module, such as a replica, by one that lasts.

        A submodule starts afresh at each `stage` of its model, which leaves it another room.
        """
        sites = anatomy_of(stand_in[0]).sites if stand_in else call.anatomy.sites
        use = stand_in[1] if stand_in else call.method, call.settings.grad, call.module.training
        site: Site | None = sites.get(key := (self, *use, stage))
        if site is None:
            build = self._remembered.cell, call.name, tuple(w.shape for w in call.weights), *key[1:]
            known = self._remembered.sites.get(build)
            if known and self._was_starved(call, known.memory):
                log.debug("%s has more room than in the last run, so it starts afresh", call.name)
                known = None
            site = known.lessons() if known else Site(self._micro_batch)
            sites[key] = self._sites[build] = site
        return site

    def _was_starved(self, call: Call, known: MemoryModel) -> bool:
        """Whether the earlier run had much less room. Its sizes then say little about this one."""
        if known.room is None or self._budget.counts(call.devices()):
            return False
        more = int(WORTH_GROWING * known.room) + known.old_gradients
        return memory.larger_room(call.shares(), known.room, more) >= more

    def remember(self, refused: bool) -> None:
        kept = self._remembered.sites
        for build, site in self._sites.items():
            kept.pop(build, None)
            if site.memory.room is not None and not (site.gave_up or refused):
                kept[build] = site.lessons()
        for oldest in list(kept)[:-_MOST_REMEMBERED]:
            del kept[oldest]

    def look_for_room(self, call: Call, site: Site) -> None:
        model = site.memory
        if model.due_for_a_look() and model.room is not None:
            if self._budget.counts(call.devices()):
                site.grow(self._budget.room())
            elif call.work() >= model.too_big * _SAFELY_SMALLER or site.asked:
                enough = model.enough(site.proofs.costs())
                site.grow(memory.larger_room(call.shares(), model.room, enough))

    def finding(self, call: Call, site: Site, parent: Site | None = None) -> Finding:
        if parent:
            parent.memory.share_with(site.memory)
        return site.proofs.finding(call, functools.partial(self._prove, call, site))

    def _prove(self, call: Call, site: Site, known: Proof | None) -> Proof:
        if isinstance(call.module, nn.DataParallel):
            raise CannotSplit("DataParallel shares the batch out itself")
        single = bool(call.tensors) and call.tensors[0].shape[:1] == (1,)
        if single and call.tensors[0].dim() > 3:  # an image's second dimension holds no samples
            raise CannotSplit(Reason.SINGLE_SAMPLE)

        def affordable(cost: Cost) -> int:
            if self._budget.counts(call.devices()) or site.memory.room is None:
                return max(16, 4 * (site.asked or 0))
            return site.memory.samples_without_activations(cost)

        try:
            spec = run_probe(call, known, affordable)
        except CannotSplit as refusal:
            if single and refusal.why.reason is not Reason.CHECK_FAILED:
                raise CannotSplit(Reason.SINGLE_SAMPLE) from None
            raise
        if len(spec.cost.shares) > 1 and not call.anatomy.shares:
            call.anatomy.shares = spec.cost.shares
            site.memory.found_room(site.memory.room and memory.queried_room(call.shares()))
        if spec.batchnorm and self._exact:
            raise CannotSplit(Reason.EXACT)
        return spec

    def plan(self, call: Call, site: Site, hints: Hints) -> Plan:
        finding = self.finding(call, site, hints.parent)
        spec = finding.spec
        plan: Plan
        if hints.whole and (spec.random or spec.batchnorm if spec else call.looks_random()):
            kind = Checkpoint if hints.whole is Strategy.CHECKPOINT else Offload
            plan = kind(Why(Reason.SAME_DRAWS), call.work())
        elif spec:
            plan = self._plan_split(call, site, hints, spec)
        else:
            plan = self._plan_whole(call, site, hints, finding.why or Why(Reason.TOO_LARGE))
        log.debug("Plan for %s: %s, from %s", call.name, plan, site.memory)
        return plan

    def _plan_whole(self, call: Call, site: Site, hints: Hints, why: Why) -> Plan:
        work, first = call.work(), call.tensors[0].shape[:1] if call.tensors else ()
        asked = site.asked is not None and max(first, default=0) > site.asked
        if work < site.memory.too_big * _SAFELY_SMALLER and not (hints.lean or asked):
            return PLAIN
        stages = _BY_BLOCKS if why.reason in _ALSO_FOR_SUBMODULES else _BY_SUBMODULES
        stages = stages if call.settings.grad else _BY_SUBMODULES[:1]
        stage = min(site.stage, len(stages) - 1)
        plan: Plan = stages[stage](why, work, last=stage == len(stages) - 1)
        return plan

    def _plan_split(self, call: Call, site: Site, hints: Hints, spec: Proof) -> Plan:
        work, trained, model = call.work(), call.settings.grad, site.memory
        count = spec.in_dims.samples(call.inputs())
        counted = self._budget.counts(call.devices()) and (trained or model.room is None)
        whole = not hints.lean and count <= (site.asked or count)
        if whole and model.fits_plainly(spec.cost, work, counted):
            return PLAIN
        split = functools.partial(site.split, spec, count, work, hints.role, trained, counted)
        plan = split()
        if (
            len(plan.chunks) > 3
            and not (hints.parent or counted)
            and model.check_room(lambda room: memory.larger_room(call.shares(), room, 4 * room))
        ):
            plan = split()
        if hints.parent:
            hints.parent.memory.workspace = model.workspace
        return plan

    def rule_out(self, call: Call, site: Site, plan: Plan | None, why: Why) -> None:
        """A real run has shown what the probe did not."""
        log.debug("%s failed in micro-batches, since %s", call.name, why)
        chunks = plan.chunks if isinstance(plan, MicroBatch) else []
        if site.least == 1 and any(chunk.size == 1 for chunk in chunks):
            site.least = 2  # squeeze() and the like treat a single sample differently
        else:
            site.proofs.disprove(call, why)

    def leftovers_were_in_the_way(self, error: BaseException) -> bool:
        """Frees an earlier cell's failed step. If that is enough, the OOM teaches nothing."""
        return self.leftovers.free() >= (errors.Figures.of(error).requested or 1)

    def shortage(self, error: BaseException, freed: graph.Freed, call: Call) -> Shortage:
        self.leftovers.free()
        shortage = memory.measure(error, freed, call.shares())
        if self._budget.counts(call.devices()) and "--max-memory" in str(error):
            shortage = shortage._replace(room=self._budget.room(), exact=True)
        log.debug("After the OOM of %s: %s", call.name, shortage)
        return shortage

    def forward_failed(
        self,
        call: Call,
        site: Site,
        hints: Hints,
        plan: Plan,
        shortage: Shortage,
        in_joining: bool,
        eased: bool,
    ) -> bool:
        """Returns whether another try may do better. If `eased`, other calls have made room."""
        if hints.parent:
            hints.parent.memory.submodule_room = shortage.room
        if is_stopgap(plan):
            return True
        if isinstance(plan, MicroBatch):
            if plan.early:  # it was never taken, rather than left unused
                site.one_pass.allow_early()
            if hints.parent and plan.spec.cost.outputs * plan.work > (shortage.room or math.inf):
                return False
            if in_joining and site.memory.outputs_crowd(plan.spec.cost, plan.work, 0.2):
                progress = site.offload_outputs() and plan.role is Role.MODEL
                if progress or (shortage.room or 0) < (shortage.requested or 0):
                    return progress
        return self.tighten(call, site, plan, shortage, blame=not eased) or eased

    def replay_failed(
        self, call: Call, site: Site, plan: MicroBatch, shortage: Shortage
    ) -> MicroBatch | None:
        """Smaller micro-batches for the same outputs, if there are any."""
        if not site.tighten(replace(plan, early=False), shortage, in_backward=True):
            return None
        counted = self._budget.counts(call.devices())
        return site.split(plan.spec, plan.batch_size, plan.work, plan.role, True, counted)

    def tighten(
        self,
        call: Call,
        site: Site,
        plan: Plan,
        shortage: Shortage,
        blame: bool = True,
        in_backward: bool = False,
        work: int | None = None,
    ) -> bool:
        """Without `blame`, memory was short because of other calls' activations too."""
        model, trained = site.memory, call.settings.grad and not in_backward
        leaves = [weight for weight in call.weights if trained and weight.is_leaf]
        model.old_gradients = sum(leaf.nbytes for leaf in leaves if leaf.grad is not None)
        if isinstance(plan, Plain):
            model.did_not_fit_plainly(work := work or call.work())
            if blame:
                model.failed(work, shortage, in_backward)
            else:
                model.found_room(shortage.room)
            return True
        if blame:
            site.gave_up = not site.tighten(plan, shortage, in_backward)
        return blame and not site.gave_up
