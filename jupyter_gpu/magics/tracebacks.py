"""Makes a traceback read as the plain cell's would."""

from __future__ import annotations

import ast
import logging
import os
import re
from contextlib import suppress
from types import TracebackType

from jupyter_gpu.oom import chain

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
# What lies on the stack only because a mode or a patch of ours is there.
_GLUE = re.compile(
    r"(contextlib|torch[/\\](_ops|_compile|overrides|_dynamo[/\\]eval_frame|autograd[/\\]function"
    r"|utils[/\\](_python_dispatch|_device|_contextlib)))\.py$"
)
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_MARKER = re.compile(r"[-> ]*\d+ (\('%%\w+', .*\))\s*")


def marker(name: str, line: str) -> str:
    """What stands for a cell magic's line in the code that IPython compiles."""
    return repr((f"%%{name}", line))


def as_typed(text: str) -> str:
    """A formatted traceback, with each marker turned back into its line."""
    lines = text.split("\n")
    for place, line in enumerate(lines):
        if "%" in line and (match := _MARKER.fullmatch(_COLOUR.sub("", line))):
            with suppress(SyntaxError, ValueError, TypeError):
                typed = " ".join(ast.literal_eval(match[1])).rstrip()
                lines[place] = line[: line.index("(")] + "\x1b[0m" * ("\x1b" in line) + typed
    return "\n".join(lines)


def hide_our_frames(error: BaseException) -> None:
    """Also the errors that this package was handling at the time. DEBUG logging keeps them all."""
    if logging.getLogger("jupyter_gpu").isEnabledFor(logging.DEBUG):
        return
    links = list(chain(error))
    ours = {id(link) for link in links if link.__traceback__ and _is_ours(link.__traceback__)}
    for link in links:
        for _ in links:  # bounded, since contexts can form a cycle
            if (context := link.__context__) is not None and id(context) in ours:
                link.__context__ = context.__context__
        if top := link.__traceback__:
            _cut_below(top)
            if link is not error and _is_ours(top):  # IPython leaves out the error's own first
                link.__traceback__ = top.tb_next


def _cut_below(top: TracebackType) -> None:
    """In place, since a handler may hold the first entry. What is cut lets go of its variables."""
    entries = [top]
    while entries[-1].tb_next:
        entries.append(entries[-1].tb_next)
    hidden = list(map(_is_ours, entries))
    if not any(hidden):
        return
    for order in (range(1, len(entries)), range(len(entries) - 2, 0, -1)):
        for place in order:
            if hidden[place - order.step] and _GLUE.search(_file(entries[place])):
                hidden[place] = True
    kept = [top]
    for place, entry in enumerate(entries[1:], 1):
        if hidden[place]:
            with suppress(RuntimeError):  # it is still running
                entry.tb_frame.clear()
            continue
        if (
            hidden[place - 1]
            and len(kept) > 1
            and kept[-1].tb_frame.f_code is entry.tb_frame.f_code
        ):
            kept.pop()  # a torch function that handed itself to a mode, which called it again
        kept.append(entry)
    for entry, following in zip(kept, [*kept[1:], None], strict=True):
        entry.tb_next = following


def _file(entry: TracebackType) -> str:
    return entry.tb_frame.f_code.co_filename


def _is_ours(entry: TracebackType) -> bool:
    """A dataclass's `__init__` has no file, but it has its module's globals."""
    home = str(entry.tb_frame.f_globals.get("__file__"))
    return _file(entry).startswith(_PACKAGE) or home.startswith(_PACKAGE)
