"""Memory and speed against batch size, as one image that suits light and dark themes."""

from __future__ import annotations

import base64
import math
from collections.abc import Callable, Mapping, Sequence
from html import escape

from jupyter_gpu.units import format_bytes
from jupyter_gpu.views.answer import Figure
from jupyter_gpu.views.scene import BUSY, GREY, MEMORY

_PANEL, _HEIGHT = 380, 210
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 362, 32, 172

_Scale = Callable[[float], float]


def scale_plot(
    fixed: int, peaks: Mapping[int, int], speeds: Mapping[str, Mapping[int, float]]
) -> Figure:
    """`peaks` and each of `speeds` are by batch size."""
    panels = [_memory(fixed, peaks)]
    if timed := {name: rates for name, rates in speeds.items() if rates}:
        panels.append(f'<g transform="translate({_PANEL})">{_speed(timed)}</g>')
    svg = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{_PANEL * len(panels)}" '
        f'height="{_HEIGHT}" viewBox="0 0 {_PANEL * len(panels)} {_HEIGHT}" '
        f'font-family="system-ui,sans-serif" font-size="11" fill="{GREY}">{"".join(panels)}</svg>'
    )
    uri = "data:image/svg+xml;base64," + base64.b64encode(svg.encode()).decode()
    return Figure(uri, "Peak memory and samples per second, by batch size")


def _memory(fixed: int, peaks: Mapping[int, int]) -> str:
    widest, highest = max(peaks), max(peaks.values())
    step = 2 ** math.ceil(math.log2(max(highest, 4) / 4))
    ticks = [step * n for n in range(math.ceil(highest / step) + 1)]
    x, y = _between(0, widest, _LEFT, _RIGHT), _between(0, ticks[-1], _BOTTOM, _TOP)
    floor, start = y(fixed), x(min(peaks))
    line = _points([(x(size), y(peak)) for size, peak in sorted(peaks.items())])
    return (
        _frame(
            "Peak memory",
            {x(size): f"{size:,}" for size in (widest * n // 4 for n in range(5))},
            {y(tick): format_bytes(tick).replace(".0", "") for tick in ticks},
            {"fixed": GREY, "during a step": MEMORY},
        )
        + f'<path d="M{start:.1f} {floor:.1f}H{_RIGHT}V{_BOTTOM}H{start:.1f}z" opacity=".5"/>'
        + f'<polygon points="{start:.1f},{floor:.1f} {line} {_RIGHT},{floor:.1f}" '
        + f'fill="{MEMORY}" opacity=".25"/>'
        + f'<polyline points="{line}" fill="none" stroke="{MEMORY}" stroke-width="2"/>'
    )


def _speed(speeds: Mapping[str, Mapping[int, float]]) -> str:
    """Both axes are logarithmic: a GPU can be a hundred times as fast."""
    rates = [math.log10(rate) for series in speeds.values() for rate in series.values()]
    low = math.floor(min(rates))
    high = max(math.ceil(max(rates)), low + 1)
    widest = max(math.ceil(math.log2(max(map(max, speeds.values())))), 1)
    x, y = _between(0, widest, _LEFT, _RIGHT), _between(low, high, _BOTTOM, _TOP)
    colours = dict(zip(speeds, (GREY, BUSY), strict=False))
    drawing = _frame(
        "Samples per second",
        {x(power): f"{2**power:,}" for power in range(0, widest + 1, widest // 8 + 1)},
        {y(power): f"{10**power:,}" for power in range(low, high + 1)},
        colours,
    )
    for name, colour in colours.items():
        places = [(x(math.log2(n)), y(math.log10(r))) for n, r in sorted(speeds[name].items())]
        drawing += f'<polyline points="{_points(places)}" fill="none" stroke="{colour}" '
        drawing += 'stroke-width="2"/>'
        for a, b in places:
            drawing += f'<circle cx="{a:.1f}" cy="{b:.1f}" r="2.5" fill="{colour}"/>'
    return drawing


def _frame(
    title: str, xs: Mapping[float, str], ys: Mapping[float, str], legend: Mapping[str, str]
) -> str:
    keys = "".join(
        f'<tspan dx="10" fill="{colour}">■ {escape(name)}</tspan>'
        for name, colour in legend.items()
    )
    parts = [
        f'<text x="{_LEFT}" y="16" font-size="12" font-weight="600">{title}</text>',
        f'<text x="{_RIGHT}" y="16" text-anchor="end">{keys}</text>',
        _label((_LEFT + _RIGHT) / 2, _BOTTOM + 32, "batch size", "middle"),
        *(_label(x, _BOTTOM + 16, text, "middle") for x, text in xs.items()),
    ]
    for y, text in ys.items():
        parts.append(f'<path d="M{_LEFT} {y:.1f}H{_RIGHT}" stroke="{GREY}" opacity=".3"/>')
        parts.append(_label(_LEFT - 6, y + 4, text, "end"))
    return "".join(parts)


def _label(x: float, y: float, text: str, anchor: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{text}</text>'


def _between(low: float, high: float, start: float, end: float) -> _Scale:
    return lambda value: start + (end - start) * (value - low) / (high - low)


def _points(places: Sequence[tuple[float, float]]) -> str:
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in places)
