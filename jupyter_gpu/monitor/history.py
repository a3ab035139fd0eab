"""Samples and marks over time, in bounded memory, with their peaks kept."""

from __future__ import annotations

import threading
from collections import deque
from dataclasses import replace
from itertools import islice
from typing import TypeVar

from jupyter_gpu.monitor import clock
from jupyter_gpu.monitor.readings import Gpu, Host, Mark, MarkKind, Sample

N = TypeVar("N", int, float)


def highest(a: N | None, b: N | None) -> N | None:
    return b if a is None else a if b is None else max(a, b)


def merge(early: Sample, late: Sample) -> Sample:
    """One sample for two, at the later time: peak memory and temperature, and mean rates."""

    def mean(a: float | None, b: float | None) -> float | None:
        if a is None or b is None:
            return highest(a, b)
        return (a * early.count + b * late.count) / (early.count + late.count)

    def card(a: Gpu, b: Gpu) -> Gpu:
        fuller = a if (a.memory_used or -1) > (b.memory_used or -1) else b
        parts = zip(a.slices, b.slices, strict=False)
        return replace(
            b,
            memory_used=highest(a.memory_used, b.memory_used),
            memory_total=highest(a.memory_total, b.memory_total),
            memory_free=fuller.memory_free,
            utilization=mean(a.utilization, b.utilization),
            temperature=highest(a.temperature, b.temperature),
            power=mean(a.power, b.power),
            throttle=tuple(sorted({*a.throttle, *(b.throttle or ())}))
            if a.throttle
            else b.throttle,
            slices=tuple(max(pair[::-1], key=lambda p: p.memory_used or 0) for pair in parts),
            tensors=highest(a.tensors, b.tensors),
            cache=highest(a.cache, b.cache),
        )

    cards = {gpu.index: gpu for gpu in early.gpus}
    for gpu in late.gpus:
        cards[gpu.index] = card(cards[gpu.index], gpu) if gpu.index in cards else gpu
    host = Host(
        mean(early.host.cpu, late.host.cpu),
        highest(early.host.memory_used, late.host.memory_used),
        late.host.memory_total,
    )
    return Sample(late.time, tuple(cards.values()), host, early.count + late.count)


class Thinned:
    """At most `capacity` samples for any length of time: when full, neighbours are merged."""

    def __init__(self, capacity: int) -> None:
        self.samples: list[Sample] = []
        self._capacity = capacity
        self._stride = 1

    def add(self, sample: Sample) -> None:
        samples = self.samples
        if len(samples) >= self._capacity and samples[-1].count >= self._stride:
            pairs = zip(samples[::2], samples[1::2], strict=False)
            samples[:] = [merge(*pair) for pair in pairs] + samples[len(samples) // 2 * 2 :]
            self._stride *= 2
        if samples and samples[-1].count < self._stride:
            samples[-1] = merge(samples[-1], sample)
        else:
            samples.append(sample)


class History:
    """The latest samples as they were taken, and all older ones thinned. Safe from any thread."""

    def __init__(self, recent: int = 3600, older: int = 1024, marks: int = 10_000) -> None:
        self._lock = threading.Lock()
        self._recent: deque[Sample] = deque(maxlen=recent)
        self._older = Thinned(older)
        self._marks: deque[Mark] = deque(maxlen=marks)
        self.marks_made = 0

    def add(self, sample: Sample) -> None:
        with self._lock:
            if len(self._recent) == self._recent.maxlen:
                self._older.add(self._recent[0])
            self._recent.append(sample)

    def mark(self, kind: MarkKind, label: str = "") -> None:
        with self._lock:
            self._marks.append(Mark(clock.now(), kind, label))
            self.marks_made += 1

    def samples(self, since: float = 0) -> list[Sample]:
        with self._lock:
            return _since(since, self._older.samples) + _since(since, self._recent)

    def marks(self, since: float = 0) -> list[Mark]:
        with self._lock:
            return _since(since, self._marks)

    def marks_after(self, seen: int) -> tuple[int, list[Mark]]:
        """`marks_made`, and the marks that are new since it was `seen`."""
        with self._lock:
            new = list(islice(reversed(self._marks), self.marks_made - seen))
            return self.marks_made, new[::-1]


Timed = TypeVar("Timed", Sample, Mark)


def _since(time: float, items: list[Timed] | deque[Timed]) -> list[Timed]:
    found = []
    for item in reversed(items):
        if item.time < time:
            break
        found.append(item)
    return found[::-1]
