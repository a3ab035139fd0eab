"""One background thread that takes every sample, and one that notices when that hangs."""

from __future__ import annotations

import logging
import threading
import time
from collections import deque
from collections.abc import Callable

from jupyter_gpu.monitor import clock
from jupyter_gpu.monitor.history import History
from jupyter_gpu.monitor.readings import Gpu, Sample

_log = logging.getLogger(__name__)

_SILENT_AFTER = 4  # looks, a second apart, between which no call to the driver returned

Subscriber = Callable[[Sample], object]


class Sampler:
    """Samples while anyone subscribes, and sleeps otherwise. The thread starts on first use.

    The driver is only ever called on that thread, so one that hangs cannot hang a cell. While
    it hangs, subscribers get a silent sample every second, with the host's figures alone.
    """

    def __init__(self) -> None:
        self.history = History()
        self.latest: Sample | None = None
        self._changed = threading.Condition()
        self._subscribers: dict[object, tuple[Subscriber, float]] = {}
        self._waiting: deque[tuple[int, Subscriber]] = deque(maxlen=100)
        self._thread: threading.Thread | None = None
        self._watchdog: threading.Thread | None = None
        self._has_work = threading.Event()  # the sampler's thread is not asleep for good
        self._has_closed = threading.Event()
        self._is_sampling = False
        self._asked = self._answered = 0
        self._closed = self._stuck = False

    def subscribe(
        self, callback: Subscriber, period: float = 1.0, *, first: bool = False
    ) -> Callable[[], None]:
        """Calls back on the sampler's thread with every sample, at least every `period` seconds.

        Returns the function that ends it. One more call may be under way by then. A `first`
        one is called before the others, which thus see its marks with the same sample.
        """
        key = object()
        with self._changed:
            new, old = {key: (callback, period)}, self._subscribers
            self._subscribers = new | old if first else old | new
            self._wake()

        def unsubscribe() -> None:
            with self._changed:
                self._subscribers.pop(key, None)

        return unsubscribe

    def sample(self, timeout: float = 15) -> Sample | None:
        """A sample taken after this call, or `None` if the driver does not answer in time."""
        with self._changed:
            if self._stuck or self._closed:  # having waited in vain once is enough
                return None
            ticket = self._asked = self._asked + 1
            self._wake()
            self._stuck = not self._changed.wait_for(lambda: self._answered >= ticket, timeout)
            return None if self._stuck else self.latest

    def once(self, callback: Subscriber) -> None:
        """Like `sample`, without waiting. The callback has run when a later `sample` returns."""
        with self._changed:
            self._asked += 1
            self._waiting.append((self._asked, callback))
            self._wake()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._subscribers.clear()
            self._changed.notify_all()
        self._has_work.set()
        self._has_closed.set()
        for thread in filter(None, (self._watchdog, self._thread)):
            thread.join(timeout=5)

    def _wake(self) -> None:
        if not self._closed and not (self._thread and self._thread.is_alive()):
            self._thread = threading.Thread(target=self._run, name="jupyter_gpu", daemon=True)
            self._thread.start()
        if not self._closed and not (self._watchdog and self._watchdog.is_alive()):
            name = "jupyter_gpu watchdog"
            self._watchdog = threading.Thread(target=self._watch, name=name, daemon=True)
            self._watchdog.start()
        self._changed.notify_all()

    def _run(self) -> None:
        # Imported here so that loading the extension does not wait for them.
        from jupyter_gpu.monitor.host import HostMeter
        from jupyter_gpu.monitor.snapshot import read_gpus

        host, last = HostMeter(), -float("inf")
        while (ticket := self._wait(last)) is not None:
            last, sample = time.monotonic(), None
            self._is_sampling = True
            try:
                gpus = read_gpus()
                sample = Sample(clock.now(), gpus, host.read())
                self.history.add(sample)
                while self._waiting and self._waiting[0][0] <= ticket:
                    _tell([self._waiting.popleft()[1]], sample)
            except Exception:
                _log.debug("A sample failed", exc_info=True)
            with self._changed:
                self.latest, self._answered, self._stuck = sample, ticket, False
                subscribers = [callback for callback, _ in self._subscribers.values()]
                self._changed.notify_all()
            if sample:
                _tell(subscribers, sample)
            del subscribers  # they may refer to a finished cell
            self._is_sampling = False  # only now, since a subscriber may call the driver too

    def _watch(self) -> None:
        """Goes by the driver's progress and not by the time, which a busy cell stretches."""
        from jupyter_gpu.monitor import nvml
        from jupyter_gpu.monitor.host import HostMeter

        host, progress, stalled = HostMeter(), nvml.progress(), 0
        while self._has_work.wait() and not self._has_closed.wait(1):
            before, progress = progress, nvml.progress()
            stalled = stalled + 1 if self._is_sampling and progress == before else 0
            if stalled >= _SILENT_AFTER and (latest := self.latest) and latest.gpus:
                with self._changed:
                    subscribers = [callback for callback, _ in self._subscribers.values()]
                if subscribers:
                    gpus = tuple(map(_without_figures, latest.gpus))
                    sample = Sample(clock.now(), gpus, host.read(), is_silent=True)
                    self.history.add(sample)
                    _tell(subscribers, sample)
                del subscribers

    def _wait(self, last: float) -> int | None:
        """Until a sample is due. Gives the request that it will answer, or `None` once closed."""
        with self._changed:
            while not self._closed:
                period = min((period for _, period in self._subscribers.values()), default=None)
                left = None if period is None else last + period - time.monotonic()
                if self._asked > self._answered or (left is not None and left <= 0):
                    self._has_work.set()
                    return self._asked
                if left is None:
                    self._has_work.clear()
                self._changed.wait(left)
        return None


def _without_figures(gpu: Gpu) -> Gpu:
    return Gpu(
        gpu.index,
        gpu.name,
        gpu.uuid,
        shares_ram=gpu.shares_ram,
        error="the driver is not answering",
        visible=gpu.visible,
        cuda_index=gpu.cuda_index,
    )


def _tell(subscribers: list[Subscriber], sample: Sample) -> None:
    for callback in subscribers:
        try:
            callback(sample)
        except Exception:
            _log.debug("A subscriber failed", exc_info=True)
