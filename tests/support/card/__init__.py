"""A simulated CUDA card under PyTorch's own CUDA build. README.md says what it shows.

Importing this does not import torch, since the card has to be in place before that.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import importlib.util
import os
import subprocess
import sys
import tempfile
from pathlib import Path

_HERE = Path(__file__).parent
TOTAL = 15 << 30  # bytes, until the card is resized
INHERITED = "SIMULATED_CARD"  # set in a process that has the card, and so in its children
# The first cell of a kernel that is to have the card.
FIRST_CELL = f"""
import sys
sys.path.insert(0, {str(_HERE.parents[2])!r})
from tests.support.card import plug_in
card = plug_in()
import torch
"""


def _torch() -> Path:
    return Path(importlib.util.find_spec("torch").origin).parent


def headers() -> list[Path]:
    site = _torch().parent
    return [
        _torch() / "include",
        site / "nvidia/cu13/include",
        site / "triton/backends/nvidia/include",
    ]


def why_unavailable() -> str | None:
    if sys.platform == "linux" and (_torch() / "lib/libtorch_cuda.so").exists():
        if all(folder.exists() for folder in headers()):
            return None
    return "the simulated card needs Linux and torch's CUDA 13 build: pip install torch==2.14.1"


def uuid(index: int) -> str:
    """What the stand-in for NVML must call a card, for the two to be the same one."""
    byte = f"{0xA0 + index:02x}"
    return "GPU-" + "-".join(byte * count for count in (4, 2, 2, 2, 6))


def _built(source: str, *flags: str) -> str:
    """The path of a library, which is compiled once for each source and torch."""
    files = _HERE / source, *sorted(_HERE.glob("*.h")), _torch() / "version.py"
    texts = *(file.read_bytes() for file in files), bytes(_torch())
    key = hashlib.sha256(b"".join(texts)).hexdigest()[:16]
    library = Path(tempfile.gettempdir(), f"simulated-card-{key}.so")
    if not library.exists():
        draft = library.with_suffix(f".{os.getpid()}")
        command = ["g++", "-std=c++20", "-O1", "-shared", "-fPIC", *(f"-I{h}" for h in headers())]
        subprocess.run([*command, _HERE / source, *flags, "-o", draft], check=True)
        draft.replace(library)
    return str(library)


@functools.cache
def plug_in():
    """Gives this process the card, for good, and returns its `simulator.Card`."""
    if reason := why_unavailable():
        raise RuntimeError(reason)
    if "torch" in sys.modules:
        raise RuntimeError("the simulated card must be plugged in before torch is imported")
    folder = _torch() / "lib"
    linked = f"-L{folder}", f"-Wl,-rpath,{folder}", "-lc10", "-lc10_cuda", "-ltorch_cpu"
    kernels = _built("kernels.cpp", "-Wno-interference-size", *linked, "-ltorch_cuda")
    # Global symbols that were loaded first win over those of CUDA's own libraries.
    runtime = ctypes.CDLL(_built("runtime.cpp", "-Wl,-soname,libcuda.so.1"), ctypes.RTLD_GLOBAL)
    os.environ |= {INHERITED: "1", "USE_HUB_KERNELS": "0"}
    from tests.support.card.simulator import Card

    return Card(runtime, ctypes.CDLL(kernels))


def inherited():
    """The card, if this process or its parent has one, and otherwise None."""
    return plug_in() if INHERITED in os.environ else None
