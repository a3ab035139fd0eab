"""What has been learnt about one model's memory, and the micro-batch size that follows."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torch import Tensor

from jupyter_gpu.fitting import rows
from jupyter_gpu.fitting.branches import Vouched
from jupyter_gpu.fitting.memory import Shortage
from jupyter_gpu.fitting.probe import Cost, Layout

_HEADROOM = 0.98  # for what the estimate misses
_FIRST_LOOK = 8  # calls until the first look for memory that has come back
_LAST_LOOK = 512
WORTH_GROWING = 1.15
_ALWAYS_PROBED = 32  # changes to a model's numbers
_PROBE_GAP = 64  # the fewest calls between probes for later changes

Thrift = Literal["none", "parts", "recompute", "offload", "parts+offload"]
INSIDE_A_SPLIT: tuple[Thrift, ...] = ("none", "recompute", "offload")


class Plan(NamedTuple):
    """How to run one call: in `cuts` if there are any, and with which means of saving memory."""

    cuts: list[rows.Cut] | None = None
    thrift: Thrift = "none"
    layout: Layout | None = None
    work: int = 0
    early: bool = False  # take the gradient in the first pass
    spill: bool = False  # keep the joined outputs on the host
    reason: str = ""  # why there are no cuts
    last: bool = False  # no thriftier plan is left
    kept: float = 0  # the share of the layers that need not be recomputed

    @property
    def is_stopgap(self) -> bool:
        """Whether it runs whole for one step only, to repeat the draws that the user has seen."""
        return self.thrift != "none" and not self.cuts and not self.reason


PLAIN = Plan()


@dataclass
class Finding:
    """A probe's answer. The probe is a heuristic, so it is repeated at uses 2, 4, 8 and so on."""

    layout: Layout | None = None
    reason: str = ""
    uses: int = 0
    due: int = 1
    call: int = -1  # the last one that was counted
    numbers: list[float] = field(default_factory=list)  # on the model, at the last probe
    changes: int = 0  # calls that found other numbers

    def is_outdated_by(self, numbers: list[float]) -> bool:
        """A schedule that changes a number at every step must not cause a probe at every step."""
        if numbers == self.numbers:
            return False
        self.changes += 1
        return self.changes <= _ALWAYS_PROBED or self.uses - self.due // 2 >= _PROBE_GAP


