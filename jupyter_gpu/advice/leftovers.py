"""Drops the references that IPython keeps behind the user's back."""

from __future__ import annotations

import gc
import inspect
import re
import sys
import traceback
from types import FrameType, TracebackType
from typing import TYPE_CHECKING

from jupyter_gpu.oom import chain, clear_frames

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

TRACEBACK = "(last traceback)"
_LAST_ERROR = ("last_exc", "last_type", "last_value", "last_traceback")
_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_RECENT_OUTPUTS = ("_", "__", "___")
_NUMBERED_OUTPUT = re.compile(r"_\d+")


def kept(shell: InteractiveShell, complete: bool = False) -> dict[str, object]:
    """What the two functions below would let go of, under names that no variable can have.

    Only a `complete` answer has earlier tracebacks: they look like one that is under way.
    """
    outputs = [getattr(shell.displayhook, name) for name in _RECENT_OUTPUTS]
    errors = chain(getattr(sys, "last_value", None))
    frames = [frame for e in errors for frame, _ in traceback.walk_tb(e.__traceback__)]
    earlier = [frame for frame in _finished_frames() if frame not in frames] if complete else []
    return {
        "(output cache)": [outputs, shell.user_ns.get("_oh")],
        TRACEBACK: _variables_of(frames),
        "(earlier tracebacks)": _variables_of(earlier),
    }


def _variables_of(frames: list[FrameType]) -> list[dict[str, object]]:
    return [dict(frame.f_locals) for frame in frames if frame.f_locals is not frame.f_globals]


def _finished_frames() -> list[FrameType]:
    """Formatters cache those of every traceback. A generator's may only be waiting."""
    running = {
        id(frame)  # since a frame that refers to itself would outlive this call
        for top in sys._current_frames().values()
        for frame, _ in traceback.walk_stack(top)
    }
    return [
        item
        for item in gc.get_objects()
        if type(item) is FrameType and id(item) not in running
        if not item.f_code.co_flags & _RESUMABLE
    ]


def drop_traceback(shell: InteractiveShell) -> None:
    """Frees the locals of every traceback so far. `%debug` has nothing to show then.

    What sat in a reference cycle goes at the next `gc.collect()`.
    """
    held = [getattr(shell.InteractiveTB, "tb", None)]
    held += [vars(sys).pop(name, None) for name in _LAST_ERROR]
    result = shell.last_execution_result
    if result is not None and not result.success:
        held += [result.error_before_exec, result.error_in_exec]
        shell.last_execution_result = None
    shell.InteractiveTB.tb = None

    for item in held:
        if isinstance(item, TracebackType | BaseException):
            clear_frames(item)
    for link in chain(*held):
        link.__traceback__ = None
    for frame in _finished_frames():
        clear_frames(TracebackType(None, frame, frame.f_lasti, frame.f_lineno or 0))


def drop_outputs(shell: InteractiveShell) -> None:
    """Empties `Out`, `_`, `__`, `___` and `_N`, except names that the user assigned."""
    hook, hidden = shell.displayhook, shell.user_ns_hidden
    for name in [n for n in hidden if n in _RECENT_OUTPUTS or _NUMBERED_OUTPUT.fullmatch(n)]:
        cached = hidden.pop(name)
        if name in shell.user_ns and shell.user_ns[name] is cached:
            del shell.user_ns[name]
    for name in _RECENT_OUTPUTS:
        setattr(hook, name, "")
        if name not in shell.user_ns:
            shell.push({name: ""}, interactive=False)
    shell.user_ns.get("_oh", {}).clear()
    if shell.last_execution_result is not None:
        shell.last_execution_result.result = None
