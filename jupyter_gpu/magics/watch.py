"""`%gpu watch`: one view that follows all later cells."""

from __future__ import annotations

import threading
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError

from jupyter_gpu.magics.events import number_of_next_cell
from jupyter_gpu.magics.extension import Command, Extension
from jupyter_gpu.magics.options import Parser
from jupyter_gpu.magics.settings import add_view_options
from jupyter_gpu.magics.wrapping import inside_a_cell

if TYPE_CHECKING:
    from jupyter_gpu.views.live import LiveView

_HELP = (
    "One live view that follows all later cells and marks where each began. --stop ends it, and "
    "moves its last picture to that cell."
)


def install(extension: Extension) -> None:
    watch = _Watch(extension)
    usage = "watch [--view VIEW] [--interval SECONDS] [--stop]"
    extension.commands["watch"] = Command(watch.command, usage, _HELP, _parser().flags())
    extension.on("pre_run_cell", watch.before_cell)
    extension.on("post_run_cell", watch.after_cell)
    extension.cleanup.callback(watch.stop)


def _parser() -> Parser:
    parser = Parser("%gpu watch")
    add_view_options(parser)
    parser.add_argument("--stop", action="store_true")
    return parser


class _Watch:
    def __init__(self, extension: Extension) -> None:
        self._extension = extension
        self._view: LiveView | None = None
        self._thread: threading.Thread | None = None

    def command(self, line: str) -> None:
        options = _parser().parse(line)
        if options.stop and (options.view or options.interval):
            raise UsageError("%gpu watch: --stop takes no other option")
        if options.stop and self._view is None:
            print("Nothing is being watched.")
        view = self._view
        self.stop()
        if options.stop and view:
            view.show_here()
        if not options.stop:
            first = self._extension.require_sample("%gpu watch")
            self._thread = threading.current_thread()
            self._view = self._extension.views.open(first, options, follows_cells=True)

    def stop(self) -> None:
        view, self._view = self._view, None
        if view:
            self._extension.views.finish(view)

    def before_cell(self, info: Any) -> None:
        if self._view and self._is_a_cell():
            number = number_of_next_cell(self._extension, info)
            if info.store_history:
                self._view.follow_the_user()
            self._view.resume(str(number or ""))

    def after_cell(self, result: Any) -> None:
        if self._view and self._is_a_cell():
            self._view.rest()

    def _is_a_cell(self) -> bool:
        """Subshells fire the same events on other threads, and %%capture fires them in mid-cell."""
        return threading.current_thread() is self._thread and not inside_a_cell()
