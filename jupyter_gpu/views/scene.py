"""What a live view shows and where, for the chart, the picture and the text to draw alike.

Each card has a lane, with its figures on the left and its curves on the right. Both curves run
from 0 to 100% of the card. A strip below them has the host's RAM.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from jupyter_gpu.monitor.pressure import is_low
from jupyter_gpu.monitor.readings import Gpu, Host
from jupyter_gpu.monitor.trace import Trace, join, spread
from jupyter_gpu.views import words

# Mid-tones, which read on a light and on a dark page: a saved picture cannot know the theme.
MEMORY, BUSY, OOM, PAUSE, GREY = "#3584e4", "#1a9c6b", "#e5484d", "#d08700", "#7b828c"
RAM = "#a05bd0"

WIDTH = 880  # at most; px, as are all lengths here
NARROW, TINY = 800, 540  # below these widths the picture has fewer words
TOP, BOTTOM, RIGHT, LEFT = 18, 26, 26, 8  # margins around the curves
STRIP = 30  # the height of the host's
_GAP = 12  # between lanes
INTERVALS = 6  # on the time axis
_MOST_MARKS = 16  # of a kind: more would only blot out the curves
_LABEL_ROOM = 0.1  # of the time axis
_STEPS = (1, 2, 5, 10, 20, 30, 60, 120, 300, 600, 1200, 1800, 3600, 7200, 14400, 21600, 43200)

_HUNG = "The NVIDIA driver is not answering. Check with nvidia-smi."
_LOW_RAM = "Host RAM is running low. If it runs out, the system kills the kernel."

Curve = tuple[float | None, ...]  # shares from 0 to 1, or None for a gap


@dataclass(frozen=True, slots=True)
class Lane:
    tag: str
    title: str
    labels: tuple[str, str]  # of the two curves
    figures: tuple[str, str]
    shares: tuple[float | None, float | None]
    details: str
    memory: Curve
    busy: Curve


@dataclass(frozen=True, slots=True)
class Scene:
    """Places on the time axis run from 0 to 1."""

    lanes: tuple[Lane, ...]
    host: Lane | None  # the strip; None where the host has the only lane
    x: tuple[float, ...]
    ticks: tuple[tuple[float, str], ...]
    ooms: tuple[float, ...]
    cells: tuple[tuple[float, str], ...]
    pauses: tuple[tuple[float, float], ...]
    status: str
    alerts: tuple[str, ...]  # each is shown on a line of its own
    read_at: str  # the time of the latest sample
    gap: float  # seconds until the next one
    cell_labels: tuple[tuple[float, str], ...]

    @property
    def lane_height(self) -> int:
        return {1: 132, 2: 72, 3: 54, 4: 48}.get(len(self.lanes), 38)

    @property
    def height(self) -> int:
        return self.bottom + BOTTOM

    @property
    def bottom(self) -> int:
        """How far below the top the time axis lies."""
        return self.floor(len(self.lanes) - 1) + (_GAP + STRIP if self.host else 0)

    def floor(self, lane: int) -> int:
        """How far below the top that lane's zero lies."""
        return TOP + self.lane_height + lane * (self.lane_height + _GAP)

    def labels(self) -> list[tuple[float, str, str]]:
        """The place, text and colour of as many marks' labels as do not overlap."""
        wanted = [(at, "OOM", OOM) for at in self.ooms]
        wanted += [((start + end) / 2, "paused", PAUSE) for start, end in self.pauses]
        placed: list[tuple[float, str, str]] = []
        for label in wanted:
            if all(abs(label[0] - other[0]) > _LABEL_ROOM for other in placed):
                placed.append(label)
        for at, text in self.cell_labels:  # each joins a label that is in its way
            near = (n for n, other in enumerate(placed) if abs(at - other[0]) <= _LABEL_ROOM)
            if (n := next(near, None)) is None:
                placed.append((at, text, GREY))
            else:
                placed[n] = placed[n][0], f"{placed[n][1]} {text}", placed[n][2]
        return placed


