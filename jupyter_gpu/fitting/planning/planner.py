"""Decides how each call is run, and learns from each one that fails."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import nn

from jupyter_gpu.fitting.batching import head_shapes
from jupyter_gpu.fitting.capture import Call
from jupyter_gpu.fitting.paging import Pager
from jupyter_gpu.fitting.planning import memory
from jupyter_gpu.fitting.planning.budget import Budget, is_over_budget
from jupyter_gpu.fitting.planning.leftovers import Leftovers
from jupyter_gpu.fitting.planning.memory import Shortage
from jupyter_gpu.fitting.planning.memory_model import WORTH_GROWING, MemoryModel, tile_budget
from jupyter_gpu.fitting.planning.plans import (
    PLAIN,
    Checkpoint,
    Hints,
    MicroBatch,
    Offload,
    Paged,
    Plain,
    Plan,
    Role,
    Tiled,
)
from jupyter_gpu.fitting.planning.proving import Prover
from jupyter_gpu.fitting.planning.site import Site
from jupyter_gpu.fitting.planning.trial import CHANGES
from jupyter_gpu.fitting.utils import errors, graph
from jupyter_gpu.fitting.utils.errors import Reason, Why
from jupyter_gpu.fitting.utils.journal import Journal
from jupyter_gpu.fitting.utils.logs import log
from jupyter_gpu.fitting.verify import (
    Proof,
)

_KEPT_AT_FIRST = 0.3  # of the layers; the second stage of checkpointing keeps the last block only
_SAFELY_SMALLER = 0.6  # of the work that did not fit, where there is no estimate
_MOST_REMEMBERED = 256


class Remembered(NamedTuple):
    """What earlier runs have learnt, by the cell and the model's build, and which cell this is."""

    sites: dict[Hashable, Site]
    cell: Hashable


