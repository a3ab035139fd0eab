"""`%%fitbatch`, and `%fitbatch` with its `on` and `off`."""

from __future__ import annotations

import re
import sys
from argparse import Namespace
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from types import TracebackType
from typing import TYPE_CHECKING, Any

from IPython.core.error import UsageError
from IPython.display import display

from jupyter_gpu.advice import freeing
from jupyter_gpu.advice.choosing import idle_cards
from jupyter_gpu.advice.ram_guard import ForcedStop, RamGuard
from jupyter_gpu.magics.cell import Monitored, cell_parser
from jupyter_gpu.magics.extension import Extension
from jupyter_gpu.magics.options import HELP, Parser, checked, count
from jupyter_gpu.magics.scripts import Scripts
from jupyter_gpu.magics.slips import note_single_percent
from jupyter_gpu.magics.wrapping import Cell, Manager, inside_a_cell
from jupyter_gpu.monitor.snapshot import free_before_spilling
from jupyter_gpu.oom import is_out_of_memory
from jupyter_gpu.standby import Standby
from jupyter_gpu.units import parse_amount
from jupyter_gpu.views.answer import Answer
from jupyter_gpu.views.keeping import request

if TYPE_CHECKING:
    from jupyter_gpu.fitting import Engine, Report

_MANUAL = """Trains through out-of-memory errors, in micro-batches with the whole batch's gradient.

The cell needs no changes. Afterwards, %fitbatch tells what was done.

"""
_LINE_MANUAL = """Tells what the last %%fitbatch cell did, or protects all later cells.

%fitbatch
    The out-of-memory errors, what was done about them, and where the memory went.
%fitbatch on [OPTIONS]
    Every later cell is protected from its first model on. The options are those of %%fitbatch.
%fitbatch off
    Ends that.
"""
_USES_THE_SIZES = re.compile(r"\b(micro_batch_size|accumulation_steps)\b")


def install(extension: Extension) -> None:
    magics = _Magics(extension)
    extension.cell_magics.add("fitbatch", magics.cell, _MANUAL + _parser(extension).manual())

    def line_magic(line: str) -> None:
        magics.line(line)

    line_magic.__doc__ = _LINE_MANUAL
    extension.add_line_magic("fitbatch", line_magic)
    extension.on("post_run_cell", _note_failure)
    extension.on("post_run_cell", _keep_weights)
    extension.cleanup.callback(_outlast_the_extension, extension.shell.events)
    settings = extension.settings
    settings.check_fitbatch = _parser(extension, "%fitbatch on").parse
    settings.observe(lambda _: magics.follow_settings(), "fitbatch")
    try:
        magics.follow_settings()
    except UsageError as error:
        print(f"JupyterGPU.fitbatch is ignored. {error}", file=sys.stderr)


def _note_failure(result: Any) -> None:
    """Now, since another error may have replaced this one by the time `%%fitbatch` is added."""
    error = result and result.error_in_exec
    if is_out_of_memory(error) and "torch" in sys.modules:
        from jupyter_gpu.fitting import note_failure

        note_failure(error)


def _keep_weights(_: Any) -> bool:
    """The cell may have left room for weights that had none. Returns whether some may be away."""
    engine = sys.modules.get("jupyter_gpu.fitting")
    return engine is not None and (inside_a_cell() or engine.keep_weights())


def _outlast_the_extension(events: Any) -> None:
    """Weights that are away need the pager after `%unload_ext` too, until they are back."""

    def after_a_cell(result: Any) -> None:
        if not _keep_weights(result):
            events.unregister("post_run_cell", after_a_cell)

    if _keep_weights(None):
        events.register("post_run_cell", after_a_cell)


def _parser(extension: Extension, prog: str = "%%fitbatch") -> Parser:
    parser = cell_parser(extension, prog)
    add = parser.add_argument
    add("--micro-batch", type=count, metavar="N", help="start split, at this size")
    add("--max-memory", type=checked(parse_amount), metavar="AMOUNT", help="a budget: 6GB or 80%%")
    add("--exact", action="store_true", help="keep the plain cell's dropout masks")
    add(
        "--batch-size",
        type=count,
        metavar="N",
        help="define micro_batch_size and accumulation_steps",
    )
    return parser


