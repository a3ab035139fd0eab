"""How many out-of-memory errors the conformance cases take. They run on the capped CPU."""

from __future__ import annotations

import re
import statistics
import subprocess
import sys

from benchmarks import tables

_RUN = re.compile(r"^\w+ +(?:tight|plain) +(?:right +(\d+) OOMs)?", re.MULTILINE)


def count() -> None:
    command = [sys.executable, "-m", "tests.conformance.runner", "--scenarios", "tight"]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False).stdout
    runs = _RUN.findall(printed)
    counts = [int(ooms) for ooms in runs if ooms]
    if not counts:
        raise SystemExit(f"No conformance case was right:\n{printed}")
    tables.header(
        "OOMs in a conformance case, with 35% of the memory that it needs",
        *("Cases", "Right", "Median", "Most"),
    )
    median = statistics.median(counts)
    tables.row(len(runs), len(counts), f"{median:g}", max(counts))
