"""Pairs IPython's events up, for the features that do something around every cell."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

from jupyter_gpu.magics.extension import Extension
from jupyter_gpu.magics.wrapping import inside_a_cell

# Gets the cell's number, if it has one, and the error that ended it.
End = Callable[[int | None, BaseException | None], object]


def around_cells(extension: Extension, begin: Callable[[Any], End]) -> None:
    """Calls `begin` with each cell's `ExecutionInfo`, and what that returns at the cell's end.

    A subshell runs cells on another thread, and `%%capture` runs one within another, which is no
    cell of its own here.
    """
    running: dict[int, tuple[Any, End]] = {}

    def before(info: Any) -> None:
        thread = threading.get_ident()
        if thread in running:
            if inside_a_cell():
                return
            running.pop(thread)[1](None, None)  # IPython never announced its end
        running[thread] = info, begin(info)

    def after(result: Any) -> None:
        thread = threading.get_ident()
        if thread not in running:  # a blank cell, or the one that loaded the extension
            return
        if result is None:  # an interrupt cancelled it while it awaited something
            running.pop(thread)[1](None, KeyboardInterrupt())
        elif result.info is running[thread][0]:
            number = result.execution_count if result.info.store_history else None
            running.pop(thread)[1](number, result.error_before_exec or result.error_in_exec)

    extension.on("pre_run_cell", before)
    extension.on("post_run_cell", after)


def number_of_next_cell(extension: Extension, info: Any) -> int | None:
    """Before it runs. IPython 9 has counted the cell by then, and older ones have not."""
    return len(extension.shell.user_ns.get("_ih", ())) if info.store_history else None
