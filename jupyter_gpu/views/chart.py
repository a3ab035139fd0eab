"""A scene as widgets: bqplot for the curves, and plain HTML for the figures, which outlives it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import bqplot
import ipywidgets
import numpy as np

from jupyter_gpu.bulletin import WIDGET_TYPE
from jupyter_gpu.views import picture
from jupyter_gpu.views.answer import Answer
from jupyter_gpu.views.scene import (
    BOTTOM,
    BUSY,
    GREY,
    INTERVALS,
    LEFT,
    MEMORY,
    NARROW,
    OOM,
    PAUSE,
    RAM,
    RIGHT,
    STRIP,
    TOP,
    WIDTH,
    Scene,
)

# Python is not told when the page fails to draw a widget, so the page itself hides this or not.
_HINT = (
    '<div class="jupyter-gpu-hint">'
    "No chart? Use --view picture, or install this kernel's bqplot on the Jupyter server.</div>"
)

_STYLE = f"""<style>
.jupyter-gpu-chart .widget-html-content {{line-height: 1.4}}
.jupyter-gpu-chart .bqplot .toolbar_div, .jupyter-gpu-chart .bqplot .domain {{display: none}}
.jupyter-gpu-chart .bqplot .axis .tick line {{stroke: {GREY} !important; opacity: .2}}
.jupyter-gpu-chart .bqplot text {{font: 11px system-ui, sans-serif !important}}
.jupyter-gpu-chart .bqplot .axis .tick text {{fill: {GREY} !important; transform: translateY(6px)}}
.jupyter-gpu-chart .bqplot svg {{background: none !important}}
.jupyter-gpu-chart:has(.bqplot path.line) .jupyter-gpu-hint {{display: none}}
.jupyter-gpu-chart {{container-type: inline-size}}
.jupyter-gpu-chart .jupyter-gpu-figures {{flex: 0 0 33%; min-width: 0}}
.jupyter-gpu-chart .jupyter-widgets-disconnected::before,
.jupyter-gpu-chart.jupyter-widgets-disconnected::before {{display: none}}
.jupyter-gpu-veil {{position: absolute; inset: 0; z-index: 1; display: grid; place-items: center;
font-weight: 600; visibility: hidden; animation: jupyter-gpu-overdue 0s forwards;
background: color-mix(in srgb, var(--jp-layout-color0, white) 90%, transparent)}}
.jupyter-widgets-disconnected .jupyter-gpu-veil {{visibility: visible}}
@keyframes jupyter-gpu-overdue {{to {{visibility: visible}}}}
.jupyter-gpu-figures .widget-html-content > svg {{width: 83%; overflow: visible; display: block}}
{picture.style_of_figures(".jupyter-gpu-figures")}
@container (max-width: {NARROW}px) {{
.jupyter-gpu-chart .jupyter-gpu-figures {{flex-basis: 40%}}
.jupyter-gpu-figures .widget-html-content > svg {{width: 100%}}
.jupyter-gpu-chart .bqplot .axis .tick:not(:nth-of-type(3n + 1)) text {{display: none}}
}}
</style>"""
_GAP = float("nan")
_OVERDUE_S = 10


class Chart:
    """An update costs a message for each widget that it changes, so there are few of them."""

    def __init__(self, scene: Scene, footer: Answer) -> None:
        lanes = len(scene.lanes)
        self._floor = scene.bottom
        # The y scale is in pixels, which lines the lanes up with their figures.
        scales = {
            "x": bqplot.LinearScale(min=0, max=1, allow_padding=False),
            "y": bqplot.LinearScale(min=0, max=self._floor - TOP, allow_padding=False),
        }
        common = {"scales": scales, "apply_clip": False, "enable_hover": False}
        self._curves = bqplot.Lines(
            **common,
            # Each lane's floor and its two curves, and then the host's RAM.
            colors=["transparent", MEMORY, BUSY] * lanes + [RAM],
            fill="between",
            fill_colors=[MEMORY] * 3 * lanes,
            fill_opacities=[0.22, 0, 0] * lanes,
            stroke_width=1.5,
        )
        self._marks = bqplot.Lines(
            **common,
            colors=["transparent", GREY, OOM],  # pauses, cells, OOMs
            fill="inside",
            fill_colors=[PAUSE] * 3,
            fill_opacities=[0.22, 0, 0],
            line_style="dashed",
            stroke_width=1.5,
        )
        self._labels = bqplot.Label(**common, align="middle", y_offset=-9, font_weight="normal")
        self._axis = bqplot.Axis(
            scale=scales["x"], tick_values=np.arange(INTERVALS + 1) / INTERVALS
        )
        figure = bqplot.Figure(
            marks=[self._backdrop(scene, common), self._marks, self._curves, self._labels],
            axes=[self._axis],
            scale_x=scales["x"],
            scale_y=scales["y"],
            fig_margin={"top": TOP, "bottom": BOTTOM, "left": LEFT, "right": RIGHT},
            padding_y=0,
            background_style={"fill": "none"},
            layout={
                "height": f"{scene.height}px",
                "flex": "1 1 0",
                "min_width": "0",
                "margin": "0",
            },
        )
        if figure.has_trait("display_toolbar"):  # not in bqplot 0.12
            figure.display_toolbar = False
        self._figures = ipywidgets.HTML(layout={"margin": "0"})
        self._figures.add_class("jupyter-gpu-figures")
        self._footer = ipywidgets.HTML(layout={"margin": "0"})
        hint = ipywidgets.HTML(_STYLE + _HINT, layout={"margin": "0"})
        row = ipywidgets.HBox([self._figures, figure], layout={"overflow": "hidden"})
        self._box = ipywidgets.VBox([row, self._footer, hint], layout={"max_width": f"{WIDTH}px"})
        self._box.add_class("jupyter-gpu-chart")
        self._sent: dict[Any, dict[str, Any]] = {}
        self._whole = False
        self.update(scene, footer)

    def bundle(self) -> dict[str, Any]:
        """Written out, since ipywidgets 7 has no `_repr_mimebundle_`."""
        view = {"version_major": 2, "version_minor": 0, "model_id": self._box.model_id}
        return {WIDGET_TYPE: view}

    def update(self, scene: Scene, footer: Answer, whole: bool = False) -> int:
        """Returns the number of messages sent. `whole` also sends what has not changed."""
        self._whole = whole
        rows: list[Sequence[float]] = []
        for place, lane in enumerate(scene.lanes):
            floor, height = self._floor - scene.floor(place), scene.lane_height
            rows.append([_GAP if share is None else floor for share in lane.memory])
            for curve in (lane.memory, lane.busy):
                rows.append([_GAP if share is None else floor + share * height for share in curve])
        if scene.host:
            rows.append([_GAP if share is None else share * STRIP for share in scene.host.memory])
        top, labels = self._floor - TOP, scene.labels()
        shapes: list[list[tuple[Sequence[float], Sequence[float]]]] = [
            [((a, a, b, b, _GAP), (0, top, top, 0, _GAP)) for a, b in scene.pauses],
            [((at, at, _GAP), (0, top, _GAP)) for at, _ in scene.cells],
            [((at, at, _GAP), (0, top, _GAP)) for at in scene.ooms],
        ]
        xs, ys = ([[v for shape in row for v in shape[axis]] for row in shapes] for axis in (0, 1))
        ticks = {
            str(at).removesuffix(".0"): text for at, text in scene.ticks
        }  # as JavaScript would
        sent = [
            self._set(self._curves, x=_array(scene.x), y=_array(rows)),
            self._set(self._figures, value=picture.figures(scene) + _veil(scene)),
            self._set(self._marks, x=_padded(xs), y=_padded(ys)),
            self._set(
                self._labels,
                x=_array([at for at, _, _ in labels]),
                y=_array([top] * len(labels)),
                text=[text for _, text, _ in labels],
                colors=[color for _, _, color in labels] or [GREY],
            ),
            self._set(self._axis, tick_labels=ticks),
            self._set(self._footer, value=footer.html()),
        ]
        return sum(sent)

    def rest(self) -> None:
        """nbclient saves every widget's last state, shown or not."""
        self._whole = False
        self._set(self._figures, value="")
        self._set(self._footer, value="")

    def close(self) -> None:
        """`Widget.close` leaves a widget's children, scales and layouts open."""
        for widget in set(_family(self._box)):
            widget.close()

    def _backdrop(self, scene: Scene, common: dict[str, Any]) -> Any:
        height = scene.lane_height
        floors = [self._floor - scene.floor(place) for place in range(len(scene.lanes))]
        rows: list[list[float]] = [[y, y, y + height, y + height] for y in floors]
        if scene.host:
            rows.append([0, 0, STRIP, STRIP])
        opacities = [0.08] * len(rows)
        if len(floors) == 1:
            middle = floors[0] + height / 2
            rows.append([middle - 0.75] * 2 + [middle + 0.75] * 2)
        return bqplot.Lines(
            **common,
            x=_array([0, 1, 1, 0]),
            y=_array(rows),
            colors=["transparent"],
            fill="inside",
            fill_colors=[GREY] * len(rows),
            fill_opacities=[*opacities, 0.2],
        )

    def _set(self, widget: Any, **traits: Any) -> bool:
        # Compared as bytes: to traitlets, an array with a NaN in it has always changed.
        state = {k: v.tobytes() if isinstance(v, np.ndarray) else v for k, v in traits.items()}
        if has_changed := self._sent.get(widget) != state:
            self._sent[widget] = state
            with widget.hold_sync():
                for name, value in traits.items():
                    setattr(widget, name, value)
        if self._whole:
            widget.send_state(list(traits))
        return bool(has_changed or self._whole)


def _veil(scene: Scene) -> str:
    """Covers the figures once an update is overdue. Each one replaces it, which puts that off."""
    delay = f"animation-delay:{scene.gap + _OVERDUE_S:.0f}s"
    return f'<div class="jupyter-gpu-veil" style="{delay}">No update since {scene.read_at}</div>'


def _array(values: Sequence[Any]) -> Any:
    return np.array(values, dtype=np.float32)


def _padded(rows: list[list[float]]) -> Any:
    width = max(2, *map(len, rows))
    return _array([row + [_GAP] * (width - len(row)) for row in rows])


def _family(value: Any) -> Iterator[Any]:
    if isinstance(value, ipywidgets.Widget):
        yield value
        yield from _family([getattr(value, key) for key in value.keys])
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _family(item)
