"""The accuracy of `%gpu scale`, and what the per-cell records and `%fitbatch on` cost.

Run `python -m benchmarks.advice` from the repository's root. It needs a C++ compiler and Linux.
"""

from __future__ import annotations

import gc
import statistics
import tempfile
from pathlib import Path

import torch

from benchmarks.workloads import WORKLOADS
from jupyter_gpu.advice.scale.measure import measure
from tests.support import fake_nvml
from tests.support.capped import CappedCpu
from tests.support.kernel import Kernel


def peaks(allocator: CappedCpu, name: str, batch: int, train: bool) -> tuple[int, int]:
    """The peak that `%gpu scale model(x)` predicts, and the allocator's in a real loop."""
    gc.collect()
    baseline = allocator.live()
    work = WORKLOADS[name](batch=batch)
    optimizer = torch.optim.AdamW(work.model.parameters())
    names = {"model": work.model, "x": work.x, "optimizer": optimizer}
    predicted = measure("model(x)", names, train, timed=False).memory.peak(batch)
    gc.collect()
    allocator.reset_peak()
    if train:
        for _ in range(2):  # the second step runs beside the optimizer's state
            optimizer.zero_grad()
            work.loss(work.model, work.x, work.y).backward()
            optimizer.step()
    else:
        with torch.no_grad():
            work.model.eval()(work.x)
    return predicted, allocator.peak() - baseline


def accuracy() -> None:
    allocator, batches = CappedCpu(), (4, 32, 128)
    print("Predicted peak against the capped allocator's\n")
    print(f"| Model | Task | {' | '.join(f'Batch {batch}' for batch in batches)} |")
    print("|---|---|" + "---|" * len(batches))
    for name in WORKLOADS:
        for train in (True, False):
            pairs = [peaks(allocator, name, batch, train) for batch in batches]
            errors = " | ".join(f"{predicted / actual - 1:+.1%}" for predicted, actual in pairs)
            print(f"| {name} | {'training' if train else 'inference'} | {errors} |", flush=True)


# IPython calls the callbacks in order, so those of the extension lie between these.
_STOPWATCH = """
import time
marks = []
for event in ("pre_run_cell", "post_run_cell"):
    callbacks = get_ipython().events.callbacks[event]
    ours = [i for i, c in enumerate(callbacks) if c.__module__.startswith("jupyter_gpu")]
    callbacks.insert(ours[-1] + 1, lambda _: marks.append(time.perf_counter()))
    callbacks.insert(ours[0], lambda _: marks.append(time.perf_counter()))
"""


def records_cost(folder: Path, cards: int, code: str, cells: int) -> list[float]:
    """Milliseconds that each cell of a real kernel spends in the extension's hooks."""
    nvml = fake_nvml.FakeNvml(fake_nvml.build(folder), folder).load("t4", copies=cards)
    kernel = Kernel(folder, nvml.env)
    try:
        kernel.run("%load_ext jupyter_gpu")
        kernel.run("%gpu --json")
        kernel.run(_STOPWATCH)
        for _ in range(cells):
            kernel.run(code)
        marks = kernel.value("marks")[2:]
    finally:
        kernel.close()
    spans = [1000 * (end - start) for start, end in zip(marks[::2], marks[1::2], strict=True)]
    return [before + after for before, after in zip(spans[::2], spans[1::2], strict=True)]


def cost() -> None:
    print("\nPer-cell records, on the stand-in for NVML and without torch's CUDA counters\n")
    print("| GPUs | Cell | Median | 95th percentile |\n|---|---|---|---|")
    for cards in (1, 8):
        for code, cells in (("pass", 500), ("time.sleep(0.06)", 100)):
            with tempfile.TemporaryDirectory() as folder:
                times = records_cost(Path(folder), cards, code, cells)
            median, tail = statistics.median(times), statistics.quantiles(times, n=20)[-1]
            print(f"| {cards} | `{code}` | {median:.2f} ms | {tail:.2f} ms |", flush=True)


_WHOLE_CELL = """
import time
marks = []
for event in ("pre_run_cell", "post_run_cell"):
    get_ipython().events.register(event, lambda _: marks.append(time.perf_counter()))
"""


def always_on() -> None:
    print("\nWhat `%fitbatch on` adds to a cell that calls no model\n")
    print("| Imported | Median when off | When on |\n|---|---|---|")
    for imports in ("pass", "import torch, transformers.generation.utils"):
        with tempfile.TemporaryDirectory() as folder:
            kernel = Kernel(Path(folder), {})
            times: dict[str, list[float]] = {"off": [], "on": []}
            try:
                kernel.run(f"%load_ext jupyter_gpu\n{imports}\n{_WHOLE_CELL}")
                for switch in list(times) * 5:
                    kernel.run(f"%fitbatch {switch}")
                    for _ in range(100):
                        kernel.run("x = 1")
                    marks = kernel.value("marks[-200:]")
                    times[switch] += [b - a for a, b in zip(marks[::2], marks[1::2], strict=True)]
            finally:
                kernel.close()
        off, on = (1000 * statistics.median(each) for each in times.values())
        print(f"| `{imports}` | {off:.2f} ms | {on:.2f} ms |", flush=True)


def main() -> None:
    accuracy()
    cost()
    always_on()


if __name__ == "__main__":
    main()
