"""What `%config JupyterGPU` and the views' options can set."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from IPython.core.error import UsageError
from traitlets import Bool, CaselessStrEnum, Float, TraitError, Unicode, Union, validate
from traitlets.config import Configurable

from jupyter_gpu.magics.options import Parser, checked

VIEWS = ("auto", "chart", "picture", "text")
SHORTEST_INTERVAL = 0.1


class JupyterGPU(Configurable):
    """Defaults for the live view and for %fitbatch, and switches for what runs by itself."""

    check_fitbatch: Callable[[str], object] | None = None  # raises UsageError for bad options

    view = CaselessStrEnum(
        VIEWS, default_value="auto", help="How to draw the live view: auto, chart, picture or text."
    ).tag(config=True)
    interval = Float(
        None,
        allow_none=True,
        help="Seconds between updates of the live view. None is 1 s while someone watches.",
    ).tag(config=True)
    oom_hint = Bool(
        True, help="Whether a cell that runs out of GPU memory gets a line on what to do next."
    ).tag(config=True)
    record_runs = Bool(
        True, help="Whether cells that take some seconds are kept on disk, for %gpu runs."
    ).tag(config=True)
    ram_guard = Bool(
        True, help="Whether %%fitbatch stops a cell that is about to use up the host's RAM."
    ).tag(config=True)
    fitbatch = Union(
        [Bool(), Unicode()],
        default_value=False,
        help="True protects every cell, as `%fitbatch on` does. So does a string of its options.",
    ).tag(config=True)

    @validate("fitbatch")
    def _check_fitbatch(self, proposal: Any) -> Any:
        value = proposal["value"]
        if isinstance(value, str):
            value = {"on": True, "off": False}.get(value.strip().lower(), value)
        if isinstance(value, str) and self.check_fitbatch:
            try:
                self.check_fitbatch(value)
            except UsageError as error:
                raise TraitError(str(error)) from None
        return value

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
        help="time between updates; without it, 1 s while someone watches",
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
