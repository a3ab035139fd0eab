"""Reads the driver off the server's loop, and only when someone asks."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Generic, TypeVar

T = TypeVar("T")

_FRESH_S = 1.0
_PATIENCE_S = 10.0


class SharedRead(Generic[T]):
    """However many pages are open, one read runs at a time, and its answer serves for a second."""

    def __init__(self) -> None:
        self._answer: Future[T] | None = None
        self._started = 0.0

    async def get(self, read: Callable[[], T]) -> T:
        """Raises `asyncio.TimeoutError` while the driver hangs."""
        answer, now = self._answer, time.monotonic()
        if answer is None or (answer.done() and now - self._started >= _FRESH_S):
            answer = self._answer = Future()
            self._started = now
            answer.set_running_or_notify_cancel()  # so that one request's timeout cannot cancel it
            # Not an executor: Python waits for its threads, and the server could never stop.
            threading.Thread(target=_settle, args=(answer, read), daemon=True).start()
        if answer.done():
            return answer.result()
        left = self._started + _PATIENCE_S - now
        if left <= 0:
            raise asyncio.TimeoutError
        return await asyncio.wait_for(asyncio.wrap_future(answer), left)


def _settle(answer: Future[T], read: Callable[[], T]) -> None:
    try:
        answer.set_result(read())
    except Exception as error:
        answer.set_exception(error)


def gpus() -> list[dict[str, object]]:
    """The JSON of `%gpu --json`."""
    from jupyter_gpu.monitor.snapshot import read_gpus

    return [gpu.as_json() for gpu in read_gpus()]


def overview(notebooks: Mapping[int, str]) -> dict[str, object]:
    """All that the page shows."""
    from jupyter_gpu.advice.processes import NAMELESS, card_notes, tenants
    from jupyter_gpu.monitor.snapshot import read_gpus, why_no_gpu

    cards, listed = read_gpus(), tenants(notebooks)
    processes = [
        {"gpu": t.gpu, "pid": t.pid, "name": t.name, "notebook": t.notebook, "memory": t.memory}
        for card in listed.values()
        for t in card or ()
    ]
    notes = []
    for gpu in cards:
        on_it = listed.get(gpu.index)
        texts = [] if gpu.error else list(card_notes(gpu, on_it))
        if any(tenant.name is None for tenant in on_it or ()):
            texts.append(NAMELESS)
        if gpu.slices:
            texts.append("This card is divided into MIG slices, and so reports no utilization.")
        if gpu.shares_ram:
            texts.append("This card has no memory of its own: it shares the host's RAM.")
        notes += [{"gpu": gpu.index, "text": text} for text in texts]
    return {
        "gpus": [gpu.as_json() for gpu in cards],
        "processes": processes,
        "notes": notes,
        "problem": None if cards else why_no_gpu(),
    }
