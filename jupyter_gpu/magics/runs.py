"""Keeps the record of this kernel's runs, tells of a kernel that died, and adds `%gpu runs`."""

from __future__ import annotations

import atexit
import logging
import threading
import uuid
from functools import partial
from typing import Any

from IPython.core.error import UsageError
from IPython.display import display

from jupyter_gpu import bulletin
from jupyter_gpu.advice.records import first_line
from jupyter_gpu.magics.events import End, around_cells, number_of_next_cell
from jupyter_gpu.magics.extension import Command, Extension
from jupyter_gpu.magics.options import Parser, count
from jupyter_gpu.magics.wrapping import inside_a_cell
from jupyter_gpu.monitor import clock
from jupyter_gpu.monitor.snapshot import on_colab, on_kaggle
from jupyter_gpu.oom import is_out_of_memory
from jupyter_gpu.runs import store
from jupyter_gpu.runs.database import Database, RecordError
from jupyter_gpu.runs.endings import ending
from jupyter_gpu.runs.following import OpenRun
from jupyter_gpu.runs.owner import Owner
from jupyter_gpu.runs.run import SHORTEST_RUN_S, Run, clipped
from jupyter_gpu.runs.writer import Writer
from jupyter_gpu.views.answer import Answer, Verbatim
from jupyter_gpu.views.notes import show

_log = logging.getLogger(__name__)

_LISTED = 20
_HELP = (
    f"The latest cells that took {SHORTEST_RUN_S} s or more, in all your notebooks, and how each "
    "ended. With a run's number or `last`, that run with its picture."
)


def install(extension: Extension) -> None:
    runs = _Runs(extension)
    around_cells(extension, runs.begin)
    extension.notes.listeners.append(runs.hear_note)
    extension.commands["runs"] = Command(
        runs.command, "runs [NUMBER | last] [--all]", _HELP, ("last", "--all")
    )
    atexit.register(runs.at_exit)
    extension.cleanup.callback(atexit.unregister, runs.at_exit)
    extension.cleanup.callback(runs.close)
    if inside_a_cell():  # otherwise a config file loads it, and there is no output to show it in
        runs.tell_of_deaths()


class _Runs:
    def __init__(self, extension: Extension) -> None:
        self._extension = extension
        self._owner = Owner.this_process()
        self._writer = Writer(_notebook)
        self._has_looked_for_deaths = False

    def begin(self, info: Any) -> End:
        extension = self._extension
        if info.store_history and not self._has_looked_for_deaths:
            self.tell_of_deaths()
        now = clock.now()
        run = Run(
            key=uuid.uuid4().hex,
            cell=number_of_next_cell(extension, info),
            source=clipped(first_line(info.raw_cell or ""), 200),
            started=now,
            seen=now,
            notebook=_notebook(),
            kernel=_kernel(),
            owner=self._owner,
        )
        # Even one that is not recorded gathers its notes, for a page that is reloaded.
        open_run = extension.open_runs[threading.get_ident()] = OpenRun(run)
        if extension.settings.record_runs:
            open_run.follow(extension.sampler, extension.pressure, self._writer.wake)
            self._writer.add(open_run)
        return partial(self._end, open_run)

    def _end(self, open_run: OpenRun, number: int | None, error: BaseException | None) -> None:
        extension = self._extension
        del extension.open_runs[threading.get_ident()]
        state, failure = ending(error, extension.shell.user_global_ns)
        run = open_run.end(state, failure, is_oom=is_out_of_memory(error))
        self._writer.wake()
        for listener in extension.run_listeners:
            listener(run)

    def hear_note(self, text: str) -> None:
        """A note may come from autograd's thread, and is then the main thread's cell's."""
        runs = self._extension.open_runs
        if run := self._extension.open_run or runs.get(threading.main_thread().ident or 0):
            run.add_note(text)

    def at_exit(self) -> None:
        """A kernel that is shut down in an orderly way has not died."""
        for run in list(self._extension.open_runs.values()):
            run.end("interrupted")
        self._writer.flush()

    def close(self) -> None:
        """The end of the cell that unloads the extension is never learnt, so it is left out."""
        for run in list(self._extension.open_runs.values()):
            run.abandon()
        self._writer.close()

    def tell_of_deaths(self) -> None:
        self._has_looked_for_deaths = True
        if not self._extension.settings.record_runs:
            return
        try:
            if dead := store.take_untold_deaths(Database(), _notebook(), _kernel()):
                from jupyter_gpu.views.runs import death_notice

                show(self._extension.shell, death_notice(dead[-1]))
        except Exception:
            _log.debug("The record could not be read", exc_info=True)

    def command(self, line: str) -> None:
        parser = Parser("%gpu runs")
        parser.add_argument("NUMBER", nargs="?", type=lambda t: t if t == "last" else count(t))
        parser.add_argument("--all", action="store_true")
        options = parser.parse(line)
        if options.NUMBER and options.all:
            parser.error("--all is for the list: leave it out, or the run")
        self._writer.flush()
        try:
            if options.NUMBER:
                self._show_one(options.NUMBER)
            else:
                self._show_list(everything=options.all)
        except RecordError as error:
            raise UsageError(f"%gpu runs: cannot read {error}") from None

    def _show_list(self, *, everything: bool) -> None:
        from jupyter_gpu.views.runs import age_of, table

        runs = self._latest(most=None if everything else _LISTED + 1)
        shown = runs if everything else runs[:_LISTED]
        if shown:
            text = f"`%gpu runs {shown[0].number}` shows a run with its picture."
            text += " `%gpu runs --all` lists the older ones." * (len(runs) > len(shown))
        else:
            text = f"No run is on record. A run is a cell that takes {SHORTEST_RUN_S} s or more."
        if not self._extension.settings.record_runs:
            text += " Recording is off: `%config JupyterGPU.record_runs = True` turns it on."
        problem = self._writer.problem
        fault = Verbatim(f"This kernel's runs cannot be written. {problem}") if problem else None
        display(Answer(table(shown) if shown else None, text, fault, age_of(shown)))

    def _show_one(self, which: int | str) -> None:
        from jupyter_gpu.views.runs import in_full

        if isinstance(which, str):
            number = next((run.number or 0 for run in self._latest(most=1)), 0)
        else:
            number = which
        if (found := store.find(Database(), number)) is None:
            raise UsageError(
                f"%gpu runs: there is no run {which!r} on record. %gpu runs lists them."
            )
        display(in_full(*found), raw=True)

    def _latest(self, most: int | None) -> list[Run]:
        """Without the cell that asks, which is on record from its start while RAM is low."""
        asking = self._extension.open_run
        runs = store.latest(Database(), most=-1 if most is None else most + 1)
        return [run for run in runs if asking is None or run.key != asking.run.key][:most]


def _notebook() -> str | None:
    if path := bulletin.notebook():
        return clipped(path, 4096)
    # There a machine serves one notebook, whose name the kernel may not be told.
    return "Kaggle" if on_kaggle() else "Colab" if on_colab() else None


def _kernel() -> str | None:
    path = bulletin.connection_file()
    return path and clipped(path, 4096)
