"""What the cards did while a cell, or a series of cells, was running."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace

from jupyter_gpu.monitor.history import Thinned, highest
from jupyter_gpu.monitor.readings import Gpu, Mark, Sample

_POINTS = 128
_MARKS = 512
_SHORTEST_S = 1.0  # the driver averages utilization and power over as much as the last second


@dataclass(frozen=True, slots=True)
class Totals:
    seconds: float
    peaks: dict[int, int]  # bytes in use on each card, by its index
    tensors_peak: int | None  # known only if torch's own peak rose
    utilization: float | None
    energy: float | None  # J
    host_peak: int | None
    host_cpu: float | None
    ooms: int
    paused: float  # s


class Trace:
    """Times in it are seconds of running: the time from a last sample to a `resume` is cut out."""

    def __init__(self, first: Sample) -> None:
        self.cards = tuple(gpu.index for gpu in first.shown)
        self.latest = first
        self.seconds = 0.0
        self.ooms: list[float] = []
        self.cells: list[tuple[float, str]] = []
        self.pauses: list[tuple[float, float]] = []
        self.pause: Mark | None = None  # the one that is going on
        self._now = first.time
        self._points = Thinned(_POINTS)
        self._peaks: dict[int, int] = {}
        self._tensors_peak: int | None = None
        self._host_peak: int | None = None
        self._integrals: dict[tuple[str, int | None], tuple[float, float]] = {}
        self._energy: float | None = None
        self._oom_count = 0
        self._paused = 0.0
        self._note(first)

    @property
    def points(self) -> list[Sample]:
        return self._points.samples

    def gpus(self, sample: Sample) -> list[Gpu]:
        """Our cards in a sample, blank where it lacks one."""
        found = {gpu.index: gpu for gpu in sample.gpus}
        return [found.get(index) or Gpu(index) for index in self.cards]

    def resume(self, sample: Sample) -> None:
        self.latest, self._now = sample, sample.time
        if not self.seconds:  # a fresher start
            self.points.clear()
            self._peaks, self._host_peak = {}, None
        self._note(sample)

    def advance(self, time: float) -> None:
        """The system's clock may be set back, and ours never is."""
        self.seconds += max(time - self._now, 0)
        self._now = time

    def add(self, sample: Sample) -> None:
        self.advance(sample.time)
        step = max(sample.time - self.latest.time, 0)
        for before, gpu in zip(self.gpus(self.latest), self.gpus(sample), strict=True):
            self._integrate("utilization", gpu.index, gpu.utilization, step)
            self._integrate("power", gpu.index, gpu.power, step)
            if gpu.energy is not None and before.energy is not None and gpu.energy >= before.energy:
                self._energy = (self._energy or 0) + gpu.energy - before.energy
            elif gpu.power is not None:  # cards before Volta have no counter
                self._energy = (self._energy or 0) + gpu.power * step
            if (gpu.tensors_peak or 0) > (before.tensors_peak or 0):
                self._tensors_peak = highest(self._tensors_peak, gpu.tensors_peak)
        self._integrate("cpu", None, sample.host.cpu, step)
        self.latest = sample
        self._note(sample)

    def mark(self, marks: Iterable[Mark]) -> None:
        for mark in marks:
            at = max(self.seconds + mark.time - self._now, 0)
            if mark.kind == "oom":
                self._oom_count += 1
                self.ooms.append(at)
            elif mark.kind == "cell":
                self.cells.append((at, mark.label))
            elif mark.kind == "pause":
                self.pause = replace(mark, time=self.pause.time if self.pause else at)
            elif self.pause:
                self.pauses.append((self.pause.time, at))
                self._paused += at - self.pause.time
                self.pause = None
        if len(self.ooms) + len(self.cells) + len(self.pauses) > _MARKS:
            most = _MARKS // 6
            self.ooms = [at for at, _ in spread([(at, "") for at in self.ooms], self.seconds, most)]
            self.cells = spread(self.cells, self.seconds, most)
            self.pauses = join(self.pauses, most)

    def mean(self, name: str, card: int | None) -> float | None:
        """Over time, of a card's "utilization" or "power", or of the host's "cpu"."""
        area, seconds = self._integrals.get((name, card), (0, 0))
        return area / seconds if seconds and self.seconds >= _SHORTEST_S else None

    def totals(self) -> Totals:
        busy = [m for card in self.cards if (m := self.mean("utilization", card)) is not None]
        return Totals(
            seconds=self.seconds,
            peaks=dict(self._peaks),
            tensors_peak=self._tensors_peak,
            utilization=sum(busy) / len(busy) if busy else None,
            energy=self._energy if self.seconds >= _SHORTEST_S else None,
            host_peak=self._host_peak,
            host_cpu=self.mean("cpu", None),
            ooms=self._oom_count,
            paused=self._paused + (self.seconds - self.pause.time if self.pause else 0),
        )

    def _note(self, sample: Sample) -> None:
        gpus = tuple(self.gpus(sample))
        self._points.add(Sample(self.seconds, gpus, sample.host))
        self._host_peak = highest(self._host_peak, sample.host.memory_used)
        for gpu in gpus:
            if gpu.usable.memory_used is not None:
                self._peaks[gpu.index] = max(self._peaks.get(gpu.index, 0), gpu.usable.memory_used)

    def _integrate(self, name: str, card: int | None, value: float | None, step: float) -> None:
        if value is not None:
            area, seconds = self._integrals.get((name, card), (0, 0))
            self._integrals[name, card] = area + value * step, seconds + step


def spread(marks: list[tuple[float, str]], span: float, most: int) -> list[tuple[float, str]]:
    """Where there are too many marks, the last in each of `most` equal stretches of `span`."""
    if len(marks) <= most:
        return marks
    return list({min(int(m[0] / (span or 1) * most), most - 1): m for m in marks}.values())


def join(bands: list[tuple[float, float]], most: int) -> list[tuple[float, float]]:
    """Where there are too many bands, closes the narrowest gaps between them."""
    if len(bands) <= most:
        return bands
    gaps = sorted(range(1, len(bands)), key=lambda n: bands[n - 1][1] - bands[n][0])
    starts = [0, *sorted(gaps[: most - 1])]
    ends = [*starts[1:], len(bands)]
    return [(bands[a][0], bands[b - 1][1]) for a, b in zip(starts, ends, strict=True)]
