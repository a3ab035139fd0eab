"""Takes `%%fitbatch` into the scripts that a cell starts."""

from __future__ import annotations

import re
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from jupyter_gpu.children.parent import Children
from jupyter_gpu.magics.extension import Extension

if TYPE_CHECKING:
    from jupyter_gpu.fitting import Report

_SHELL_LINE = re.compile(r"^\s*(?:[\w, ]+=\s*)?!(.*)", re.MULTILINE)
_SHELL_CELL = re.compile(r"^%%(?:bash|sh|sx|system|script\s+(?:ba)?sh)\b", re.MULTILINE)
_FROM_PYTHON = re.compile(r"\b(?:subprocess|os\.system|mp\.spawn)\b|%s(?:x|ystem)\b|%%python")
_STARTS_PYTHON = re.compile(
    r"(?:^|[\s/;&|{])(?:python[\d.]*|sys\.executable\}|torchrun|deepspeed|accelerate\s+launch)\s+"
    r"(?!-m\s+(?:pip|venv|ipykernel)\b|-V|--version)\S"
)


class Scripts:
    """Those of one cell."""

    def __init__(self, extension: Extension, text: str, options: Namespace) -> None:
        self._extension = extension
        self._commands = (
            text.splitlines() if _SHELL_CELL.search(text) else _SHELL_LINE.findall(text)
        )
        self.may_start = bool(self._commands or _FROM_PYTHON.search(text))
        self._options = options
        self._children = Children(
            extension.notes.say, lambda: extension.sampler.history.mark("oom")
        )

    @contextmanager
    def protected(self) -> Iterator[None]:
        options, amount = self._options, self._options.max_memory
        budget = amount and (amount.size or f"{100 * amount.share:f}%")
        keywords = {
            "micro_batch": options.micro_batch,
            "exact": options.exact,
            "max_memory": budget,
            "max_temp": options.max_temp,
        }
        self._extension.notes.expect()
        with self._children.protected(keywords):
            yield
        commands = (each for each in self._commands if " install " not in each)
        if not self._children.were_reached and any(map(_STARTS_PYTHON.search, commands)):
            self._extension.notes.say(
                "No Python process that this cell started was protected. For that, its environment "
                "needs jupyter_gpu, and its PYTHONPATH must keep the kernel's, as in "
                "`PYTHONPATH=$PYTHONPATH:src`. Or start it as `python -m jupyter_gpu train.py`."
            )

    @property
    def have_reported(self) -> bool:
        return bool(self._children.reports)

    @property
    def report(self) -> Report | None:
        """Of the process that had the most trouble."""
        if not self._children.reports:
            return None
        from jupyter_gpu.fitting import Report  # imports torch

        reports = map(Report.from_dict, reversed(self._children.reports.values()))
        return max(reports, key=lambda each: (each.has_failed, len(each.ooms), each.steps))
