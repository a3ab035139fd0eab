"""How many out-of-memory errors the conformance cases take. They run on the capped CPU."""

from __future__ import annotations

import re
import statistics
import subprocess
import sys
from collections import defaultdict

from benchmarks import tables

SCENARIOS = "tight", "edge", "late"
_RUN = re.compile(rf"^\w+ +({'|'.join(SCENARIOS)}) +(\w+) +(?:(\d+) OOMs$)?", re.MULTILINE)


def count() -> None:
    command = [sys.executable, "-m", "tests.conformance.runner", "--scenarios", ",".join(SCENARIOS)]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False).stdout
    runs: dict[str, list[int | None]] = defaultdict(list)
    for scenario, verdict, ooms in _RUN.findall(printed):
        runs[scenario].append(int(ooms) if verdict == "right" else None)
    if not runs:
        raise SystemExit("The conformance runner gave no results.")
    tables.header(
        "OOMs in a conformance case", "Scenario", "Runs", "Right", "Median", "Most", "Target"
    )
    for scenario, results in runs.items():
        counts = [ooms for ooms in results if ooms is not None]
        median = statistics.median(counts)
        verdict = tables.verdict(median, 3, "")
        tables.row(scenario, len(results), len(counts), f"{median:g}", max(counts), verdict)
