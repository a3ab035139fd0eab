"""`%gpu cells`, `%gpu export` and `jupyter_gpu.history()`."""

from __future__ import annotations

import re
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from IPython.core.error import UsageError
from IPython.display import display

from jupyter_gpu.advice.records import CellRecord, Recorder
from jupyter_gpu.magics.events import around_cells
from jupyter_gpu.magics.extension import Command, Extension
from jupyter_gpu.magics.options import Parser
from jupyter_gpu.magics.wrapping import expand
from jupyter_gpu.units import format_bytes
from jupyter_gpu.views import words
from jupyter_gpu.views.answer import Answer, Table
from jupyter_gpu.views.words import UNKNOWN

if TYPE_CHECKING:
    import pandas

_FIELD = re.compile(r"\{[^{}]*\}")
_QUOTE_OR_COMMENT = re.compile(r"""["']|(?:^|\s)#""")
_loaded: list[tuple[Extension, Recorder]] = []


def install(extension: Extension) -> None:
    recorder = Recorder(extension.sampler)
    extension.cleanup.callback(recorder.close)
    around_cells(extension, lambda info: recorder.begin(info.raw_cell or "").end)
    _loaded.append((extension, recorder))
    extension.cleanup.callback(_loaded.remove, (extension, recorder))
    extension.commands["cells"] = Command(
        partial(_cells, extension, recorder),
        "cells",
        "Time, peak memory, memory kept, mean utilization, energy and OOMs for every cell since "
        "the extension was loaded.",
    )
    extension.commands["export"] = Command(
        partial(_export, extension, recorder),
        "export FILE",
        "Writes the samples to a .csv or .json file. jupyter_gpu.history() gives them as a "
        "DataFrame.",
        expand=False,
    )


def history() -> pandas.DataFrame:
    """The samples taken while cells ran, one row for each GPU in each sample.

    Memory is in bytes, utilization in %, temperature in °C and power in W.
    """
    from jupyter_gpu.advice import export

    if not _loaded:
        raise RuntimeError("There is no history before `%load_ext jupyter_gpu`.")
    return export.data_frame(_rows(*_loaded[-1]))


def _rows(extension: Extension, recorder: Recorder) -> list[dict[str, object]]:
    from jupyter_gpu.advice import export

    extension.sampler.sample()
    return export.rows(extension.sampler.history.samples(), recorder.records())


def _export(extension: Extension, recorder: Recorder, line: str) -> None:
    from jupyter_gpu.advice import export

    parser = Parser("%gpu export")
    parser.add_argument("FILE", nargs="*")
    # Braces are filled in after the line is split, so that a path may hold any character.
    fields = _FIELD.findall(line)
    parts = parser.parse(_FIELD.sub("\0", line)).FILE
    if any(part.lower().endswith((".csv", ".json")) for part in parts[:-1]):
        parser.error("it writes one file at a time: put quotes around a name like this one")
    # Without quotes or a comment, the name is the line itself, with every space in it.
    is_bare = not _QUOTE_OR_COMMENT.search(_FIELD.sub("", line))
    name = _FIELD.sub("\0", line).strip() if is_bare else " ".join(parts)
    name = expand(extension.shell, re.sub("\0", lambda _: fields.pop(0), name))
    if not name:
        parser.error("no file is named: use a name ending in .csv or .json")
    rows = _rows(extension, recorder)
    try:
        export.write(Path(name).expanduser(), rows)
    except OSError as error:
        raise UsageError(f"%gpu export: cannot write {name!r}: {error.strerror}") from None
    except (ValueError, RuntimeError) as error:
        raise UsageError(f"%gpu export: {error}") from None
    display(Answer(f"Wrote {len(rows):,} row{'s' * (len(rows) != 1)} to `{name}`."))


def _cells(extension: Extension, recorder: Recorder, line: str) -> None:
    Parser("%gpu cells").parse(line)
    sample = extension.sampler.sample()  # completes the record of the cell before
    records = recorder.records()
    if not records:
        display(Answer("No cell has ended since the extension was loaded."))
        return
    notes = []
    if any(record.peak is not None and not record.peak_is_exact for record in records):
        notes.append("≥ marks the highest that a sample saw.")
    if any(record.whole_card for record in records):
        notes.append("* marks the whole card's memory, with other processes.")
    if sample is not None and not sample.gpus:
        notes.append("Without a GPU, only time and OOMs are known.")
    columns = ["Cell", "Code", "Time", "Peak memory", "Kept", "Utilization", "Energy", "OOMs"]
    display(Answer(Table(columns, list(map(_cell_row, records)), words=(1,)), " ".join(notes)))


def _cell_row(record: CellRecord) -> list[str]:
    star = "*" if record.whole_card else ""
    peak = kept = UNKNOWN
    if record.peak is not None:
        peak = ("" if record.peak_is_exact else "≥ ") + format_bytes(record.peak) + star
    if record.kept is not None:
        kept = ("+" if record.kept > 0 else "") + format_bytes(record.kept) + star
    return [
        UNKNOWN if record.number is None else str(record.number),
        record.source if len(record.source) <= 40 else record.source[:39] + "…",
        words.duration(record.seconds),
        peak,
        kept,
        words.figure(record.utilization, "%"),
        UNKNOWN if record.energy is None else words.energy(record.energy),
        str(record.ooms),
    ]
