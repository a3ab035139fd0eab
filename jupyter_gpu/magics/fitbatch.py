"""`%%fitbatch` and `%fitbatch`."""

from __future__ import annotations

import sys
from argparse import Namespace
from contextlib import ExitStack
from types import TracebackType
from typing import TYPE_CHECKING, Any

from jupyter_gpu.advice import freeing
from jupyter_gpu.magics.cell import Monitored, cell_parser
from jupyter_gpu.magics.extension import Extension
from jupyter_gpu.magics.options import Parser, checked, count
from jupyter_gpu.monitor.snapshot import free_before_spilling
from jupyter_gpu.oom import is_out_of_memory
from jupyter_gpu.units import parse_amount

if TYPE_CHECKING:
    from jupyter_gpu.fitting import Engine

_MANUAL = """Trains through out-of-memory errors, in micro-batches with the whole batch's gradient.

The cell needs no changes. Afterwards, %fitbatch tells what was done.

"""


def install(extension: Extension) -> None:
    last: Engine | None = None
    sites: dict[Any, Any] = {}  # what the cells have learnt, for when they are run again

    def make(line: str, shared: dict[str, Any]) -> _EngineInView:
        nonlocal last
        options = _parser(extension).parse(line)
        last = _engine(extension, options, sites)
        return _EngineInView(last, Monitored(extension, options, shared))

    def report(line: str) -> None:
        """Tells what the last %%fitbatch cell did."""
        Parser("%fitbatch").parse(line)
        print(last.report if last else "No %%fitbatch cell has run yet.")

    extension.cell_magics.add("fitbatch", make, _MANUAL + _parser(extension).manual())
    extension.add_line_magic("fitbatch", report)
    extension.on("post_run_cell", _note_failure)


def _note_failure(result: Any) -> None:
    """Now, since another error may have replaced this one by the time `%%fitbatch` is added."""
    error = result and result.error_in_exec
    if is_out_of_memory(error) and "torch" in sys.modules:
        from jupyter_gpu.fitting import note_failure

        note_failure(error)


def _parser(extension: Extension) -> Parser:
    parser = cell_parser(extension, "%%fitbatch")
    add = parser.add_argument
    add("--micro-batch", type=count, metavar="N", help="start split, at this size")
    add("--max-memory", type=checked(parse_amount), metavar="AMOUNT", help="a budget: 6GB or 80%%")
    add("--exact", action="store_true", help="keep BatchNorm on the whole batch")
    add(
        "--batch-size",
        type=count,
        metavar="N",
        help="define micro_batch_size and accumulation_steps",
    )
    return parser


def _engine(extension: Extension, options: Namespace, sites: dict[Any, Any]) -> Engine:
    from jupyter_gpu.fitting import Engine, Options, Remembered  # imports torch

    shell: Any = extension.shell
    chosen = Options(options.micro_batch, options.max_memory, options.exact, options.batch_size)
    engine = Engine(
        chosen,
        Remembered(sites, (extension.cell_magics.source, chosen)),
        on_oom=lambda: extension.sampler.history.mark("oom"),
        spill_guard=free_before_spilling,
        variables=lambda in_use: freeing.holders(shell, in_use),
    )
    engine.retry_from(shell.user_ns, own_names=True)
    return engine


class _EngineInView:
    """The engine inside the view, which stays open while the engine has the cell run again."""

    def __init__(self, engine: Engine, monitored: Monitored) -> None:
        self._engine = engine
        self._monitored = monitored
        self._again = False

    def __enter__(self) -> None:
        with ExitStack() as on_failure:
            if not self._again:
                self._monitored.__enter__()
            on_failure.push(self._monitored)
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
            if not self._again:
                self._monitored.__exit__(kind, error, traceback)
        return self._again
