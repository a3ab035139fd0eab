"""Decides how each call is to be run, from what the probe and earlier failures have shown."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

from torch import nn

from jupyter_gpu.fitting import memory
from jupyter_gpu.fitting.anatomy import anatomy_of
from jupyter_gpu.fitting.budget import Budget
from jupyter_gpu.fitting.call import Call
from jupyter_gpu.fitting.errors import CannotSplit
from jupyter_gpu.fitting.memory import Shortage
from jupyter_gpu.fitting.probe import TOO_LARGE, Layout, probe
from jupyter_gpu.fitting.sizing import PLAIN, WORTH_GROWING, Finding, Plan, Site, Thrift

NO_ROWS = "its batch has a single sample"
KEEP_BATCHNORM = "--exact keeps BatchNorm on the whole batch"
EXAMINED = "the gradient at one of its outputs is looked at"
_MOST_FINDINGS = 64
_BY_PARTS: tuple[Thrift, ...] = ("parts", "offload", "parts+offload")
_BY_BLOCKS: tuple[Thrift, ...] = ("recompute", "recompute", "offload", "parts+offload")
_KEPT_AT_FIRST = 0.3  # of the layers; the second way of recomputing keeps the last block only
_SAFELY_SMALLER = 0.6  # of the work that did not fit, where there is no estimate
_MOST_REMEMBERED = 256

# What earlier runs of a cell have learnt, by the cell and the model's build.
_remembered: OrderedDict[Hashable, Site] = OrderedDict()


class Hints(NamedTuple):
    lean: bool = False  # keep no activations, even if they would fit
    defer: bool | None = None  # whether to return placeholders; None leaves it to experience
    real: bool = False  # never return placeholders
    whole: Thrift | None = None  # for a call that cuts would change: run it whole, in this way
    parent: Site | None = None  # of the call that this one is a part of


class Planning:
    def __init__(
        self, micro_batch: int | None, exact: bool, budget: Budget, cell: Hashable
    ) -> None:
        self._micro_batch, self._exact = micro_batch, exact
        self._budget, self._cell = budget, cell
        self._sites: dict[Hashable, Site] = {}

    def site(
        self, call: Call, role: tuple[nn.Module, Hashable] | None = None, level: int = 0
    ) -> Site:
        """A `role` names a short-lived module, such as a replica, by one that lasts.

        A part starts afresh at each `level` of its model's thrift, which leaves it another room.
        """
        sites = anatomy_of(role[0]).sites if role else call.anatomy.sites
        key = (
            self,
            role[1] if role else call.method,
            call.settings.grad,
            call.module.training,
            level,
        )
        site: Site | None = sites.get(key)
        if site is None:
            build = self._cell, call.name, tuple(w.shape for w in call.weights), *key[1:]
            known = _remembered.get(build)
            if known and self._was_starved(call, known):
                known = None
            site = sites[key] = known.lessons() if known else Site(self._micro_batch)
            self._sites[build] = site
        return site

    def _was_starved(self, call: Call, known: Site) -> bool:
        """Whether the earlier run had much less room. Its sizes then say little about this one."""
        if known.room is None or self._budget.counts(call.devices()):
            return False
        more = int(WORTH_GROWING * known.room) + known.old_gradients
        return memory.larger_room(call.shares(), known.room, more) >= more

    def remember(self, refused: bool) -> None:
        for build, site in self._sites.items():
            _remembered.pop(build, None)
            if self._cell is not None and site.room is not None and not (site.gave_up or refused):
                _remembered[build] = site.lessons()
        while len(_remembered) > _MOST_REMEMBERED:
            _remembered.popitem(last=False)

    def look_for_room(self, call: Call, site: Site) -> None:
        devices = call.devices()
        if site.due_for_a_look() and site.room is not None:
            if self._budget.counts(devices):
                site.grow(self._budget.room())
            elif call.work() >= site.too_big * _SAFELY_SMALLER or site.asked:
                site.grow(memory.larger_room(call.shares(), site.room, site.enough()))

    def finding(self, call: Call, site: Site, parent: Site | None = None) -> Finding:
        if parent:
            shared = parent.parts_room or (parent.room and int(0.7 * parent.room))
            site.room = shared or site.room
            parent.workspace = site.workspace = max(site.workspace, parent.workspace)
        if site.examined:
            return Finding(reason=EXAMINED)
        if len(site.findings) > _MOST_FINDINGS:
            site.findings.clear()
        finding = site.findings.setdefault(call.signature(), Finding())
        if finding.reason or finding.call == call.serial:
            return finding
        finding.uses, finding.call = finding.uses + 1, call.serial
        known = finding.layout
        wider = known and call.work() > 1.5 * known.cost.width * known.guess.rows(call.inputs())
        numbers = call.snapshot.numbers()
        if (
            finding.uses >= finding.due
            or wider
            or finding.is_outdated_by(numbers)
            or (known and known.counts)
            or (known and known.thresholds and known.thresholds.takes_a_new_arm(call))
        ):
            finding.due, finding.numbers = 2 * finding.uses, numbers
            try:
                finding.layout = self._probe(call, site, known)
            except CannotSplit as reason:
                if not (known and str(reason) == TOO_LARGE):  # that says nothing about the model
                    finding.layout, finding.reason = None, str(reason)
        return finding

    def _probe(self, call: Call, site: Site, known: Layout | None) -> Layout:
        if isinstance(call.module, nn.DataParallel):
            raise CannotSplit("DataParallel shares the batch out itself")
        if call.tensors and call.tensors[0].dim() > 3 and len(call.tensors[0]) == 1:
            raise CannotSplit(NO_ROWS)  # the second axis of an image or a volume holds no rows
        counted = self._budget.counts(call.devices())
        try:
            layout = probe(call, known, lambda cost: site.rows_without_activations(cost, counted))
        except CannotSplit:
            if call.tensors and call.tensors[0].shape[:1] == (1,):
                raise CannotSplit(NO_ROWS) from None
            raise
        if len(layout.cost.shares) > 1 and not call.anatomy.shares:
            call.anatomy.shares = layout.cost.shares
            site.room = site.room and memory.queried_room(call.shares())
        if layout.batchnorm and self._exact:
            raise CannotSplit(KEEP_BATCHNORM)
        return layout

    def plan(self, call: Call, site: Site, hints: Hints) -> Plan:
        lean, whole, parent = hints.lean, hints.whole, hints.parent
        site.may_spill, site.is_part = not (parent or hints.real), bool(parent)
        work, trained = call.work(), call.settings.grad
        finding = self.finding(call, site, parent)
        layout = finding.layout
        if whole and (layout.random or layout.batchnorm if layout else call.looks_random()):
            return Plan(None, whole, work=work, reason="")
        if layout is None:
            if not lean and work < site.too_big * _SAFELY_SMALLER and not self._asked(call, site):
                return PLAIN
            ladder = (
                _BY_BLOCKS
                if finding.reason in (NO_ROWS, KEEP_BATCHNORM, EXAMINED, TOO_LARGE)
                else _BY_PARTS
            )
            ladder = ladder if trained else _BY_PARTS[:1]
            level = min(site.level, len(ladder) - 1)
            return Plan(
                None,
                ladder[level],
                None,
                work,
                reason=finding.reason,
                last=level == len(ladder) - 1,
                kept=0 if level else _KEPT_AT_FIRST,
            )
        rows, counted = layout.guess.rows(call.inputs()), self._budget.counts(call.devices())
        if counted and not trained and site.room is not None:
            counted = False
        if (
            not lean
            and rows <= (site.asked or rows)
            and site.fits_plainly(layout.cost, work, counted)
        ):
            return PLAIN
        plan = site.split(layout, rows, work, trained, counted)
        if site.in_doubt and site.room and not (parent or counted) and len(plan.cuts or ()) > 3:
            site.in_doubt = False
            site.room = memory.larger_room(call.shares(), site.room, 4 * site.room)
            plan = site.split(layout, rows, work, trained, counted)
        if parent:  # the next part is likely to use the same kernels
            parent.workspace = site.workspace
        return plan

    def _asked(self, call: Call, site: Site) -> bool:
        first = call.tensors[0].shape[:2] if call.tensors else ()
        return site.asked is not None and max(first[:1], default=0) > site.asked

    def rule_out(self, call: Call, site: Site, plan: Plan | None, reason: str) -> None:
        """A real run has shown what the probe did not."""
        if plan and plan.cuts and site.least == 1 and min(cut.size for cut in plan.cuts) == 1:
            site.least = 2  # squeeze() and the like treat a single row differently
        else:
            site.findings[call.signature()] = Finding(reason=reason)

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
        site.old_gradients = 0
        if call.settings.grad and not in_backward:
            leaves = [weight for weight in call.weights if weight.is_leaf]
            site.old_gradients = sum(w.nbytes for w in leaves if w.grad is not None)
        if plan is PLAIN:
            work = work or call.work()
            site.too_big = min(site.too_big, work)
            if blame:
                site.failed(work, shortage, in_backward)
            else:
                site.room = shortage.room
            return True
        if not blame:
            return False
        site.gave_up = not site.tighten(plan, shortage, in_backward)
        return not site.gave_up
