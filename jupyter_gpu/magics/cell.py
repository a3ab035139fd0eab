"""`%%gpu`, and the live view that it shares with `%%fitbatch`."""

from __future__ import annotations

import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import TracebackType
from typing import Any

from jupyter_gpu.magics.extension import CellRun, Extension
from jupyter_gpu.magics.options import Parser
from jupyter_gpu.magics.settings import add_view_options
from jupyter_gpu.monitor import clock
from jupyter_gpu.oom import is_out_of_memory

_MANUAL = """Runs the cell under a live view of GPU memory and utilization.

When the cell ends, a picture and a summary replace the view. It works with any library. The cell
behaves as a plain one, and %%fitbatch can be stacked above or below.

"""


def install(extension: Extension) -> None:
    def make(line: str, shared: dict[str, Any]) -> Monitored:
        options = cell_parser(extension, "%%gpu").parse(line)
        return Monitored(extension, options, shared, even_without_gpu=True)

    extension.cell_magics.add("gpu", make, _MANUAL + cell_parser(extension, "%%gpu").manual())


def cell_parser(extension: Extension, prog: str) -> Parser:
    """A parser with the options that both cell magics take."""
    parser = Parser(prog)
    add_view_options(parser)
    for companion in extension.companions:
        companion.add_options(parser)
    return parser


class Monitored:
    """The view and the companions around a cell. Of several on one cell, the outermost acts."""

    def __init__(
        self,
        extension: Extension,
        options: Namespace,
        shared: dict[str, Any],
        *,
        even_without_gpu: bool = False,
        with_view: bool = True,
    ) -> None:
        self._extension = extension
        self._shared = shared
        self._stack = ExitStack()
        for name, value in vars(options).items():
            if shared.get(name) is None:
                shared[name] = value
        shared["even_without_gpu"] = even_without_gpu or shared.get("even_without_gpu", False)
        shared["with_view"] = with_view or shared.get("with_view", False)

    def __enter__(self) -> None:
        if self._extension.running is None:
            with ExitStack() as stack:
                run = stack.enter_context(self._view(Namespace(**self._shared)))
                for companion in self._extension.companions:
                    stack.enter_context(companion.run(run))
                self._stack = stack.pop_all()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        try:
            self._stack.__exit__(kind, error, traceback)
        finally:
            if error is not None:
                error.__traceback__ = traceback  # generator managers add their frames to it

    @contextmanager
    def _view(self, options: Namespace) -> Iterator[CellRun]:
        extension = self._extension
        first = extension.sampler.sample()
        uuids = tuple(gpu.uuid for gpu in first.shown if gpu.uuid) if first else ()
        view = None
        has_gpu = first is not None and any(gpu.visible is not False for gpu in first.gpus)
        if first and options.with_view and (options.even_without_gpu or has_gpu):
            view = extension.views.open(first, options)
        elif options.even_without_gpu:
            print("%%gpu: no view, since the NVIDIA driver is not answering.", file=sys.stderr)
        history = extension.sampler.history
        run = extension.running = CellRun(options, clock.now(), uuids)
        try:
            yield run
        except Exception as error:
            just_now = max(run.started, clock.now() - 1)  # %%fitbatch marks its own
            if is_out_of_memory(error) and all(m.kind != "oom" for m in history.marks(just_now)):
                history.mark("oom")
            raise
        finally:
            extension.running = None
            if view:
                extension.views.finish(view, run.closing_lines)
            elif run.closing_lines:
                print(*run.closing_lines, sep="\n", file=sys.stderr)