class _Magics:
    def __init__(self, extension: Extension) -> None:
        self._extension = extension
        self._last: Engine | None = None
        self._notable: Engine | None = None  # the last, but for cells of `on` with nothing to tell
        self._surprised: set[Any] = set()  # cells that are to stay watched in their next run
        self._scripts: Scripts | None = None  # the last that had anything to report
        self._before_scripts: Engine | None = None
        self._always = Namespace()  # the options of `on`

    def cell(self, line: str, shared: dict[str, Any]) -> Manager:
        options, cell = _parser(self._extension).parse(line), self._extension.cell_magics.cell
        self._scripts = None
        engine = self._notable = self._engine(cell, options)
        if options.batch_size and not _USES_THE_SIZES.search(cell.text):
            self._extension.notes.say(
                "`--batch-size` defines `micro_batch_size` and `accumulation_steps`, and this cell "
                "names neither. Unless a function that it calls reads them, leave the option out, "
                "and the batch is split for you."
            )
        monitored = self._with_scripts(cell, options, Monitored(self._extension, options, shared))
        return _EngineInView(self._extension, engine, monitored)

    def line(self, line: str) -> None:
        word, rest = [*line.split(maxsplit=1), "", ""][:2]
        settings = self._extension.settings
        if word.lower() == "on":
            _parser(self._extension, "%fitbatch on").parse(rest)
            settings.fitbatch = rest or True
            display(Answer("Every later cell is protected, from its first model on."))
        elif word.lower() == "off":
            Parser("%fitbatch off").parse(rest)
            settings.fitbatch = False
            display(Answer("From the next cell on, only cells with `%%fitbatch` are protected."))
        elif word.lower() in HELP:
            print(f"{_LINE_MANUAL}\n{_parser(self._extension).manual()}")
        elif word and not word.startswith("#"):
            raise UsageError(
                f"%fitbatch: {word!r} is not an option: use on or off. To protect one cell, "
                "start it with %%fitbatch."
            )
        else:
            note_single_percent(self._extension, "fitbatch", "shows the last report", "protect it")
            self._show_report()

    def _show_report(self) -> None:
        engine = self._reported()
        report = self._report_of_a_script() or (engine.report if engine else None)
        if report and not request(self._extension.shell):
            print(report)  # in a terminal, or for %%capture
        elif report:
            from jupyter_gpu.views.report import answer

            display(answer(report))
        else:
            print("No %%fitbatch cell has run yet.")

    def _report_of_a_script(self) -> Report | None:
        """Unless the kernel itself has trained since."""
        own = self._last.report if self._last else None
        is_newer = self._last is not self._before_scripts and own and (own.steps or own.ooms)
        return self._scripts.report if self._scripts and not is_newer else None

    def _reported(self) -> Engine | None:
        report = self._last.report if self._last else None
        if report and (report.steps or report.ooms or report.sizes or report.streamed_bytes):
            return self._last
        return self._notable or self._last

    def follow_settings(self) -> None:
        value = self._extension.settings.fitbatch
        line = value if isinstance(value, str) else ""
        self._always = _parser(self._extension, "%fitbatch on").parse(line)
        self._extension.cell_magics.implicit = self._implicit if value else None

    def _implicit(self, names: list[str], shared: dict[str, Any]) -> Manager | None:
        if "fitbatch" in names:
            return None
        extension, options = self._extension, self._always
        cell = extension.cell_magics.cell
        wants_a_view = bool(options.view or options.interval)
        monitored = Monitored(extension, options, shared, with_view=wants_a_view)
        if options.batch_size and _USES_THE_SIZES.search(cell.text):
            around = self._with_scripts(cell, options, monitored)
            return _EngineInView(extension, self._engine(cell, options), around)
        splitting = Namespace(**vars(options) | {"batch_size": None})
        is_monitored = wants_a_view or options.max_temp is not None
        around = monitored if is_monitored else nullcontext()
        standby = _OnStandby(
            lambda: _EngineInView(extension, self._engine(cell, splitting), around)
        )
        return self._with_scripts(cell, options, standby)

    def _with_scripts(self, cell: Cell, options: Namespace, inner: Manager) -> Manager:
        scripts = Scripts(self._extension, cell.text, options)
        if not scripts.may_start:
            return inner
        before = self._last
        return _WithScripts(scripts, inner, lambda: self._note_scripts(scripts, before))

    def _note_scripts(self, scripts: Scripts, before: Engine | None) -> None:
        if scripts.have_reported:
            self._scripts, self._before_scripts = scripts, before

    def _engine(self, cell: Cell, options: Namespace) -> Engine:
        from jupyter_gpu.fitting import Engine, Options, Remembered  # imports torch

        extension = self._extension
        shell: Any = extension.shell
        chosen = Options(options.micro_batch, options.max_memory, options.exact, options.batch_size)
        self._notable = self._reported()
        if self._report_of_a_script() is None:
            self._scripts = None
        with _refusing_options():
            engine = self._last = Engine(
                chosen,
                Remembered(self._surprised, (cell.fingerprint(), chosen)),
                on_oom=lambda: extension.sampler.history.mark("oom"),
                spill_guard=free_before_spilling,
                variables=lambda in_use: freeing.holders(shell, in_use),
                say=extension.notes.say,
                idle_cards=idle_cards,
            )
        engine.retry_from(shell.user_ns, own_names=True)
        extension.notes.expect()
        return engine


