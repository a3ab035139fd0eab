"""A view that follows the sampler. A fault in it is logged, and never reaches the user's cell."""

from __future__ import annotations

import contextvars
import logging
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from jupyter_gpu import bulletin
from jupyter_gpu.monitor import clock
from jupyter_gpu.monitor.readings import Mark, Sample
from jupyter_gpu.monitor.sampler import Sampler
from jupyter_gpu.monitor.snapshot import on_colab, on_kaggle, why_no_gpu
from jupyter_gpu.monitor.trace import Trace
from jupyter_gpu.views import words
from jupyter_gpu.views.pacing import HOSTED_GAP_S, Pacer
from jupyter_gpu.views.scene import alerts, compose, warnings
from jupyter_gpu.views.screens import Screen, TextScreen

_log = logging.getLogger(__name__)

_PATIENCE_S = 3  # for a driver that has answered before
_RESEND_S = 15  # a dead connection counts as alive for a while, and what it is sent is lost
_BY_HAND_S = 5  # a cell that starts after such a lull was not queued: someone is there


class LiveView:
    """Runs from `open` to `rest`, and again from each `resume`. At rest it sends nothing."""

    def __init__(
        self, sampler: Sampler, first: Sample, screen: Screen, interval: float | None
    ) -> None:
        self._sampler = sampler
        self._screen = screen
        self._trace = Trace(first)
        is_hosted = (on_colab() or on_kaggle()) and not isinstance(screen, TextScreen)
        self._pacer = Pacer(interval, HOSTED_GAP_S) if is_hosted else Pacer(interval)
        self._pacer.restart(0)
        self._lock = threading.Lock()
        self._unsubscribe: Callable[[], None] | None = None
        self._context = contextvars.copy_context()
        self._seen = sampler.history.marks_made
        self._rested = first.time
        self._resent = 0.0
        self._alerts_shown: tuple[str, ...] = ()
        self._cell = ""

    def open(self) -> None:
        with self._guarded():
            self._screen.open(compose(self._trace, live=True))
        self.resume()

    def resume(self, cell: str | None = None) -> None:
        """Samples anew, so that neither the lull nor the time to open the view counts."""
        first = self._sampler.sample(_PATIENCE_S)
        with self._guarded():
            if first:
                self._trace.resume(first)
                if cell is not None:
                    self._trace.mark([Mark(first.time, "cell", cell)])
                    self._cell = cell or self._cell
            if clock.now() - self._rested > _BY_HAND_S:
                self._pacer.restart(self._trace.seconds)
            # ipykernel keeps the cell that output belongs to in context variables.
            self._context = contextvars.copy_context()
            self._unsubscribe = self._unsubscribe or self._sampler.subscribe(
                self._on_sample, self._pacer.period
            )

    def rest(self, closing_lines: Sequence[str] = ()) -> None:
        with self._lock:
            unsubscribe, self._unsubscribe = self._unsubscribe, None
        if unsubscribe is None:
            return
        unsubscribe()
        self._rested = clock.now()
        last = self._sampler.sample(_PATIENCE_S)
        with self._guarded():
            trace = self._trace
            if last:
                trace.add(last)
            else:
                trace.advance(self._rested)
            self._take_marks()
            until = f"Up to cell [{self._cell}]: " if self._cell else ""
            lines = [
                until + words.summary(trace, trace.totals()),
                *warnings(trace),
                *([] if trace.cards else [why_no_gpu()]),
                *closing_lines,
            ]
            self._screen.rest(compose(trace, live=False), lines)

    def follow_the_user(self) -> None:
        """Moves to the running cell, if its own output gets no more updates."""
        with self._guarded():
            if self._screen.is_out_of_reach():
                self._screen.move_here()

    def show_here(self) -> None:
        with self._guarded():
            self._screen.move_here()

    def close(self) -> None:
        with self._guarded():
            self._screen.close()

    def _on_sample(self, sample: Sample) -> None:
        with self._guarded():
            trace, pacer = self._trace, self._pacer
            if self._unsubscribe is None or sample is trace.latest:
                return
            trace.add(sample)
            self._take_marks()
            now, was_watched = trace.seconds, pacer.is_watched
            news = None if isinstance(self._screen, TextScreen) else bulletin.read()
            pacer.is_watched = news is not None and news.is_watched
            is_away = news is not None and not news.is_watched
            shown, current = self._alerts_shown, alerts(trace)
            is_urgent = current != shown and not is_away
            is_major = len(current) != len(shown)  # and not just another temperature in a pause
            if pacer.due(now) or (is_urgent and pacer.affords_news(major=is_major)):
                whole = pacer.is_watched and (not was_watched or now - self._resent >= _RESEND_S)
                self._resent = now if whole else self._resent
                self._alerts_shown = current
                scene = compose(trace, live=True, gap=pacer.gap)
                pacer.spend(now, self._context.run(self._screen.update, scene, whole))

    def _take_marks(self) -> None:
        self._seen, marks = self._sampler.history.marks_after(self._seen)
        self._trace.mark(mark for mark in marks if mark.kind != "cell")

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        with self._lock:
            try:
                yield
            except Exception:
                _log.debug("The live view failed", exc_info=True)
