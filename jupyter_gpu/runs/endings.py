"""How a cell ended, from the error that ended it."""

from __future__ import annotations

import linecache
import traceback
from typing import Any

from jupyter_gpu.runs.run import Failure, State, clipped

_LONGEST_ERROR = 600
_LONGEST_LINE = 200


def ending(error: BaseException | None, namespace: dict[str, Any]) -> tuple[State, Failure | None]:
    """`namespace` is the globals of the cell's code."""
    if error is None:
        return "finished", None
    # By name, since importing asyncio takes long. An interrupt cancels a cell that awaits.
    if isinstance(error, KeyboardInterrupt) or type(error).__name__ == "CancelledError":
        return "interrupted", None
    line, code = _place(error, namespace)
    return "failed", Failure(_described(error), line, clipped(code.strip(), _LONGEST_LINE))


def _described(error: BaseException) -> str:
    try:
        message = str(error).strip()
    except Exception:  # the user's own __str__
        message = ""
    return clipped(": ".join(filter(None, [type(error).__name__, message])), _LONGEST_ERROR)


def _place(error: BaseException, namespace: dict[str, Any]) -> tuple[int | None, str]:
    """The number and the text of the cell's line. Under `%%time` there are two: the inner one."""
    place: tuple[int | None, str] = None, ""
    for frame, line in traceback.walk_tb(error.__traceback__):
        code = frame.f_code
        if frame.f_globals is namespace and code.co_name.startswith(("<module>", "<cell line")):
            place = line, linecache.getline(code.co_filename, line or 0)
    return place
