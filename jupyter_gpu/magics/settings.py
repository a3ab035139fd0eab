"""What `%config JupyterGPU` and the views' options can set."""

from __future__ import annotations

import math
from typing import Any

from traitlets import Bool, CaselessStrEnum, Float, TraitError, validate
from traitlets.config import Configurable

from jupyter_gpu.magics.options import Parser, checked

VIEWS = ("auto", "chart", "picture", "text")
SHORTEST_INTERVAL = 0.1


class JupyterGPU(Configurable):
    """Defaults for the live view, and the hint after an out-of-memory error."""

    view = CaselessStrEnum(
        VIEWS, default_value="auto", help="How to draw the live view: auto, chart, picture or text."
    ).tag(config=True)
    interval = Float(
        None,
        allow_none=True,
        help="Seconds between updates of the live view. None starts at 1 s and slows down.",
    ).tag(config=True)
    oom_hint = Bool(
        True, help="Whether a cell that runs out of GPU memory gets a line on what to do next."
    ).tag(config=True)

    @validate("interval")
    def _check_interval(self, proposal: Any) -> float | None:
        try:
            return None if proposal["value"] is None else _seconds(str(proposal["value"]))
        except ValueError as error:
            raise TraitError(str(error)) from None


def add_view_options(parser: Parser) -> None:
    parser.add_argument(
        "--view", type=checked(_view), metavar="VIEW", help="auto, chart, picture or text"
    )
    parser.add_argument(
        "--interval",
        type=checked(_seconds),
        metavar="SECONDS",
        help="time between updates; without it they start at 1 s and slow down",
    )


def _view(text: str) -> str:
    if text.lower() not in VIEWS:
        raise ValueError(f"{text!r} is not a view: use auto, chart, picture or text")
    return text.lower()


def _seconds(text: str) -> float:
    try:
        seconds = float(text.lower().removesuffix("s"))
    except ValueError:
        seconds = math.nan
    if not SHORTEST_INTERVAL <= seconds < math.inf:
        raise ValueError(
            f"{text!r} is not an interval: use seconds from {SHORTEST_INTERVAL} up, such as 5 or 5s"
        )
    return seconds
