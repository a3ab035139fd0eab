"""Runs the benchmarks and prints Markdown tables: `python -m benchmarks [section ...]`.

Run it from the repository's root. On the CPU it needs Linux and a C++ compiler.
"""

from __future__ import annotations

import argparse
import importlib
import os
import platform
import time
from types import ModuleType

import torch

from benchmarks import draw, full_size, growth, host, memory, ooms, paging, savers, speed
from benchmarks.training import Settings
from benchmarks.workloads import WORKLOADS

MODELS = *WORKLOADS, "small_transformer"


def _late(name: str) -> ModuleType:
    """These sections need Jupyter or the peers, and the others must run without them."""
    return importlib.import_module(f"benchmarks.{name}")


SECTIONS = {
    "host": lambda settings: host.costs(settings.pairs),
    "full_size": lambda _: full_size.compare(),
    "growth": lambda _: growth.measure(),
    "time": speed.steps,
    "recompute": speed.recomputation,
    "paging": lambda _: paging.costs(),
    "weights": lambda settings: _late("weights").compare(settings.device),
    "savers": lambda _: savers.compare(),
    "memory": memory.peaks,
    "sizes": memory.sizes,
    "ooms": lambda _: ooms.count(),
    "draw": lambda _: draw.count_methods(),
    "peers": lambda settings: _late("peers").compare(settings),
    "monitor": lambda settings: _late("monitor").measure(30, real=settings.device == "cuda"),
    "advice": lambda _: _late("advice").main(),
}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)} (default: all)")
    parser.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda if there is one")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--pairs", type=int, default=11, help="timed steps of each contender")
    parser.add_argument("--scale", type=float, help="multiplies batch sizes (CPU: 1, CUDA: 32)")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"no section {', '.join(sorted(unknown))}: choose from {', '.join(SECTIONS)}")
    if options.pairs < 3:
        parser.error("--pairs must be at least 3")
    device = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    scale = options.scale or (1 if device == "cpu" else 32)
    settings = Settings(device, tuple(options.models), options.pairs, scale)

    torch.set_num_threads(1)
    hardware = f"{platform.machine()}, 1 thread of {os.cpu_count()} cores"
    if device == "cuda":
        hardware = torch.cuda.get_device_name()
    print(f"{hardware}; Python {platform.python_version()}, torch {torch.__version__}")
    for name in options.sections or SECTIONS:
        start = time.perf_counter()
        SECTIONS[name](settings)
        print(f"\n({name}: {time.perf_counter() - start:.0f} s)", flush=True)


if __name__ == "__main__":
    main()
