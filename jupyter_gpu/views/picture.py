"""A scene as SVG, kept small because every update of the picture view carries all of it.

It has no viewBox, so its text keeps its size at any width. Places across it are percentages, and
its style sheet rearranges it where it is narrow.
"""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Iterator
from html import escape
from itertools import groupby, pairwise

from jupyter_gpu.views.answer import Answer
from jupyter_gpu.views.scene import (
    BUSY,
    GREY,
    MEMORY,
    NARROW,
    OOM,
    PAUSE,
    RAM,
    STRIP,
    TINY,
    TOP,
    WIDTH,
    Curve,
    Lane,
    Scene,
)

_SPAN = 556  # of the curves' own coordinates
# Classes: end, bold, small, large; shown when wide, when narrow, unless tiny, when tiny; a label.
_STYLE = (
    ".e{text-anchor:end}.b{font-weight:600}.s{font-size:11px}.l{font-size:16px}.n,.t{display:none}"
    f"@QUERY(max-width:{NARROW}px)"
    "{.w{display:none}.n{display:inline}}"
    f"@QUERY(max-width:{TINY}px)"
    "{.u{display:none}.t{display:inline}.k{translate:0 -17px}"
    ".b{font-size:11px}.l{font-size:13px}}"
)
_LAYOUTS = (
    '<use class="w" href="#f" width="27%"/><use class="w" href="#p" x="34%" width="63%"/>'
    '<use class="n" href="#f" width="40%"/><use class="n" href="#p" x="43%" width="51%"/>'
)


def bundle(scene: Scene, below: Answer, plain: str) -> dict[str, str]:
    """The picture, with text below. Unlike inline SVG, an image survives untrusted."""
    style = _STYLE.replace("QUERY", "media") + "path{vector-effect:non-scaling-stroke}"
    drawing = _svg(
        scene,
        f'<style>{style}</style><symbol id="f">{_figures(scene)}</symbol>'
        f'<symbol id="p" overflow="visible">{_scale(scene, "-8")}{_plot(scene)}</symbol>{_LAYOUTS}',
    )
    source = f"data:image/svg+xml;base64,{b64encode(drawing.encode()).decode()}"
    size = f'width="{WIDTH}" style="max-width:100%;height:{scene.height}px"'
    image = f'<img alt="Memory and utilization over time" {size} src="{source}">'
    return {
        "text/html": f'<div class="jupyter-gpu-picture">{image}{below.html()}</div>',
        "text/plain": plain,
    }


def figures(scene: Scene) -> str:
    """The left column alone, to stand inline beside the chart."""
    return _svg(scene, f"<svg>{_figures(scene, 'currentColor')}</svg>{_scale(scene, '120%')}")


def style_of_figures(selector: str) -> str:
    return f"{selector}{{{_STYLE.replace('QUERY', 'container')}}}"


def _svg(scene: Scene, content: str) -> str:
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" height="{scene.height}" '
        f'font-family="system-ui,sans-serif" font-size="12.5" fill="{GREY}">{content}</svg>'
    )


def _text(x: str, y: float, text: str, style: str = "", color: str = "") -> str:
    extras = f' x="{x}"' * bool(x) + f' class="{style}"' * bool(style)
    extras += f' fill="{color}"' * bool(color)
    printable = "".join(filter(str.isprintable, text))  # XML forbids control characters
    return f'<text y="{y:.0f}"{extras}>{escape(printable)}</text>' if text else ""


def _cut(text: str, most: int) -> str:
    return text if len(text) <= most else text[: most - 1] + "…"


def _scale(scene: Scene, x: str) -> str:
    height, parts = scene.lane_height, []
    for place in range(len(scene.lanes) if height >= 48 else 1):
        floor = scene.floor(place)
        parts += [_text(x, floor - height + 8, "100%"), _text(x, floor, "0")]
    if len(scene.lanes) == 1:
        parts.append(_text(x, scene.floor(0) - height / 2 + 4, "50%"))
    return f'<g class="e s w">{"".join(parts)}</g>'


