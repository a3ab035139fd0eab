"""A scene as SVG, kept small because every update of the picture view carries all of it."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Iterator, Sequence
from html import escape
from itertools import groupby, pairwise

from jupyter_gpu.views.answer import Answer
from jupyter_gpu.views.scene import (
    BUSY,
    FIGURES_WIDTH,
    GREY,
    LEFT,
    MEMORY,
    OOM,
    PAUSE,
    RIGHT,
    TOP,
    Curve,
    Lane,
    Scene,
)

_WIDTH = 880
_COLUMN = FIGURES_WIDTH - 50  # the rest is for the scale
_X0 = FIGURES_WIDTH + LEFT
_SPAN = _WIDTH - RIGHT - _X0
_STYLE = ".e{text-anchor:end}.b{font-weight:600}.s{font-size:11px}.l{font-size:16px}"


def bundle(scene: Scene, lines: Sequence[str], plain: str) -> dict[str, str]:
    """The picture, with lines of text below. Unlike inline SVG, an image survives untrusted."""
    drawing = _svg(_WIDTH, scene, f"<style>{_STYLE}</style>{_figures(scene)}{_plot(scene)}")
    source = f"data:image/svg+xml;base64,{b64encode(drawing.encode()).decode()}"
    image = f'<img alt="Memory and utilization over time" width="{_WIDTH}" src="{source}">'
    text = Answer(*lines)._repr_html_() if lines else ""
    return {
        "text/html": f'<div class="jupyter-gpu-picture">{image}{text}</div>',
        "text/plain": plain,
    }


def figures(scene: Scene) -> str:
    """The left column alone, to stand inline beside the chart."""
    style = _STYLE.replace(".", ".jupyter-gpu-figures .")
    return _svg(FIGURES_WIDTH, scene, f"<style>{style}</style>{_figures(scene, 'currentColor')}")


def _svg(width: int, scene: Scene, content: str) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{scene.height}" '
        f'viewBox="0 0 {width} {scene.height}" font-family="system-ui,sans-serif" '
        f'font-size="12.5" fill="{GREY}">{content}</svg>'
    )


def _text(x: float, y: float, text: str, style: str = "", color: str = "") -> str:
    extras = f' class="{style}"' * bool(style) + f' fill="{color}"' * bool(color)
    printable = "".join(filter(str.isprintable, text))  # XML forbids control characters
    return f'<text x="{x:.0f}" y="{y:.0f}"{extras}>{escape(printable)}</text>' if text else ""


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def _figures(scene: Scene, ink: str = "") -> str:
    parts: list[str] = []
    height = scene.lane_height
    for place, lane in enumerate(scene.lanes):
        top = scene.floor(place) - height
        if len(scene.lanes) == 1:
            parts += _large(lane, top, ink)
            parts.append(_text(FIGURES_WIDTH, top + height / 2 + 4, "50%", "e s"))
        else:
            parts += _small(lane, top + height // 2 + 2, ink)
        if place == 0 or height >= 48:
            parts.append(_text(FIGURES_WIDTH, top + 8, "100%", "e s"))
            parts.append(_text(FIGURES_WIDTH, top + height, "0", "e s"))
    if len(scene.lanes) > 1:
        memory, busy = scene.lanes[0].labels
        parts += [_text(0, 11, memory, "s", MEMORY), _text(_COLUMN, 11, busy, "e s", BUSY)]
    base = scene.height - 8
    if scene.alert:
        parts.append(_text(0, base, _cut(scene.alert, 42), "b", PAUSE))
    else:
        parts.append(_text(0, base, scene.status))
    return "".join(parts)


def _large(lane: Lane, top: int, ink: str) -> Iterator[str]:
    yield _text(0, top + 10, _cut(lane.title, 28), "b l", ink)
    yield _text(0, top + 28, " · ".join(filter(None, [lane.tag, lane.details])))
    for row, color in enumerate((MEMORY, BUSY)):
        y = top + 68 + 48 * row
        yield _text(0, y, lane.labels[row])
        yield _text(_COLUMN, y, lane.figures[row], "e b l", color)
        bar = f'<path d="M0 {y + 12}h{{:.0f}}" stroke="{color}" stroke-width="6"{{}}/>'
        yield bar.format(_COLUMN, ' opacity=".18"')
        yield bar.format(_COLUMN * (lane.shares[row] or 0), "")


def _small(lane: Lane, middle: int, ink: str) -> Iterator[str]:
    yield _text(0, middle - 4, f"{lane.tag[4:]} · {_cut(lane.title, 16)}", "b", ink)
    yield _text(_COLUMN, middle - 4, lane.details, "e s")
    yield _text(0, middle + 13, lane.figures[0], "b", MEMORY)
    yield _text(_COLUMN, middle + 13, lane.figures[1], "e b", BUSY)


def _plot(scene: Scene) -> str:
    def x(place: float) -> int:
        return round(_X0 + place * _SPAN)

    height, bottom = scene.lane_height, scene.floor(len(scene.lanes) - 1)
    floors = [scene.floor(place) for place in range(len(scene.lanes))]
    xs, drop = [x(place) for place in scene.x], f" {TOP}V{bottom}"
    grid = "".join(f"M{x(place)}{drop}" for place, _ in scene.ticks)
    if len(floors) == 1:
        grid += f"M{_X0} {bottom - height // 2}h{_SPAN}"
    lanes = list(zip(scene.lanes, floors, strict=True))
    paths = {
        'opacity=".08"': "".join(f"M{_X0} {y}h{_SPAN}v-{height}H{_X0}z" for y in floors),
        f'stroke="{GREY}" opacity=".2"': grid,
        f'fill="{PAUSE}" opacity=".22"': "".join(
            f"M{x(a)}{drop}H{max(x(b), x(a) + 1)}V{TOP}z" for a, b in scene.pauses
        ),
        f'stroke="{MEMORY}" fill="{MEMORY}" fill-opacity=".22"': "".join(
            _curve(xs, lane.memory, y, height, area=True) for lane, y in lanes
        ),
        f'stroke="{BUSY}" fill="none"': "".join(
            _curve(xs, lane.busy, y, height, area=False) for lane, y in lanes
        ),
        f'stroke="{GREY}" stroke-dasharray="4"': "".join(
            f"M{x(at)}{drop}" for at, _ in scene.cells
        ),
        f'stroke="{OOM}" stroke-dasharray="4"': "".join(f"M{x(at)}{drop}" for at in scene.ooms),
    }
    return "".join(
        [
            '<g stroke-width="1.5" stroke-linejoin="round" font-size="11" text-anchor="middle">',
            *(f'<path {style} d="{path}"/>' for style, path in paths.items() if path),
            *(_text(x(at), bottom + 18, label) for at, label in scene.ticks),
            *(
                _text(x(at), TOP - 5, label, color=color * (color != GREY))
                for at, label, color in scene.labels()
            ),
            "</g>",
        ]
    )


def _curve(xs: list[int], curve: Curve, floor: int, height: int, *, area: bool) -> str:
    path = ""
    for known, run in groupby(zip(xs, curve, strict=True), lambda point: point[1] is not None):
        if known:
            points = [(x, round(floor - (share or 0) * height)) for x, share in run]
            moves = "".join(f" {c - a} {d - b}" for (a, b), (c, d) in pairwise(points))
            line = "l" + moves[1:].replace(" -", "-") if moves else "h1"
            x, y = points[0]
            path += f"M{x} {floor}V{y}{line}V{floor}" if area else f"M{x} {y}{line}"
    return path
