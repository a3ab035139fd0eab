"""What the features share in one shell, and the tables that they add themselves to."""

from __future__ import annotations

import threading
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field
from typing import Any

from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

from jupyter_gpu.magics.options import Parser
from jupyter_gpu.magics.settings import JupyterGPU
from jupyter_gpu.magics.viewing import Views
from jupyter_gpu.magics.wrapping import CellMagics, inside_a_cell
from jupyter_gpu.monitor.pressure import PressureWatch
from jupyter_gpu.monitor.readings import Sample
from jupyter_gpu.monitor.sampler import Sampler
from jupyter_gpu.runs.following import OpenRun
from jupyter_gpu.runs.run import Run
from jupyter_gpu.views.keeping import Keeper
from jupyter_gpu.views.notes import Notes


@dataclass(frozen=True)
class Command:
    """A subcommand of `%gpu`."""

    run: Callable[[str], object]  # gets the rest of the line
    usage: str  # such as "watch [--stop]"
    help: str
    completions: Sequence[str] = ()
    takes_variables: bool = False  # Tab then offers the user's too
    expand: bool = True  # False where the braces are Python's, or are filled in later


@dataclass
class CellRun:
    """A cell that is running under `%%gpu` or `%%fitbatch`."""

    options: Namespace  # those of all the magics on the cell
    started: float
    uuids: tuple[str, ...]  # of the cards in its view
    closing_lines: list[str] = field(default_factory=list)  # shown below the summary


@dataclass(frozen=True)
class Companion:
    """Something that runs beside every cell under `%%gpu` or `%%fitbatch`, once if both are there.

    Its manager is entered after the view has opened, and left before the view closes. A "pause"
    mark in the sampler's history shows in the view until a "resume" mark follows.
    """

    run: Callable[[CellRun], AbstractContextManager[Any, Any]]
    add_options: Callable[[Parser], object] = lambda parser: None  # defaults must be None


class Extension:
    """Whatever a feature changes, it puts the undoing on `cleanup`."""

    def __init__(self, shell: InteractiveShell) -> None:
        self.shell = shell
        self.cleanup = ExitStack()
        self.settings = JupyterGPU(parent=shell)
        configurables: list[Any] = shell.configurables
        configurables.append(self.settings)
        self.cleanup.callback(configurables.remove, self.settings)
        self.cleanup.callback(self._remember_settings)
        self.sampler = Sampler()
        self.cleanup.callback(self.sampler.close)
        self.pressure = PressureWatch()
        self.cleanup.callback(self.pressure.close)
        self.cell_magics = CellMagics(shell, self.cleanup)
        self.commands: dict[str, Command] = {}
        self.companions: list[Companion] = []
        self.running: CellRun | None = None
        self.cell_text = ""  # of the cell that began last
        self.open_runs: dict[int, OpenRun] = {}  # by thread, since subshells run cells too
        self.run_listeners: list[Callable[[Run], object]] = []  # told of every cell's end
        self.keeper = Keeper(shell)
        self.cleanup.callback(self.keeper.release)
        self.notes = Notes(shell, self.keeper)
        self.views = Views(shell, self.sampler, self.settings, self.keeper)
        self.cleanup.callback(self.views.close_finished)
        self.on("pre_run_cell", self._before_cell)
        self.on("post_run_cell", self._after_cell)

    def _remember_settings(self) -> None:
        """Leaves them in the shell's configuration, from which `%reload_ext` takes them up."""
        for name in self.settings.trait_names(config=True):
            self.shell.config.JupyterGPU[name] = getattr(self.settings, name)

    def _before_cell(self, info: Any) -> None:
        self.cell_text = info.raw_cell or ""

    def _after_cell(self, result: Any) -> None:
        if not inside_a_cell():
            self.keeper.cell_ended()

    @property
    def open_run(self) -> OpenRun | None:
        """That of the cell on this thread."""
        return self.open_runs.get(threading.get_ident())

    def require_sample(self, magic: str) -> Sample:
        sample = self.sampler.sample()
        if sample is None:
            raise UsageError(f"{magic}: the NVIDIA driver is not answering. Check with nvidia-smi.")
        return sample

    def add_line_magic(self, name: str, function: Callable[[str], object]) -> None:
        self.shell.register_magic_function(function, "line", name)
        self.cleanup.callback(self.shell.magics_manager.magics["line"].pop, name, None)

    def on(self, event: str, callback: Callable[..., object]) -> None:
        """Listens to one of IPython's events until the extension is unloaded."""
        self.shell.events.register(event, callback)
        self.cleanup.callback(self.shell.events.unregister, event, callback)
