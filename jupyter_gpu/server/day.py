"""Keeps a day of readings in the record, for the page's long charts."""

from __future__ import annotations

import logging
import math
import threading
import time

from tornado.ioloop import PeriodicCallback

from jupyter_gpu.monitor import clock
from jupyter_gpu.monitor.host import HostMeter
from jupyter_gpu.monitor.readings import Sample
from jupyter_gpu.monitor.snapshot import read_gpus
from jupyter_gpu.runs import minutes
from jupyter_gpu.runs.database import Database, RecordError
from jupyter_gpu.server.kernels import Kernels

_log = logging.getLogger(__name__)

_PERIOD_S = 15


class Day:
    """Reads only while a kernel runs or the page is open: it keeps a laptop's card awake."""

    def __init__(self, kernels: Kernels, *, is_recorded: bool) -> None:
        self._kernels = kernels
        self._is_recorded = is_recorded
        self._host = HostMeter(longest=2 * _PERIOD_S)
        self._thread: threading.Thread | None = None
        self._last = -math.inf
        self._problem: str | None = None  # why the last write failed

    def start(self) -> None:
        PeriodicCallback(self._tick, 1000).start()

    def sample_if_due(self) -> None:
        """On a thread, and never on a second one while the driver or the disk holds the first."""
        is_free = self._thread is None or not self._thread.is_alive()
        if self._is_recorded and is_free and time.monotonic() - self._last >= _PERIOD_S:
            self._last = time.monotonic()
            self._thread = threading.Thread(target=self._sample, daemon=True)
            self._thread.start()

    def read(self) -> dict[str, object]:
        """The minutes of each card by its UUID, and those of the host."""
        try:
            devices, problem = minutes.last_day(Database()), self._problem
        except RecordError as error:
            devices, problem = {}, f"The record cannot be read. {error}"
        host = devices.pop(minutes.host_name(), [])
        return {"cards": devices, "host": host, "problem": problem}

    def _tick(self) -> None:
        if self._kernels.by_id:
            self.sample_if_due()

    def _sample(self) -> None:
        try:
            minutes.add(Database(), Sample(clock.now(), read_gpus(), self._host.read()))
            self._problem = None
        except RecordError as error:
            _log.debug("A reading could not be recorded", exc_info=True)
            self._problem = f"The record cannot be written. {error}"