def compose(trace: Trace, *, live: bool, gap: float = 0) -> Scene:
    """A live scene has room to grow, so that its axis seldom changes. `gap` is to the next one."""
    step = _step(max(trace.seconds, 30) if live else trace.seconds)
    span = step * INTERVALS if live else max(trace.seconds, 1e-3)
    ticks = [(n * step / span, words.whole_duration(n * step)) for n in range(int(span / step) + 1)]
    if len(ticks) == 1:  # it took less than a step
        ticks.append((1, words.duration(trace.seconds)))
    pauses = trace.pauses + ([(trace.pause.time, trace.seconds)] if trace.pause else [])
    ooms = spread([(at, "") for at in trace.ooms], span, _MOST_MARKS)
    cells = spread(trace.cells, span, _MOST_MARKS)
    status = [words.whole_duration(trace.seconds)] if live else []
    if gap >= 10:
        status.append(f"next in {words.whole_duration(gap if gap < 60 else round(gap / 60) * 60)}")
    cards, host = _gpu_lanes(trace, live), _host_lane(trace, live)
    return Scene(
        lanes=cards or (host,),
        host=host if cards else None,
        x=tuple(point.time / span for point in trace.points),
        ticks=tuple(ticks),
        ooms=tuple(min(at / span, 1) for at, _ in ooms),
        cells=tuple((min(at / span, 1), label) for at, label in cells),
        pauses=tuple((a / span, min(b / span, 1)) for a, b in join(pauses, _MOST_MARKS * 3 // 5)),
        status=" · ".join(status),
        alerts=alerts(trace) if live else (),
        read_at=words.moment(trace.latest.time),
        gap=gap,
        cell_labels=_cell_labels(trace.cells, span),
    )


def alerts(trace: Trace) -> tuple[str, ...]:
    """What the user should know at once."""
    found = []
    if trace.pause:
        found.append(f"Paused{': ' * bool(trace.pause.label)}{trace.pause.label}")
    if trace.latest.is_silent:
        found.append(_HUNG)
    if _is_short(trace.latest.host.memory_used, trace.latest.host.memory_total):
        found.append(_LOW_RAM)
    return tuple(found)


def warnings(trace: Trace) -> list[str]:
    """What remains of the alerts when the view rests."""
    found = [_HUNG] if trace.latest.is_silent else []
    peak, total = trace.totals().host_peak, trace.latest.host.memory_total
    if _is_short(peak, total):
        found.append(f"Host RAM ran low, with {words.used_of(peak, total)} in use at the peak.")
    return found


def _is_short(used: int | None, total: int | None) -> bool:
    return used is not None and total is not None and is_low(total - used, total)


def _cell_labels(cells: list[tuple[float, str]], span: float) -> tuple[tuple[float, str], ...]:
    """Cells that begin close together share one, such as [3–6]."""
    groups: list[tuple[float, list[str]]] = []
    for at, number in cells:
        if number and groups and min(at / span, 1) - groups[-1][0] <= _LABEL_ROOM:
            groups[-1][1][1:] = [number]
        elif number:
            groups.append((min(at / span, 1), [number]))
    return tuple((at, f"[{'–'.join(numbers)}]") for at, numbers in groups)


def _step(seconds: float) -> int:
    wanted = seconds / INTERVALS
    return next((s for s in _STEPS if s >= wanted), 86400 * max(math.ceil(wanted / 86400), 1))


def _share(part: float | None, whole: float | None) -> float | None:
    return None if part is None or not whole else min(part / whole, 1)


def _memory(gpu: Gpu, host: Host) -> tuple[int | None, int | None]:
    source = host if gpu.shares_ram else gpu.usable
    return source.memory_used, source.memory_total


def _gpu_lanes(trace: Trace, live: bool) -> tuple[Lane, ...]:
    """A live lane has the current figures, and a finished one the peak and the mean."""
    lanes = []
    for place, gpu in enumerate(trace.gpus(trace.latest)):
        past = [point.gpus[place] for point in trace.points]
        memory = [_memory(g, point.host) for g, point in zip(past, trace.points, strict=True)]
        label = "shared RAM" if gpu.shares_ram else "memory"
        if live:
            used, total = _memory(gpu, trace.latest.host)
            busy, heat, power = gpu.utilization, gpu.temperature, gpu.power
            labels = label[0].upper() + label[1:], "Utilization"
        else:
            used, total = max(memory, key=lambda pair: pair[0] or 0)
            busy, power = trace.mean("utilization", gpu.index), trace.mean("power", gpu.index)
            heat = max((g.temperature for g in past if g.temperature is not None), default=None)
            labels = f"Peak {label}", "Mean utilization"
        details = [f"{v:.0f} {unit}" for v, unit in ((heat, "°C"), (power, "W")) if v is not None]
        lanes.append(
            Lane(
                tag=f"GPU {gpu.index}",
                title=words.short_name(gpu),
                labels=labels,
                figures=(words.used_of(used, total), words.figure(busy, "%")),
                shares=(_share(used, total), _share(busy, 100)),
                details="not answering" if gpu.error else " · ".join(details),
                memory=tuple(_share(*pair) for pair in memory),
                busy=tuple(_share(g.utilization, 100) for g in past),
            )
        )
    return tuple(lanes)


def _host_lane(trace: Trace, live: bool) -> Lane:
    host, totals = trace.latest.host, trace.totals()
    used, cpu = (host.memory_used, host.cpu) if live else (totals.host_peak, totals.host_cpu)
    return Lane(
        tag="Host",
        title="No GPU",
        labels=("Host RAM", "Host CPU") if live else ("Peak host RAM", "Mean host CPU"),
        figures=(words.used_of(used, host.memory_total), words.figure(cpu, "%")),
        shares=(_share(used, host.memory_total), _share(cpu, 100)),
        details="",
        memory=tuple(_share(p.host.memory_used, p.host.memory_total) for p in trace.points),
        busy=() if trace.cards else tuple(_share(p.host.cpu, 100) for p in trace.points),
    )
