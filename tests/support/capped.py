"""A CPU whose tensor memory can be capped, so that out-of-memory errors are real without a GPU."""

from __future__ import annotations

import ctypes
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

import torch

_SOURCE = Path(__file__).with_name("capped_allocator.cpp")
_UNLIMITED = 2**62


def _build() -> Path:
    root = Path(torch.__file__).parent
    key = hashlib.sha256(_SOURCE.read_bytes() + f"{root}{torch.__version__}".encode()).hexdigest()
    library = Path(tempfile.gettempdir()) / f"capped-allocator-{key[:16]}.so"
    if not library.exists():
        partial = library.with_suffix(f".{os.getpid()}")
        abi = int(torch.compiled_with_cxx11_abi())
        subprocess.run(
            ["g++", "-std=c++20", "-O2", "-shared", "-fPIC", f"-D_GLIBCXX_USE_CXX11_ABI={abi}",
             f"-I{root}/include", str(_SOURCE), f"-L{root}/lib", "-lc10",
             f"-Wl,-rpath,{root}/lib", "-o", str(partial)],
            check=True,
        )  # fmt: skip
        partial.replace(library)
    return library


class CappedCpu:
    """Counts every tensor byte that PyTorch allocates after this object is made."""

    name = "cpu"

    def __init__(self) -> None:
        self._lib = ctypes.CDLL(str(_build()))
        self._lib.capped_set_capacity.argtypes = [ctypes.c_int64]
        self._lib.capped_fail_at.argtypes = [ctypes.c_int64]
        for counter in ("live", "peak", "failures", "requests"):
            getattr(self._lib, f"capped_{counter}").restype = ctypes.c_int64
        self._lib.capped_install()

    def cap(self, capacity: int | None) -> None:
        self._lib.capped_set_capacity(_UNLIMITED if capacity is None else capacity)

    def fail_after(self, requests: int | None) -> None:
        """Lets this many more allocations pass and fails the next one, once."""
        self._lib.capped_fail_at(-1 if requests is None else self.requests() + requests)

    def requests(self) -> int:
        return self._lib.capped_requests()

    def reset_peak(self) -> None:
        self._lib.capped_reset_peak()

    def live(self) -> int:
        return self._lib.capped_live()

    def peak(self) -> int:
        return self._lib.capped_peak()

    def failures(self) -> int:
        return self._lib.capped_failures()
