"""What runs beside a cell under `%%gpu` or `%%fitbatch`: `--max-temp`, and the verdict."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from IPython.core.error import UsageError

from jupyter_gpu.magics.extension import CellRun, Companion, Extension
from jupyter_gpu.magics.options import Parser, checked

_log = logging.getLogger(__name__)


def install(extension: Extension) -> None:
    extension.companions.append(Companion(partial(_run, extension), _add_options))


def _add_options(parser: Parser) -> None:
    parser.add_argument(
        "--max-temp",
        type=checked(_temperature),
        metavar="DEGREES",
        help="pause the cell above this many °C, and resume it 5 °C below",
    )


def _temperature(text: str) -> float:
    from jupyter_gpu.advice.cooling import parse_temperature

    return parse_temperature(text)


@contextmanager
def _run(extension: Extension, run: CellRun) -> Iterator[None]:
    from jupyter_gpu.advice.cooling import Cooling
    from jupyter_gpu.advice.evidence import Witness
    from jupyter_gpu.advice.verdicts import verdict

    cooling = None
    if run.options.max_temp is not None:  # a view shows its pauses, so it need not print them
        say = (lambda line: None) if run.options.with_view else print
        cooling = Cooling(run.options.max_temp, extension.sampler, say=say)
    witness = Witness(extension.sampler, lambda: cooling is not None and cooling.paused)

    def conclude() -> None:
        try:
            evidence = witness.finish()
            lines = [
                cooling.summary() if cooling else None,
                verdict(evidence) if run.options.with_view else None,
            ]
            run.closing_lines.extend(filter(None, lines))
        except Exception:
            _log.debug("The verdict failed", exc_info=True)

    with ExitStack() as stack:
        stack.callback(conclude)
        if cooling is not None:
            try:
                stack.enter_context(cooling)
            except ValueError as error:
                raise UsageError(f"--max-temp: {error}") from None
        yield