def _figures(scene: Scene, ink: str = "") -> str:
    parts: list[str] = []
    height = scene.lane_height
    for place, lane in enumerate(scene.lanes):
        top = scene.floor(place) - height
        if len(scene.lanes) == 1:
            parts += _large(lane, top, ink)
        else:
            parts += _small(lane, top + height // 2 + 2, ink)
    if len(scene.lanes) > 1:
        memory, busy = scene.lanes[0].labels
        parts += [
            _text("", 11, memory, "s", MEMORY),
            _text("100%", 11, busy, "e s u", BUSY),
            _text("100%", 11, "Util.", "e s t", BUSY),
        ]
    if scene.host:
        parts += _strip(scene.host, scene.bottom)
    parts.append(_text("", scene.height - 8, scene.status))
    return "".join(parts)


def _large(lane: Lane, top: int, ink: str) -> Iterator[str]:
    yield _text("", top + 10, _cut(lane.title, 28), "b l", ink)
    yield _text("", top + 28, " · ".join(filter(None, [lane.tag, lane.details])), "u")
    yield _text("", top + 28, lane.details or lane.tag, "t")
    for row, color in enumerate((MEMORY, BUSY)):
        y = top + 68 + 48 * row
        yield _text("", y, lane.labels[row], "k")
        yield _text("100%", y, lane.figures[row], "e b l", color)
        bar = f'<rect y="{y + 9}" width="{{:.0%}}" height="6" fill="{color}"{{}}/>'
        yield bar.format(1, ' opacity=".18"')
        yield bar.format(lane.shares[row] or 0, "")


def _small(lane: Lane, middle: int, ink: str) -> Iterator[str]:
    yield _text("", middle - 4, f"{lane.tag[4:]} · {_cut(lane.title, 14)}", "b", ink)
    yield _text("100%", middle - 4, lane.details, "e s u")
    yield _text("", middle + 13, lane.figures[0], "b", MEMORY)
    yield _text("100%", middle + 13, lane.figures[1], "e b", BUSY)


def _strip(host: Lane, floor: int) -> Iterator[str]:
    ram, cpu = host.labels
    yield _text("", floor - 19, ram, "s")
    yield _text("", floor - 3, host.figures[0], "b", RAM)
    yield _text("100%", floor - 19, cpu, "e s u")
    yield _text("100%", floor - 3, host.figures[1], "e u")


def _plot(scene: Scene) -> str:
    def x(place: float) -> int:
        return round(place * _SPAN)

    def share(place: float) -> str:
        return f"{place * 100:.3g}%"

    height, bottom = scene.lane_height, scene.bottom
    floors = [scene.floor(place) for place in range(len(scene.lanes))]
    xs, drop = [x(place) for place in scene.x], f" {TOP}V{bottom}"
    grid = "".join(f"M{x(place)}{drop}" for place, _ in scene.ticks)
    if len(floors) == 1:
        grid += f"M0 {floors[0] - height // 2}h{_SPAN}"
    lanes = list(zip(scene.lanes, floors, strict=True))
    boxes = [(y, height) for y in floors] + [(bottom, STRIP)] * bool(scene.host)
    ram = scene.host.memory if scene.host else (None,) * len(xs)
    last = len(scene.ticks) - 1
    kept_when_narrow = (0, last) if last % 2 else (0, last // 2, last)
    paths = {
        'opacity=".08"': "".join(f"M0 {y}h{_SPAN}v-{high}H0z" for y, high in boxes),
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
        f'stroke="{RAM}" fill="none"': _curve(xs, ram, bottom, STRIP, area=False),
        f'stroke="{GREY}" stroke-dasharray="4"': "".join(
            f"M{x(at)}{drop}" for at, _ in scene.cells
        ),
        f'stroke="{OOM}" stroke-dasharray="4"': "".join(f"M{x(at)}{drop}" for at in scene.ooms),
    }
    return "".join(
        [
            f'<svg viewBox="0 0 {_SPAN} {scene.height}" preserveAspectRatio="none" '
            'overflow="visible" stroke-width="1.5" stroke-linejoin="round">',
            *(f'<path {style} d="{path}"/>' for style, path in paths.items() if path),
            '</svg><g class="s" text-anchor="middle">',
            *(
                _text(share(at), bottom + 18, label, "" if n in kept_when_narrow else "w")
                for n, (at, label) in enumerate(scene.ticks)
            ),
            *(
                _text(share(at), TOP - 5, label, color=color * (color != GREY))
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
