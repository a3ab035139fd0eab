"""Looks up the Python stack for the code that an operation or a model call comes from."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import FrameType

from jupyter_gpu.fitting.capture.contents import is_users_module

_PATCHES = [f"jupyter_gpu.fitting.verify.{name}" for name in ("reads", "tracing", "transcript")]
_CALLING = "_call_impl", "forward", "entry"


def _stack() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def caller() -> FrameType | None:
    """The innermost frame that is neither PyTorch's nor the engine's."""
    ours = ("torch", "jupyter_gpu", "contextlib")
    # A patched method runs in the globals of the user's module, but its code is the engine's.
    frames = (f for f in _stack() if not f.f_code.co_filename.endswith("intercept.py"))
    return next((f for f in frames if _module(f).partition(".")[0] not in ours), None)


def is_users(frame: FrameType) -> bool:
    return is_users_module(_module(frame))


def called_by_user() -> bool:
    frame = caller()
    return frame is not None and is_users(frame)


def called_by_engine() -> bool:
    """Whether the engine's own code is reading a tensor, through one of the patches in `verify`."""
    for frame in _stack():
        module = _module(frame)
        if module.partition(".")[0] != "torch" and module not in (__name__, *_PATCHES):
            return module.startswith("jupyter_gpu.")
    return False


def running_modules() -> Iterator[int]:
    """The ids of the modules whose methods are on the stack."""
    for frame in _stack():
        if frame.f_code.co_varnames[:1] == ("self",) and frame.f_code.co_name in _CALLING:
            yield id(frame.f_locals["self"])


def inside_checkpoint() -> bool:
    return any(
        frame.f_code.co_name == "checkpoint" and _module(frame) == "torch.utils.checkpoint"
        for frame in _stack()
    )


class Bookmark:
    """The line of the user's code that is running now."""

    def __init__(self) -> None:
        self._frame = caller()
        self._line = self._frame.f_lineno if self._frame else 0

    def is_adjacent(self) -> bool:
        """Whether that line or the next one is running, so that no statement lay between."""
        frame, self._frame = self._frame, None
        return any(f is frame and -1 <= f.f_lineno - self._line <= 1 for f in _stack())
