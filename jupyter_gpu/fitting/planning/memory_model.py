"""How much memory one model needs and has, as learnt from its proof and from its OOMs."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from jupyter_gpu.fitting.batching import Cost
from jupyter_gpu.fitting.planning.memory import Shortage

WORTH_GROWING = 1.15
_HEADROOM = 0.98  # for what the estimate misses
_FIRST_LOOK = 8  # calls until the first look for memory that has come back
_LAST_LOOK = 512
_LARGEST_TILE = 1 << 31


def tile_budget(room: int | None) -> int:
    """The bytes for one tile of logits, with its temporaries."""
    return _LARGEST_TILE // 8 if room is None else min(max(room, 0) // 5, _LARGEST_TILE)


@dataclass
class MemoryModel:
    """A call needs `cost.fixed + (cost.peak + workspace) * work` bytes, and has `room`.

    Work is the number of its inputs' elements. Where a `counted` budget stands in for the device,
    only the bytes that it saves for the backward count. An OOM that this estimate did not foresee
    lowers the `ceiling`, so a wrong estimate still converges.
    """

    too_big: float = math.inf  # the least work that did not fit plainly
    ceiling: float = math.inf  # the most work to try in one micro-batch
    room: int | None = None
    old_gradients: int = 0  # bytes that zero_grad() may add to the room before the backward
    workspace: float = 0.0  # bytes per unit of work that kernels take out of a trace's sight
    # replace() leaves these out, which makes it the copy that another run of the cell starts from.
    is_stale: bool = field(default=False, init=False)  # the room is to be measured at the next call
    _in_doubt: bool | None = field(default=None, init=False)  # is the room an unchecked lower bound
    _failure: tuple[float, Shortage, bool] | None = field(default=None, init=False)
    _failures_in_a_row: int = field(default=0, init=False)
    _calls: int = field(default=0, init=False)
    _look_at: int = field(default=_FIRST_LOOK, init=False)
    _look_interval: int = field(default=_FIRST_LOOK, init=False)

    def did_not_fit_plainly(self, work: float) -> None:
        self.too_big = min(self.too_big, work)

    def failed(self, work: float, shortage: Shortage, in_backward: bool) -> None:
        """A micro-batch, or a plain call, of this much work ran out of memory."""
        self._failure = work, shortage, in_backward
        self._failures_in_a_row += 1
        self.room = shortage.room
        self._in_doubt = self._in_doubt is not False and not shortage.exact
        self.ceiling = min(self.ceiling, work * 0.999)
        self._look_at = self._calls + self._look_interval

    def lacked(self, work: float, shortfall: int) -> None:
        """A micro-batch of this much work got through by paging that many bytes."""
        share = (self.room or 0) / ((self.room or 0) + shortfall)
        self.ceiling = min(self.ceiling, work * min(max(share, 0.5), 0.999))
        self._look_at = self._calls + self._look_interval

    def succeeded(self) -> None:
        self._failures_in_a_row = 0

    def found_room(self, room: int | None) -> None:
        self.room = room

    def check_room(self, measure: Callable[[int], int]) -> bool:
        """Once, if the room is only a lower bound, has it measured. Returns whether it did."""
        if not (self._in_doubt and self.room):
            return False
        self._in_doubt, self.room = False, measure(self.room)
        return True

    def calibrate(self, cost: Cost, counted: bool) -> None:
        """Squares the last OOM with the cost, which a first OOM comes before."""
        if self._failure is None:
            return
        (work, shortage, in_backward), self._failure = self._failure, None
        requested = 0 if counted else shortage.requested or 0
        if shortage.room is not None and requested > 1.5 * max(cost.largest * work, cost.weight):
            self.workspace = max(self.workspace, requested / work)
        need = self.need(cost, work, counted)
        if self.room is None:
            self.room = int(self.need(cost, work / 2, counted) / _HEADROOM) + 1
        elif in_backward and not shortage.exact:  # the gradients in flight were not counted
            self.room = max(self.room + requested, int(self.need(cost, work * 0.55, counted)))
        if need <= self.usable(counted) + self.old_gradients or self._failures_in_a_row > 2:
            self.ceiling = work * (0.85 if self._failures_in_a_row < 2 else 0.5)

    def usable(self, counted: bool) -> float:
        return math.inf if self.room is None else self.room * (1.0 if counted else _HEADROOM)

    def need(self, cost: Cost, work: float, counted: bool) -> float:
        return cost.saved * work if counted else cost.fixed + (cost.peak + self.workspace) * work

    def fits_plainly(self, cost: Cost, work: int, counted: bool) -> bool:
        self.calibrate(cost, counted)
        need = self.need(cost, work, counted) + (0 if counted else cost.outputs * work)
        fits = need <= self.usable(counted) + self.old_gradients
        return fits and work < self.too_big and work <= self.ceiling

    def fits_in_tiles(self, cost: Cost, work: int, counted: bool) -> bool:
        """The cost is without the logits, so the work that has failed with them says nothing."""
        beside = 0 if counted else cost.outputs * work + tile_budget(self.room)
        return self.need(cost, work, counted) + beside <= self.usable(counted)

    def outputs_crowd(self, cost: Cost, work: int, share: float) -> bool:
        return self.room is not None and cost.outputs * work > share * self.room

    def due_for_a_look(self) -> bool:
        """Counts a call. Looks for memory that has come back get rarer as they go."""
        self._calls += 1
        if self._calls < self._look_at or self.room is None:
            return False
        self._look_interval = min(2 * self._look_interval, _LAST_LOOK)
        self._look_at = self._calls + self._look_interval
        return True

    def enough(self, costs: Iterable[Cost]) -> int:
        """Room beyond which no call that was seen needs more."""
        needs = [2 * self.need(cost, self.too_big, False) for cost in costs]
        return int(max([*needs, 32 * (self.room or 0)]))

    def grow(self, room: int) -> float | None:
        """The factor by which the room has grown, if that is worth acting on."""
        if self.room is None or room < WORTH_GROWING * self.room:
            return None
        factor = room / max(self.room, 1)
        self.room = room
        self.too_big *= factor
        self.ceiling *= factor
        return factor
