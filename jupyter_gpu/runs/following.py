"""One cell while it runs: what it gathers, and when that is worth writing."""

from __future__ import annotations

import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace

from jupyter_gpu.monitor import clock
from jupyter_gpu.monitor.pressure import Pressure, PressureWatch
from jupyter_gpu.monitor.readings import Mark, Sample
from jupyter_gpu.monitor.sampler import Sampler
from jupyter_gpu.monitor.trace import Trace
from jupyter_gpu.runs import curves, pending
from jupyter_gpu.runs.run import SHORTEST_RUN_S, Failure, LastReading, Run, State, clipped

_WRITE_EVERY_S = 10
_SHRUNK = 0.8  # while RAM runs out, it is written whenever the room has shrunk to this share
_MOST_NOTES = 30
_LONGEST_NOTE = 1000
_LONGEST_REPORT = 8000


class OpenRun:
    """The cell's thread only leaves things here. The writer's thread makes a run of them."""

    def __init__(self, run: Run) -> None:
        self.run = run  # as the cell's thread knows it
        self.has_ended = False
        self.is_wanted = True  # whether the record should keep it
        self._began = time.monotonic()
        self._following = ExitStack()
        self._is_followed = False
        self._samples: deque[Sample] = deque(maxlen=3600)
        self._marks: list[Mark] = []
        self._new_marks: Callable[[], list[Mark]] = list
        self._trace: Trace | None = None
        self._ram: Pressure | None = None
        self._is_urgent = False
        self._room_written = math.inf
        self._taken = -math.inf
        self._run_taken = run

    def follow(self, sampler: Sampler, watch: PressureWatch, wake: Callable[[], None]) -> None:
        """Gathers readings until the end. Calls `wake` when they must be written at once."""
        self._is_followed = True
        pending.leave(self.run)
        seen = sampler.history.marks_made

        def new_marks() -> list[Mark]:
            nonlocal seen
            seen, marks = sampler.history.marks_after(seen)
            return marks

        def on_pressure(ram: Pressure) -> None:
            self._ram = ram
            if not ram.is_running_out:
                self._room_written = math.inf
            elif ram.room < self._room_written * _SHRUNK:  # these may be the last readings
                self._room_written = ram.room
                self._is_urgent = True
                wake()

        self._new_marks = new_marks
        if (latest := sampler.latest) and self.run.started - latest.time < 1:
            self._samples.append(latest)  # the next one is not due yet
        self._following.callback(sampler.subscribe(self._samples.append))
        self._following.callback(watch.subscribe(on_pressure))

    def add_note(self, text: str) -> None:
        """Of too many, it keeps the first ones and the latest."""
        notes = *self.run.notes[: _MOST_NOTES - 1], clipped(text, _LONGEST_NOTE)
        self.run = replace(self.run, notes=notes)

    def set_report(self, text: str) -> None:
        self.run = replace(self.run, report=clipped(text, _LONGEST_REPORT))

    def end(self, state: State, failure: Failure | None = None, *, is_oom: bool = False) -> Run:
        self._following.close()
        self.run = replace(
            self.run, state=state, failure=failure, seen=clock.now(), ooms=int(is_oom)
        )
        self.is_wanted = time.monotonic() - self._began >= SHORTEST_RUN_S
        if self._is_followed:
            pending.leave(self.run)
        self.has_ended = True  # last, since the writer may look at any moment
        return self.run

    def abandon(self) -> None:
        """Ends it, and takes it out of the record."""
        self._following.close()
        self.is_wanted = False
        self.has_ended = True

    def is_due(self) -> bool:
        """Whether a run that goes on should be written now."""
        now = time.monotonic()
        self._marks += self._new_marks()
        has_news = bool(self._marks) or self.run is not self._run_taken
        is_stale = now - self._taken >= _WRITE_EVERY_S
        return self._is_urgent or (now - self._began >= SHORTEST_RUN_S and (has_news or is_stale))

    def take(self) -> tuple[Run, bytes | None]:
        """The run as it stands, and its packed curves."""
        self._is_urgent = False
        self._taken = time.monotonic()
        run = self._run_taken = self.run
        if run.state == "running":
            run = replace(run, seen=clock.now())
        run = replace(run, ram=self._ram)
        if (trace := self._catch_up(run)) is None:
            return run, None
        cards = tuple(map(LastReading.of, trace.gpus(trace.latest)))
        run = replace(run, cards=cards, ooms=trace.totals().ooms)
        if trace.pause and run.state == "running":
            since = run.started + trace.pause.time
            run = replace(run, state="paused", paused_at=since, pause=trace.pause.label)
        return run, curves.pack(trace)

    def _catch_up(self, run: Run) -> Trace | None:
        """Brings the trace up to the run's last moment. There is none without a first sample."""
        marks, self._marks = self._marks + self._new_marks(), []
        if self._trace is None and self._samples:
            self._trace = Trace(replace(self._samples.popleft(), time=run.started))
        if (trace := self._trace) is None:
            return None
        while self._samples:
            trace.add(self._samples.popleft())
        ram = run.ram
        if ram and ram.is_running_out and ram.time > trace.latest.time:  # it fell between samples
            host = replace(trace.latest.host, memory_used=ram.used, memory_total=ram.total)
            trace.add(replace(trace.latest, time=ram.time, host=host))
        if run.state != "running":
            trace.advance(run.seen)
        trace.mark(mark for mark in marks if mark.time <= run.seen)  # later ones are another cell's
        if run.ooms and not trace.ooms:  # a plain cell's, which nothing else has marked
            trace.mark([Mark(run.seen, "oom")])
        return trace
