"""Shows a reloaded page the ends of the cells that it missed.

Jupyter sends a cell's output to the page that ran it, which is gone after a reload. The kernel sees
the new page only when that runs a cell, so the missed ends appear above that cell's output.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from typing import TYPE_CHECKING, Any

from jupyter_gpu import bulletin
from jupyter_gpu.magics.extension import Extension
from jupyter_gpu.magics.wrapping import inside_a_cell
from jupyter_gpu.runs.run import SHORTEST_RUN_S, Run
from jupyter_gpu.views.keeping import request
from jupyter_gpu.views.notes import show

if TYPE_CHECKING:
    from jupyter_gpu.views.live import LiveView

_MOST = 5
_BY_HAND_S = 1  # a cell that starts after such a lull was not queued: its page is still there


def install(extension: Extension) -> None:
    replay = _Replay(extension)
    extension.on("pre_run_cell", replay.before_cell)
    extension.run_listeners.append(replay.after_cell)


class _Replay:
    def __init__(self, extension: Extension) -> None:
        self._extension = extension
        self._missed: deque[tuple[Run, LiveView | None]] = deque(maxlen=_MOST)
        self._page: str | None = None  # the session that ran the last cell
        self._times_left = 0  # when that page was last known to be there
        self._ended = time.monotonic()
        self._view_before: LiveView | None = None

    def before_cell(self, info: Any) -> None:
        if not (info.store_history and _on_main_thread()) or inside_a_cell():
            return
        page = request(self._extension.shell).get("session")
        if page != self._page:
            self._show_missed()
        if page != self._page or time.monotonic() - self._ended > _BY_HAND_S:
            news = bulletin.read()
            self._missed.clear()
            self._page = page
            self._times_left = news.times_left if news else 0
        self._view_before = self._extension.views.last_finished

    def after_cell(self, run: Run) -> None:
        if run.cell is None or not _on_main_thread():
            return
        self._ended = time.monotonic()
        view = self._extension.views.last_finished
        view = None if view is self._view_before else view
        if view or run.notes or run.failure or run.seconds >= SHORTEST_RUN_S:
            news = bulletin.read()
            if news and news.times_left != self._times_left:
                self._missed.append((run, view))

    def _show_missed(self) -> None:
        for run, view in self._missed:
            from jupyter_gpu.views.runs import replay

            show(self._extension.shell, replay(run))
            if view:
                view.show_here()


def _on_main_thread() -> bool:
    """Subshells fire the same events on other threads."""
    return threading.current_thread() is threading.main_thread()
