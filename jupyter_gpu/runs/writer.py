"""The thread that writes a kernel's runs, so that no cell ever waits for the disk."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from jupyter_gpu.runs import pending, store
from jupyter_gpu.runs.database import Database
from jupyter_gpu.runs.following import OpenRun

_log = logging.getLogger(__name__)

_LOOK_EVERY_S = 1
_RETRY_S = 10
_PATIENCE_S = 30  # for other processes that have the file
_MOST_WAITING = 100  # runs that cannot be written yet


class Writer:
    """Writes each run when it is due. An end that cannot be written is tried again later."""

    def __init__(self, notebook: Callable[[], str | None]) -> None:
        """`notebook` gives the current path, which a rename changes."""
        self.problem: str | None = None  # why the last write failed
        self._notebook = notebook
        self._runs: list[OpenRun] = []
        self._written: set[OpenRun] = set()
        self._changed = threading.Condition()
        self._asked = self._answered = 0
        self._thread = threading.Thread(target=self._run, name="jupyter_gpu runs", daemon=True)
        self._closed = False
        self._retry_at = 0.0

    def add(self, run: OpenRun) -> None:
        with self._changed:
            self._runs.append(run)
            if self._thread.ident is None:
                self._thread.start()
        self.wake()

    def wake(self) -> None:
        with self._changed:
            self._asked += 1
            self._changed.notify_all()

    def flush(self, timeout: float = 2) -> None:
        """Waits until all that is due has been written, or has failed to be."""
        if self._thread.is_alive():  # it is not in a forked child
            with self._changed:
                self._retry_at = 0
                self.wake()
                ticket = self._asked
                self._changed.wait_for(lambda: self._answered >= ticket, timeout)

    def close(self) -> None:
        self.flush()
        self._closed = True
        if self._thread.is_alive():
            self.wake()
            self._thread.join(timeout=1)

    def _run(self) -> None:
        while not self._closed:
            with self._changed:
                timeout = _LOOK_EVERY_S if self._runs else None
                self._changed.wait_for(lambda: self._asked > self._answered, timeout)
                ticket, runs = self._asked, list(self._runs)
            done = [run for run in runs if self._attend(run)]
            waiting = [run for run in runs if run.has_ended and run not in done]
            dropped = done + waiting[:-_MOST_WAITING]
            for run in dropped:
                pending.remove(run.run.key)
            with self._changed:
                for run in dropped:
                    self._runs.remove(run)
                    self._written.discard(run)
                self._answered = ticket
                self._changed.notify_all()

    def _attend(self, run: OpenRun) -> bool:
        """Returns whether nothing is left to do for it."""
        has_ended = run.has_ended  # read once, since the cell may end at any moment
        if has_ended and not run.is_wanted and run not in self._written:
            return True
        if time.monotonic() < self._retry_at or not (has_ended or run.is_due()):
            return False
        try:
            self._write(run, forget=has_ended and not run.is_wanted)
        except Exception as error:
            _log.debug("A run could not be written", exc_info=True)
            self.problem = str(error)
            self._retry_at = time.monotonic() + _RETRY_S
            return False
        self.problem = None
        return has_ended

    def _write(self, open_run: OpenRun, *, forget: bool) -> None:
        database = Database(patience=_PATIENCE_S)
        if forget:
            store.forget(database, open_run.run.key)
            return
        run, curves = open_run.take()
        run = replace(run, notebook=self._notebook())
        store.save(database, run, curves)
        self._written.add(open_run)
