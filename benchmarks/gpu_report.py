"""Runs the `gpu` tests and the benchmark on this machine's card, and writes one report.

    python -m benchmarks.gpu_report [--output FILE] [--card] [pytest options]

It needs no network and no Jupyter, and ends within 8 minutes. The tests that drive a kernel are
skipped where there is no ipykernel. Some tests fill the card, so let nothing else use it meanwhile.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import platform
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from tests.support import card

ROOT = Path(__file__).parents[1]
LIMIT_S = 465  # for everything, with a little left to write the report
TESTS_LIMIT_S = 290
SECTIONS = "time", "recompute", "memory", "sizes"
SMALL = "--models", "conv_net", "--pairs", "3", "--scale", "0.25"
DESCRIBE = """
import tests, torch
found = torch.cuda.get_device_properties(0)
print(f"{found.name}, {found.total_memory / 2**30:.0f} GiB, compute capability", end=" ")
print(f"{found.major}.{found.minor}; torch {torch.__version__}")
"""


def python(*arguments: str, seconds: float) -> tuple[bool, str]:
    """Whether it ended well and in time, and what it printed until then."""
    env = os.environ | {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1"}
    with tempfile.TemporaryFile("w+", encoding="utf-8") as log:
        child = psutil.Popen(
            [sys.executable, *arguments], cwd=ROOT, env=env, stdout=log, stderr=subprocess.STDOUT
        )
        try:
            passed, ending = child.wait(max(seconds, 1)) == 0, ""
        except psutil.TimeoutExpired:
            for process in (*child.children(recursive=True), child):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            passed, ending = False, f"\n\nStopped after {seconds:.0f} s."
        log.seek(0)
        return passed, log.read().strip() + ending


def tests(options: list[str]) -> tuple[bool, str]:
    """Names the files, since the others may import what is not installed."""
    files = [
        str(path.relative_to(ROOT))
        for path in sorted(ROOT.glob("tests/**/test_*.py"))
        if "pytest.mark.gpu" in path.read_text(encoding="utf-8")
    ]
    arguments = "-m", "gpu", "-q", "-rfEsP", "--tb=short", "-W", "ignore", "-p", "no:cacheprovider"
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    passed, text = python("-m", "pytest", *arguments, *options, *files, seconds=TESTS_LIMIT_S)
    rows = [f"| {row} |" for row in re.findall(r"^MEASURED (.*)", text, re.MULTILINE)]
    table = [
        "Gradients through failures of cudaMalloc, by their distance from one in full float32",
        "",
        "| Model | Precision | OOMs | Remedy | Plain | fitbatch |",
        "|---|---|---|---|---|---|",
    ]
    text = re.sub(r"=+ PASSES =+\n.*?(?=^=+ short|^\d+ passed)", "", text, flags=re.DOTALL | re.M)
    return passed, "\n".join(["```", text, "```", "", *table, *rows])


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_report", description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("gpu-report.md"))
    parser.add_argument(
        "--card", action="store_true", help="use the simulated card, at small sizes"
    )
    options, for_pytest = parser.parse_known_args()
    start = time.monotonic()
    if not options.output.parent.is_dir():
        parser.error(f"there is no folder {options.output.parent}")
    if options.card:
        if reason := card.why_unavailable():
            parser.error(reason)
        os.environ[card.INHERITED] = "1"
    found, name = python("-W", "ignore", "-c", DESCRIBE, seconds=120)
    if not found:
        parser.error(f"torch cannot use a GPU here ({name.splitlines()[-1]})")
    print(f"{name}\nRunning the tests, and then the benchmark.", flush=True)
    passed, tested = tests(["--card"] * options.card + for_pytest)
    finished, measured = python(
        *("-m", "benchmarks", *SECTIONS, "--device", "cuda", *SMALL * options.card),
        seconds=LIMIT_S - (time.monotonic() - start),
    )
    verdict = (
        f"Tests: {'passed' if passed else 'FAILED'}. "
        f"Benchmark: {'finished' if finished else 'FAILED'}. "
        f"{time.monotonic() - start:.0f} s, on Python {platform.python_version()}."
    )
    caveat = ["The simulated card is not a GPU: its times mean nothing."] * options.card
    parts = [f"# {name}", *caveat, verdict, "## Tests", tested, "## Benchmark", measured]
    options.output.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
    print(f"{verdict} The report is in {options.output}")
    return int(not (passed and finished))


if __name__ == "__main__":
    sys.exit(main())
