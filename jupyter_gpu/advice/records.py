"""What each cell cost. Nothing here waits for the driver, so a cell is never held up."""

from __future__ import annotations

import time
from collections import deque
from dataclasses import dataclass, replace

from jupyter_gpu.advice.cards import in_use
from jupyter_gpu.advice.raised import RaisedErrors
from jupyter_gpu.monitor import clock, torch_counters
from jupyter_gpu.monitor.readings import Sample
from jupyter_gpu.monitor.sampler import Sampler
from jupyter_gpu.monitor.trace import Trace
from jupyter_gpu.oom import is_out_of_memory

_KEPT = 10_000
_PERIOD_S = 1.0  # also how far back the driver's utilization looks
_WORTH_A_SAMPLE_S = 0.05


@dataclass(frozen=True)
class CellRecord:
    number: int | None
    source: str  # its first line of code
    started: float
    seconds: float
    ooms: int
    peak: int | None = None
    peak_is_exact: bool = False  # otherwise it is the highest that a sample saw
    kept: int | None = None
    whole_card: bool = False  # `peak` and `kept` are the driver's figures, not torch's
    utilization: float | None = None  # mean % of the busiest card
    energy: float | None = None  # J


class Recorder:
    def __init__(self, sampler: Sampler) -> None:
        self._sampler = sampler
        self._cells: deque[OpenCell] = deque(maxlen=_KEPT)
        self._raised = RaisedErrors()

    def close(self) -> None:
        self._raised.close()

    def begin(self, code: str) -> OpenCell:
        # The sample that will close the cell before is also the right start for this one.
        closing = bool(self._cells) and self._cells[-1].is_closing
        baseline = None if closing else self._sampler.latest
        self._cells.append(cell := OpenCell(self._sampler, self._raised, code, baseline))
        return cell

    def records(self) -> list[CellRecord]:
        """Of the cells that have ended, oldest first."""
        return [cell.record for cell in list(self._cells) if cell.record is not None]


class OpenCell:
    """`end` makes the record from torch's counters. The next sample adds the driver's figures."""

    def __init__(
        self, sampler: Sampler, raised: RaisedErrors, code: str, baseline: Sample | None
    ) -> None:
        raised.watch()
        self._raised, self._raised_before = raised, raised.count
        self.record: CellRecord | None = None
        self.is_closing = False
        self._sampler = sampler
        self._source = first_line(code)
        self._trace: Trace | None = None
        self._used_before: dict[int, int] = {}
        self._started, self._clock = clock.now(), time.perf_counter()
        self._counters = torch_counters.read_all()
        if baseline and self._started - baseline.time < _PERIOD_S:
            self._observe(baseline)
        self._unsubscribe = sampler.subscribe(self._observe, _PERIOD_S)

    def end(self, number: int | None, error: BaseException | None) -> None:
        seconds = time.perf_counter() - self._clock
        self._unsubscribe()
        after, raised = torch_counters.read_all(), self._raised.count - self._raised_before
        rescued = sum(mark.kind == "oom" for mark in self._sampler.history.marks(self._started))
        ooms = max(raised, rescued, int(is_out_of_memory(error)))
        record = CellRecord(number, self._source, self._started, seconds, ooms)
        if any(counters.tensors_peak for counters in after.values()):
            record = self._with_counters(record, after)
        self.record, self._counters = record, {}
        if seconds >= _WORTH_A_SAMPLE_S:
            self.is_closing = True
            self._sampler.once(self._close)
        else:
            self._trace = None

    def _observe(self, sample: Sample) -> None:
        self._raised.watch()  # this may be the cell that imports torch
        if (trace := self._trace) is not None:
            trace.add(sample)
        elif self.record is None:
            self._trace, self._used_before = Trace(sample), _used_by_card(sample)

    def _with_counters(
        self, record: CellRecord, after: dict[int, torch_counters.Counters]
    ) -> CellRecord:
        points = self._trace.points[1:] if self._trace else []  # the first may precede the cell
        sampled = [gpu for point in points for gpu in point.gpus]
        peak, kept, exact = 0, 0, True
        for index, now in after.items():
            then = self._counters.get(index, torch_counters.Counters(0, 0, 0))
            kept += now.tensors - then.tensors
            if now.tensors_peak > then.tensors_peak:
                peak += now.tensors_peak
                continue
            # Resetting the counter for each cell would spoil the user's own measurements.
            seen = [gpu.tensors or 0 for gpu in sampled if gpu.cuda_index == index]
            if now.tensors_peak < then.tensors_peak:  # the cell itself reset it
                seen.append(now.tensors_peak)
            highest = max(then.tensors, now.tensors, *seen)
            peak += highest
            exact = exact and highest == then.tensors_peak
        return replace(record, peak=peak, peak_is_exact=exact, kept=kept)

    def _close(self, last: Sample) -> None:
        trace, record = self._trace, self.record
        self._trace, self.is_closing = None, False
        if trace is None or record is None:
            return
        trace.add(last)
        cards = {gpu.index for gpu in in_use(last)}
        before, after = self._used_before, _used_by_card(last)
        if record.peak is None and (known := cards & before.keys() & after.keys()):
            peaks = trace.totals().peaks
            peak = sum(peaks.get(index, after[index]) for index in known)
            kept = sum(after[index] - before[index] for index in known)
            record = replace(record, peak=peak, kept=kept, whole_card=True)
        if record.seconds >= _PERIOD_S:
            loads = [trace.mean("utilization", index) for index in cards]
            busiest = max((load for load in loads if load is not None), default=None)
            energy = trace.totals().energy  # the trace may begin a little before the cell
            share = None if energy is None else energy * record.seconds / trace.seconds
            record = replace(record, utilization=busiest, energy=share)
        self.record = record


def first_line(code: str) -> str:
    """The first that is neither a comment nor a cell magic's."""
    lines = [line.strip() for line in code[:2000].splitlines() if line.strip()]
    return next((line for line in lines if not line.startswith(("#", "%%"))), "")[:200]


def _used_by_card(sample: Sample) -> dict[int, int]:
    sizes = {gpu.index: gpu.usable.memory_used for gpu in sample.gpus}
    return {index: size for index, size in sizes.items() if size is not None}