@contextmanager
def _refusing_options() -> Iterator[None]:
    """Shows the engine's refusal of an option as one line, like any other mistake in them."""
    try:
        yield
    except ValueError as error:
        raise UsageError(f"%%fitbatch: {error}") from None


class _OnStandby:
    """A manager that is made and entered at the cell's first model call, if there is one."""

    def __init__(self, make: Callable[[], Manager]) -> None:
        self._make = make
        self._standby = Standby(self._wake)
        self._entered: Manager | None = None

    def __enter__(self) -> None:
        self._standby.start()

    def _wake(self) -> None:
        manager = self._make()
        manager.__enter__()
        self._entered = manager

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._standby.stop()
        manager, self._entered = self._entered, None
        if manager:
            manager.__exit__(kind, error, traceback)


class _WithScripts:
    """The scripts' last notices come before the inner manager ends."""

    def __init__(self, scripts: Scripts, inner: Manager, afterwards: Callable[[], None]) -> None:
        self._scripts, self._inner, self._afterwards = scripts, inner, afterwards

    def __enter__(self) -> None:
        with ExitStack() as stack:
            stack.enter_context(self._inner)
            stack.callback(self._afterwards)
            stack.enter_context(self._scripts.protected())
            self._stack = stack.pop_all()

    def __exit__(self, *ending: Any) -> None:
        self._stack.__exit__(*ending)


class _EngineInView:
    """The engine inside the view, which stays open while the engine has the cell run again."""

    def __init__(self, extension: Extension, engine: Engine, monitored: Manager) -> None:
        self._extension = extension
        self._guard = ExitStack()
        self._engine = engine
        self._monitored = monitored
        self._again = False

    def __enter__(self) -> None:
        with ExitStack() as on_failure:
            if not self._again:
                self._monitored.__enter__()
            on_failure.push(self._monitored)
            on_failure.push(self._guard)
            # Outside the engine, which holds interrupts back through the handler that it finds.
            if self._extension.settings.ram_guard:
                self._guard.enter_context(_ram_guard(self._extension))
            with _refusing_options():
                self._engine.__enter__()
            on_failure.pop_all()

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        self._again = False
        try:
            self._again = bool(self._engine.__exit__(kind, error, traceback)) and kind is not None
        finally:
            self._guard.close()
            self._record_report()
            if not self._again:
                self._monitored.__exit__(kind, error, traceback)
        if isinstance(error, ForcedStop):
            raise MemoryError(*error.args).with_traceback(traceback) from None
        return self._again

    def _record_report(self) -> None:
        if run := self._extension.open_run:
            with suppress(Exception):  # a fault in the record must not cost the cell
                run.set_report(str(self._engine.report))


def _ram_guard(extension: Extension) -> RamGuard:
    variables = partial(freeing.user_variables, extension.shell)
    return RamGuard(extension.pressure, variables, may_stop=inside_a_cell)
