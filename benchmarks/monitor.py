"""What monitoring costs: `python -m benchmarks.monitor`.

Each row is a real kernel whose cell sleeps, so the CPU time of the whole process is the monitor's.
That includes the record of runs and the watch on the host's RAM.
It reads the real driver with --real, and the tests' stand-in for NVML otherwise.
"""

from __future__ import annotations

import argparse
import platform
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support import fake_nvml
from tests.support.kernel import Kernel
from tests.support.limit import ram_limit

LOAD = """
import time
start = time.perf_counter()
get_ipython().run_line_magic("load_ext", "jupyter_gpu")
took = time.perf_counter() - start
"""

SLEEP = """
import time
time.sleep(2)
cpu, wall = time.process_time(), time.perf_counter()
time.sleep({seconds})
share = (time.process_time() - cpu) / (time.perf_counter() - wall)
"""

# The label, the cell's first line (None: the extension is not loaded), and the stand-in's cards.
ROWS = [
    ("extension not loaded", None, 1),
    ("plain cell", "", 1),
    ("chart at 1 Hz", "%%gpu --view chart --interval 1", 1),
    ("picture at 1 Hz", "%%gpu --view picture --interval 1", 1),
    ("picture at 1 Hz, 8 GPUs", "%%gpu --view picture --interval 1", 8),
    ("chart at 1 Hz, 8 GPUs", "%%gpu --view chart --interval 1", 8),
]

# RAM is read more often the less of it is left. This row needs the right to make a control group.
LOW_RAM = "plain cell, 200 MiB free"
FILL = """
from jupyter_gpu.ram import RamMeter
ballast = b"x" * max(RamMeter().read().room - (200 << 20), 0)
"""


def measure(seconds: float, real: bool) -> None:
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        library = None if real else fake_nvml.build(root)
        try:
            limit = stack.enter_context(ram_limit(512 << 20))
        except pytest.skip.Exception:
            limit = None

        def start(cards: int) -> Kernel:
            folder = Path(tempfile.mkdtemp(dir=root))
            env = fake_nvml.FakeNvml(library, folder).load("t4", cards).env if library else {}
            kernel = Kernel(folder, env)
            stack.callback(kernel.close)
            return kernel

        rows = [(label, line, start(n)) for label, line, n in ROWS if n == 1 or library]
        loads = []
        for _, line, kernel in rows:
            if line is not None:
                kernel.run(LOAD)
                loads.append(kernel.value("took"))
        if limit:
            short = start(1)
            limit.add(short.pid)
            short.run("%load_ext jupyter_gpu" + FILL)
            rows.append((LOW_RAM, "", short))
        cell = SLEEP.format(seconds=seconds)
        runs = [kernel.start((line or "") + cell) for _, line, kernel in rows]
        print(f"Python {platform.python_version()}, {'stand-in' if library else 'real'} NVML")
        print(f"{'%load_ext':24} {statistics.median(loads) * 1000:5.0f} ms (median)")
        for (label, _, kernel), run in zip(rows, runs, strict=True):
            assert kernel.finish(run, patience=seconds + 120).ok, run.traceback
            print(f"{label:24} {kernel.value('share'):6.2%} of one core")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=100, help="how long each cell sleeps")
    parser.add_argument("--real", action="store_true", help="use this machine's NVIDIA driver")
    options = parser.parse_args()
    measure(options.seconds, options.real)


if __name__ == "__main__":
    main()