@dataclass
class Site:
    """One model in one role: training or evaluation, through one method."""

    asked: int | None = None  # --micro-batch
    too_big: float = math.inf  # the least work that did not fit plainly
    ceiling: float = math.inf  # the most work to try in one micro-batch
    room: int | None = None
    old_gradients: int = 0  # bytes that zero_grad() may add to the room before the backward
    workspace: float = 0.0  # bytes per unit of work that kernels take out of the probe's sight
    parts_room: int | None = None
    level: int = 0  # the position among the means of thrift
    least: int = 1
    spill: bool = False
    early: bool | None = False  # None: never again
    defer: bool | None = False
    seed: Tensor | None = None  # the gradient that the loss's total got in the last backward
    may_spill: bool = True
    may_keep_tail: bool = True
    loss_bytes: float | None = None  # per unit of work, between the last forward and its backward
    is_part: bool = False
    backwards: int = 0
    examined: bool = False  # cuts would hide from the user how one output leads to another
    in_doubt: bool | None = None  # whether the room is a lower bound that was never checked
    gave_up: bool = False
    retries: int = 0  # of a loss's backward, in this step
    findings: dict[Hashable, Finding] = field(default_factory=dict)
    vouched: Vouched = field(default_factory=Vouched)
    _failure: tuple[float, Shortage, bool] | None = None
    _failures_in_a_row: int = 0
    _calls: int = 0
    _look_at: int = _FIRST_LOOK
    _look_interval: int = _FIRST_LOOK

    @property
    def pressed(self) -> bool:
        return self.too_big < math.inf or self.asked is not None

    def lessons(self) -> Site:
        """What is worth knowing at the start of another run of the cell."""
        return Site(
            self.asked, self.too_big, self.ceiling, self.room, self.old_gradients, self.workspace,
            self.parts_room, self.level, self.least, self.spill,
        )  # fmt: skip

    def failed(self, work: float, shortage: Shortage, in_backward: bool) -> None:
        """A micro-batch, or a plain call, of this much work ran out of memory."""
        self._failure = work, shortage, in_backward
        self._failures_in_a_row += 1
        self.room, self.in_doubt = shortage.room, self.in_doubt is not False and not shortage.exact
        self.ceiling = min(self.ceiling, work * 0.999)
        self._look_at = self._calls + self._look_interval

    def succeeded(self) -> None:
        self._failures_in_a_row = self.retries = 0

    def _calibrate(self, cost: Cost, counted: bool) -> None:
        if self._failure is None:
            return
        (work, shortage, in_backward), self._failure = self._failure, None
        requested = 0 if counted else shortage.requested or 0
        if shortage.room is not None and requested > 1.5 * max(cost.largest * work, cost.weight):
            self.workspace = max(self.workspace, requested / work)
        need = self._need(cost, work, counted)
        if self.room is None:
            self.room = int(self._need(cost, work / 2, counted) / _HEADROOM) + 1
        elif in_backward and not shortage.exact:  # the gradients in flight were not counted
            self.room = max(self.room + requested, int(self._need(cost, work * 0.55, counted)))
        if need <= self._usable(counted) + self.old_gradients or self._failures_in_a_row > 2:
            self.ceiling = work * (0.85 if self._failures_in_a_row < 2 else 0.5)

    def _usable(self, counted: bool) -> float:
        return math.inf if self.room is None else self.room * (1.0 if counted else _HEADROOM)

    def _need(self, cost: Cost, work: float, counted: bool) -> float:
        return cost.saved * work if counted else cost.fixed + (cost.peak + self.workspace) * work

    def fits_plainly(self, cost: Cost, work: int, counted: bool) -> bool:
        self._calibrate(cost, counted)
        need = self._need(cost, work, counted) + (0 if counted else cost.outputs * work)
        return work < self.too_big and work <= self.ceiling and (
            need <= self._usable(counted) + self.old_gradients
        )  # fmt: skip

    def rows_without_activations(self, cost: Cost, counted: bool) -> int:
        if counted or self.room is None:
            return max(16, 4 * (self.asked or 0))
        self._calibrate(cost, counted)
        per_row = (max(cost.peak - cost.saved, 3 * cost.largest) + self.workspace) * cost.width
        return int(0.7 * self.room / per_row)

    def outputs_crowd(self, cost: Cost, work: int, share: float) -> bool:
        return self.room is not None and cost.outputs * work > share * self.room

    def split(self, layout: Layout, count: int, work: int, trained: bool, counted: bool) -> Plan:
        """The fewest cuts of `count` rows that should fit."""
        cost, width = layout.cost, work / count
        self._calibrate(cost, counted)
        least = max(self.least, 2 if layout.batchnorm else 1)

        def size(early: bool, spill: bool) -> int:
            fused = bool(layout.terms or self.defer or (spill and self.defer is not None))
            if counted:
                fit = self._usable(counted) / max(cost.saved * width, 1)
            else:
                joined = 0 if spill else cost.outputs
                if trained and not fused:
                    # The loss's gradient: counted where a replay could not change its cuts.
                    joined += cost.main_output * (spill + (layout.random or layout.batchnorm))
                room = self._usable(counted) + (0 if early else self.old_gradients)
                loss = 2 * cost.main_output if fused and not layout.terms else 0
                per_row = (cost.peak + self.workspace + loss) * width
                fit = (room - cost.fixed - joined * work) / per_row
            return max(1, int(min(fit, self.ceiling / width, count)))

        spill = self.may_spill and not counted
        if spill and not (self.spill or self.outputs_crowd(cost, work, 0.5)):
            kept, spilled = (math.ceil(count / size(False, s)) for s in (False, True))
            spill = kept > max(spilled + 1, 1.25 * spilled)
        early = bool(self.early) and trained and layout.linear and layout.terms < 2
        early = early and bool(layout.terms or self.defer or spill)
        early = early and size(True, spill) >= size(False, spill) / 2
        fitting = size(early, spill)
        if self.asked is not None and self.asked <= fitting:
            cuts = rows.cuts_of(count, self.asked, least)
        else:
            cuts = rows.even_cuts(count, fitting, least)
        ladder = INSIDE_A_SPLIT if trained and not self.is_part else INSIDE_A_SPLIT[:1]
        smallest = len(cuts) == count // least
        level = min(self.level, len(ladder) - 1) if smallest else 0
        last = smallest and level == len(ladder) - 1
        return Plan(cuts, ladder[level], layout, work, early, spill, "", last)

    def has_room_for_tail(self, plan: Plan) -> bool:
        """Whether the loss fits beside the activations of the last cut."""
        assert plan.cuts and plan.layout
        plain = plan.thrift == "none" and len(plan.cuts) > 1 and not (plan.early or plan.spill)
        if self.loss_bytes is None or not (plain and self.may_keep_tail):
            return False
        cost, cuts = plan.layout.cost, plan.cuts
        first, last = (plan.work * cut.size / cut.rows for cut in (cuts[0], cuts[-1]))
        room = self._need(cost, first, False)  # which the replay takes in any case
        if self.room is not None:
            room = self._usable(False) - (cost.outputs + cost.main_output) * plan.work
        return cost.saved * last + self.loss_bytes * plan.work <= room

    def tighten(self, plan: Plan, shortage: Shortage, in_backward: bool) -> bool:
        """Learns from a plan that failed. Returns whether the next one will need less."""
        if not plan.cuts:
            if shortage.exact or not in_backward:
                self.room = shortage.room or self.room
            self.parts_room = None
            self.level += not plan.last
            return not plan.last
        largest, count = max(cut.size for cut in plan.cuts), plan.cuts[0].rows
        least = max(self.least, 2 if plan.layout and plan.layout.batchnorm else 1)
        if len(plan.cuts) < count // least:
            work = plan.work * largest / count
            self.failed(work, shortage, in_backward)
            self.too_big = min(self.too_big, plan.work)
        elif plan.early:
            self.early = None
        elif not plan.last:
            self.level += 1
        else:
            return False
        return True

    def due_for_a_look(self) -> bool:
        self._calls += 1
        if self._calls < self._look_at or self.room is None:
            return False
        self._look_interval = min(2 * self._look_interval, _LAST_LOOK)
        self._look_at = self._calls + self._look_interval
        return True

    def enough(self) -> int:
        """Room beyond which no call that was seen needs more."""
        costs = [f.layout.cost for f in self.findings.values() if f.layout]
        needs = [2 * self._need(cost, self.too_big, False) for cost in costs]
        return int(max([*needs, 32 * (self.room or 0)]))

    def grow(self, room: int) -> None:
        if self.room is None or room < WORTH_GROWING * self.room:
            return
        factor = room / max(self.room, 1)
        self.room, self.parts_room = room, None
        self.too_big *= factor
        self.ceiling *= factor
        self.level, self.spill = max(0, self.level - int(math.log2(factor))), False
