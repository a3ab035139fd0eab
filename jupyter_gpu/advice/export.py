"""The samples as a table, with one row for each card in each sample."""

from __future__ import annotations

import bisect
import csv
import io
import json
import os
from collections.abc import Sequence
from datetime import datetime, timezone
from pathlib import Path
from typing import TYPE_CHECKING

from jupyter_gpu.advice.records import CellRecord
from jupyter_gpu.monitor.readings import Sample

if TYPE_CHECKING:
    import pandas

_OF_CARD = (
    "name",
    "uuid",
    "memory_used",
    "memory_total",
    "kernel_tensors",
    "kernel_cache",
    "utilization",
    "temperature",
    "power",
)
# These names are public. Those of the card mean what they do in `%gpu --json`.
COLUMNS = ("time", "elapsed", "cell", "gpu", *_OF_CARD, "host_cpu", "host_memory_used", "samples")

Row = dict[str, object]


def rows(samples: Sequence[Sample], cells: Sequence[CellRecord]) -> list[Row]:
    """A sample without cards gives one row, for the host's figures."""
    table = []
    for sample in samples:
        place = bisect.bisect_right(cells, sample.time, key=lambda cell: cell.started)
        cell = cells[place - 1] if place else None
        number = cell.number if cell and sample.time <= cell.started + cell.seconds else None
        stamp = datetime.fromtimestamp(sample.time, timezone.utc).isoformat(timespec="milliseconds")
        when = stamp, round(sample.time - samples[0].time, 3), number
        host = sample.host.cpu, sample.host.memory_used
        for card in [gpu.as_json() for gpu in sample.gpus] or [{}]:
            values = *when, card.get("index"), *map(card.get, _OF_CARD), *host, sample.count
            table.append(dict(zip(COLUMNS, values, strict=True)))
    return table


def write(path: Path, table: Sequence[Row]) -> None:
    """A file that is there already stays whole if the write fails."""
    suffix = path.suffix.lower()
    if suffix == ".json":
        text = "[\n" + ",\n".join(map(json.dumps, table)) + "\n]\n"
    elif suffix == ".csv":
        buffer = io.StringIO()
        writer = csv.DictWriter(buffer, COLUMNS)
        writer.writeheader()
        writer.writerows(table)
        text = buffer.getvalue()
    else:
        raise ValueError(f"{str(path)!r} has no known format: use a name ending in .csv or .json")
    path = path.resolve()
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_bytes(text.encode())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def data_frame(table: Sequence[Row]) -> pandas.DataFrame:
    import pandas

    frame = pandas.DataFrame(list(table), columns=list(COLUMNS))
    frame["time"] = pandas.to_datetime(frame["time"], utc=True)
    counts = dict.fromkeys(("cell", "gpu", "samples"), "Int64")
    figures = dict.fromkeys(set(COLUMNS) - {"time", "name", "uuid", *counts}, "float64")
    return frame.astype(counts | figures)
