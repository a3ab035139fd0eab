"""Which steps are short of memory, and how much room a plan for them may count on."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

import torch

from jupyter_gpu.fitting.paging import Pager
from jupyter_gpu.fitting.planning import Plan
from jupyter_gpu.fitting.steps.step import Step
from jupyter_gpu.fitting.utils import cards

_TRUSTED = 0.92  # of the free memory. The rest is for kernels' temporaries, and for gaps
_LESS_TRUSTED = 0.88  # times that, after each plan that should have fitted and did not
_LEAST_TRUSTED = 0.4
_AT_LEAST = 0.15  # of the room that paging could make
_PATIENCE = 8  # steps that fit whole, until such steps run for real again
_FUTILE = 0.1  # of the bytes that a step has paged. To save less is not worth recording it


@dataclass
class _Kind:
    """Each time that a guess about it proves wrong, the next one holds for longer."""

    steps_left: int = 0  # that have to fit whole, until it counts as short no more
    recoveries: int = 0
    futile_steps_left: int = 0  # in which it is only paged
    futile_input: int = 0  # unless its input has more bytes than this
    disappointments: int = 0


class Shortage:
    def __init__(self, pager: Pager) -> None:
        self.state_is_paged = False  # an optimizer's, which then leaves its room to the model
        self._pager = pager
        self._trusted = _TRUSTED
        self._kinds: dict[Hashable, _Kind] = defaultdict(_Kind)

    def __bool__(self) -> bool:
        return any(kind.steps_left for kind in self._kinds.values())

    def is_worth_recording(self, step: Step) -> bool:
        kind = self._kinds[step.kind]
        is_futile = kind.futile_steps_left and step.input_bytes <= kind.futile_input
        return bool(kind.steps_left and not is_futile)

    def lacked(self, step: Step) -> None:
        kind = self._kinds[step.kind]
        kind.steps_left = _PATIENCE * 4**kind.recoveries

    def step_ended(self, step: Step, sent: int) -> None:
        """`sent` is what the pager has moved in it."""
        kind = self._kinds[step.kind]
        has_needed_more = sent or any(plan.saves_memory for plan in step.plans)
        if self._pager.has_weights_away and not has_needed_more:
            kind.steps_left = 0  # weights have made room, and no plan would change that
        elif has_needed_more or step.has_run_out:
            self.lacked(step)
        elif kind.steps_left:
            kind.steps_left -= 1
            kind.recoveries += not kind.steps_left
        kind.futile_steps_left = max(kind.futile_steps_left - 1, 0)
        # As where a cache fills the card: a plan takes time, and the pager does the work anyway.
        saved = max((plan.unchanged_peak - plan.program.peak for plan in step.plans), default=None)
        if saved is not None and saved < _FUTILE * sent and not step.training:
            kind.futile_steps_left = _PATIENCE * 4**kind.disappointments
            kind.futile_input = step.input_bytes
            kind.disappointments += 1

    def room(self, shares: dict[torch.device, float]) -> int:
        """For a program that has those shares of its bytes on those devices."""
        if self._pager.mode:
            self._pager.mode.room.look_again()
        room = min(self._room_on(device) / share for device, share in shares.items())
        self._pager.take_shortfall()  # what is lacking from here on is the plan's fault
        return int(self._trusted * max(room, 0))

    def _room_on(self, card: torch.device) -> int:
        room = self._pager.room([card], without_state=self.state_is_paged)
        if room is None:  # until an OOM, the CPU does not tell
            return cards.unallocated(card) if card.type == "cuda" else sys.maxsize // 2
        # Where real activations fill the card, some of them will have to leave.
        movable = self._pager.room([card], without_state=True, without_made=True) or 0
        return max(room, int(_AT_LEAST * movable))

    def ran(self, plan: Plan, room: int) -> None:
        has_lacked = self._pager.take_shortfall() and not self.state_is_paged
        if has_lacked and plan.program.peak <= room:
            self._trusted = max(self._trusted * _LESS_TRUSTED, _LEAST_TRUSTED)