class Planner:
    """Keeps a `Site` for each model, and turns what that knows into a `Plan`."""

    def __init__(
        self,
        micro_batch: int | None,
        exact: bool,
        budget: Budget,
        remembered: Remembered,
        pager: Pager,
        journal: Journal,
    ) -> None:
        self._pager, self._journal = pager, journal
        self.state_is_paged = False  # an optimizer's, which then leaves its room to the model
        self.is_crowded = False  # by the activations of a paged call, which can leave for others
        self.micro_batch, self.exact = micro_batch, exact
        self._budget, self._remembered = budget, remembered
        self._sites: dict[Hashable, Site] = {}
        # BatchNorm on micro-batches changes what a model learns, so the user has to ask for it.
        self.splits_batchnorm = micro_batch is not None and not exact
        self.leftovers = Leftovers(journal.say)
        self.prover = Prover(exact, self.splits_batchnorm, pager, journal)

    def site(self, call: Call) -> Site:
        sites = call.anatomy.sites
        site: Site | None = sites.get(
            key := (self, call.method, call.settings.grad, call.module.training)
        )
        if site is None:
            build = self._remembered.cell, call.name, tuple(w.shape for w in call.weights), *key[1:]
            known = self._remembered.sites.get(build)
            if known and self._was_starved(call, known.memory):
                log.debug("%s has more room than in the last run, so it starts afresh", call.name)
                known = None
            site = known.lessons() if known else Site(self.micro_batch)
            site.meet(call, self.exact, known)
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
            site.trial.cannot_page()  # which lets go of a batch
            if site.memory.room is not None and not (site.gave_up or refused):
                kept[build] = site.lessons(with_proofs=True)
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

    def budget_tiles(self, call: Call) -> bool:
        """Returns whether its logits go in tiles, as they do once any model lacks memory."""
        rooms = [s.memory.room for s in self._sites.values() if s.memory.too_big < math.inf]
        if rooms:
            devices = call.devices() or {torch.device("cpu")}
            room = min(filter(None, rooms), default=None) or self._pager.room(devices, False)
            call.tile_budget = tile_budget(room)
        return bool(rooms and head_shapes(call.weights))

    def was_paged(
        self, site: Site, plan: Plan, work: int, shortfall: int, calls: int, blame: bool
    ) -> None:
        """One of that many whole calls was paged. Without `blame`, others took room too."""
        log.debug("A step lacked %d bytes", shortfall)
        if not self.state_is_paged or shortfall > self._pager.state_bytes():
            site.memory.did_not_fit_plainly(work)
            site.memory.is_stale = True
            site.whole_was_paged(plan, work, shortfall, calls)
            if blame:
                site.memory.ceiling = min(site.memory.ceiling, work * 0.999)

    def _measure(self, call: Call, model: MemoryModel) -> None:
        """At the start of a call, after one that was paged."""
        model.is_stale = False
        self.leftovers.free()
        memory.empty_cache()
        devices = call.devices() or {torch.device("cpu")}
        paged = self._pager.room(devices, self.state_is_paged, self.is_crowded)
        queried = memory.queried_room(call.shares())
        moved = self._pager.has_pages_away or self.state_is_paged or self.is_crowded
        room = paged if queried is None or (moved and paged is not None) else queried
        model.found_room(model.room if room is None else max(room, 0))
        if room is None:
            model.ceiling = min(model.ceiling, model.too_big / 2)
        leaves = [weight for weight in call.weights if call.settings.grad and weight.is_leaf]
        model.old_gradients = sum(leaf.nbytes for leaf in leaves if leaf.grad is not None)

    def plan(self, call: Call, site: Site, hints: Hints) -> Plan:
        is_whole = site.trial.has_failed or site.proofs.is_refuted(call)
        if site.memory.is_stale and (site.memory.room is None or not is_whole):
            self._measure(call, site.memory)
        self.budget_tiles(call)
        found: Proof | Why = Why(Reason.MODEL, CHANGES)
        if self.exact and call.has_cudnn_dropout():
            found = Why(Reason.EXACT)  # even a proof would use up its draws
        elif not site.trial.has_failed:
            found = self.prover.find(call, site)
            if call.has_cudnn_dropout():
                self._journal.differs("random draws")
        if isinstance(found, Why):
            plan = self._plan_whole(call, site, hints, found)
        else:
            plan = self._plan_split(call, site, hints, found)
        log.debug("Plan for %s: %s, from %s", call.name, plan, site.memory)
        return plan

    def _plan_whole(self, call: Call, site: Site, hints: Hints, why: Why) -> Plan:
        work, first = call.work(), call.tensors[0].shape[:1] if call.tensors else ()
        asked = site.asked is not None and max(first, default=0) > site.asked
        if work < site.memory.too_big * _SAFELY_SMALLER and not (hints.lean or asked):
            return PLAIN
        state, counted = site.recomputation, self._budget.counts(call.devices())
        redraws = call.has_cudnn_dropout()
        repeats = call.settings.grad and not (site.trial.has_failed or state.has_failed)
        repeats = repeats and not (
            isinstance(call.module, nn.DataParallel) or (redraws and self.exact)
        )
        if (
            counted
            and call.settings.grad
            and (site.stage or not repeats or site.proofs.observation.effect)
        ):
            return Offload(why, work, last=True)
        # Paging comes first if only a size was asked for, or recomputing would change the draws.
        if (site.memory.too_big == math.inf or redraws) and not (counted or site.stage):
            return Paged(why, work, last=not repeats)
        trial = repeats and not (counted or redraws) and state.is_on_trial(self._journal.steps)
        if work < site.too_big_in_tiles and not trial and head_shapes(call.weights):
            return Tiled(why, work)
        if not repeats or state.has_failed:
            return Paged(why, work, last=True)
        by_call = state.by_call and not site.proofs.observation.effect
        thorough, kept = state.is_thorough, _KEPT_AT_FIRST * (not state.is_thorough)
        last = thorough and not (trial or counted)
        return Checkpoint(
            why, work, last, kept, by_call, thorough and not (trial or counted), trial
        )

    def plan_part(self, call: Call, site: Site) -> MicroBatch | None:
        """For a large part of a model that cannot be split, unless its blocks would do better."""
        if site.memory.room is None:
            site.memory.did_not_fit_plainly(call.work())
            self._measure(call, site.memory)
        spec = self.prover.find(call, site)
        if isinstance(spec, Why) or not spec.linear or site.stage:
            return None
        count, work = spec.in_dims.samples(call.inputs()), call.work()
        plan = site.split(spec, count, work, Role.REAL_OUTPUTS, True, False)
        need = site.memory.need(spec.cost, work * plan.size / count, False)
        return plan if need <= site.memory.usable(False) else None

    def _plan_split(self, call: Call, site: Site, hints: Hints, spec: Proof) -> Plan:
        work, trained, model = call.work(), call.settings.grad, site.memory
        count = spec.in_dims.samples(call.inputs())
        counted = self._budget.counts(call.devices()) and (trained or model.room is None)
        whole = not hints.lean and count <= (site.asked or count)
        if whole and model.fits_plainly(spec.cost, work, counted):
            return PLAIN
        if (
            whole
            and spec.has_head
            and work < site.too_big_in_tiles
            and model.fits_in_tiles(spec.cost, work, counted)
        ):
            return Tiled(Why(Reason.LOGITS), work)
        split = functools.partial(site.split, spec, count, work, hints.role, trained, counted)
        plan = split()
        if (
            len(plan.chunks) > 3
            and not counted
            and model.check_room(lambda room: memory.larger_room(call.shares(), room, 4 * room))
        ):
            plan = split()
        if len(plan.chunks) == 1 and work > model.ceiling:
            why = Reason.FEW_FOR_BATCHNORM if spec.batchnorm else Reason.SINGLE_SAMPLE
            return self._plan_whole(call, site, hints, Why(why))
        if trained and not (hints.lean or site.asked or site.trial.allows(call, spec)):
            return Paged(Why(Reason.ON_TRIAL), work)
        return plan

    def try_again(self, call: Call, site: Site) -> None:
        """After the backward of a paged call, which is bound to its arguments again."""
        if call.has_cudnn_dropout():
            if self.exact:
                return
            self._journal.differs("random draws")
        self.budget_tiles(call)
        self.prover.rehearse(call, site)

    def rule_out(self, call: Call, site: Site, plan: Plan | None, why: Why) -> None:
        """A micro-batch has not behaved as the whole batch."""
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
        if self._budget.counts(call.devices()) and is_over_budget(error):
            shortage = shortage._replace(room=self._budget.room(), exact=True)
        log.debug("After the OOM of %s: %s", call.name, shortage)
        return shortage

    def forward_failed(
        self,
        call: Call,
        site: Site,
        plan: Plan,
        shortage: Shortage,
        in_joining: bool,
        eased: bool,
    ) -> bool:
        """Returns whether another try may do better. If `eased`, other calls have made room."""
        if isinstance(plan, MicroBatch):
            if plan.early:  # it was never taken, rather than left unused
                site.one_pass.allow_early()
            if in_joining and site.memory.outputs_crowd(plan.spec.cost, plan.work, 0.2):
                progress = site.offload_outputs() and plan.role is Role.MODEL
                if progress or (shortage.room or 0) < (shortage.requested or 0):
                    return progress
        return self.tighten(call, site, plan, shortage, blame=not eased) or eased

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
            model.is_stale = False
            if blame:
                model.failed(work, shortage, in_backward)
            else:
                model.found_room(shortage.room)
            return True
        if blame:
            site.gave_up = not site.tighten(plan, shortage, in_backward)
        return blame and not site.gave_up
