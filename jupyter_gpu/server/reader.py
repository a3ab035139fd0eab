"""Reads the driver and the record off the server's loop, and only when someone asks."""

from __future__ import annotations

import asyncio
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from typing import Generic, TypeVar

from jupyter_gpu.advice.processes import NAMELESS, Tenant, card_notes, tenants
from jupyter_gpu.monitor import clock
from jupyter_gpu.monitor.host import HostMeter
from jupyter_gpu.monitor.pressure import is_low
from jupyter_gpu.monitor.snapshot import read_gpus, why_no_gpu

T = TypeVar("T")

_FRESH_S = 1.0
_PATIENCE_S = 10.0


class SharedRead(Generic[T]):
    """However many pages are open, one read runs at a time, and its answer serves for a second."""

    def __init__(self) -> None:
        self._answer: Future[T] | None = None
        self._started = 0.0

    async def get(self, read: Callable[[], T]) -> T:
        """Raises `asyncio.TimeoutError` while a read hangs."""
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
    return [gpu.as_json() for gpu in read_gpus()]


def overview(notebooks: Mapping[int, str], meter: HostMeter) -> dict[str, object]:
    """The current readings that the page shows."""
    cards, listed, host = read_gpus(), tenants(notebooks), meter.read()
    processes = [row for card in listed.values() for row in _by_notebook(card or ())]
    used, total = host.memory_used, host.memory_total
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
        "now": clock.now(),
        "gpus": [gpu.as_json() for gpu in cards],
        "host": {
            "cpu": host.cpu,
            "memory_used": used,
            "memory_total": total,
            "is_low": used is not None and total is not None and is_low(total - used, total),
        },
        "processes": processes,
        "notes": notes,
        "problem": None if cards else why_no_gpu(),
    }


def _by_notebook(card: Sequence[Tenant]) -> list[dict[str, object]]:
    """One row for all the processes of a notebook, and one for each other process."""
    groups: dict[object, list[Tenant]] = {}
    for tenant in card:
        groups.setdefault(tenant.notebook or tenant.pid, []).append(tenant)
    rows: list[dict[str, object]] = []
    for group in sorted(groups.values(), key=lambda group: -(_memory(group) or 0)):
        first = group[0]
        names = {"gpu": first.gpu, "name": first.name, "notebook": first.notebook}
        rows.append({**names, "pids": [each.pid for each in group], "memory": _memory(group)})
    return rows


def _memory(group: Sequence[Tenant]) -> int | None:
    known = [tenant.memory for tenant in group if tenant.memory is not None]
    return sum(known) if known else None
