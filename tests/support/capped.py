"""Devices whose tensor memory can be capped to the byte, so that small jobs really run out."""

from __future__ import annotations

import ctypes
import hashlib
import os
import subprocess
import tempfile
from pathlib import Path

import torch
from torch.utils.checkpoint import checkpoint

from tests.support import card

_UNLIMITED = 2**63 - 1


def _build(name: str, *flags: str) -> Path:
    source, root = Path(__file__).with_name(name), Path(torch.__file__).parent
    key = hashlib.sha256(source.read_bytes() + f"{root}{torch.__version__}".encode()).hexdigest()
    library = Path(tempfile.gettempdir()) / f"capped-allocator-{key[:16]}.so"
    if not library.exists():
        partial = library.with_suffix(f".{os.getpid()}")
        abi = int(torch.compiled_with_cxx11_abi())
        subprocess.run(
            ["g++", "-std=c++20", "-O2", "-shared", "-fPIC", f"-D_GLIBCXX_USE_CXX11_ABI={abi}",
             f"-I{root}/include", str(source), f"-L{root}/lib", *flags, "-lc10",
             f"-Wl,-rpath,{root}/lib", "-o", str(partial)],
            check=True,
        )  # fmt: skip
        partial.replace(library)
    return library


class CappedCpu:
    """Counts every tensor byte that PyTorch allocates after this object is made."""

    name = "cpu"

    def __init__(self) -> None:
        self._lib = ctypes.CDLL(str(_build("capped_allocator.cpp")))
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


class CudaCounters:
    """torch's own, under the names that `CappedCpu` has."""

    def reset_peak(self) -> None:
        torch.cuda.reset_peak_memory_stats()

    def live(self) -> int:
        return torch.cuda.memory_allocated()

    def peak(self) -> int:
        return torch.cuda.max_memory_allocated()


class CappedGpu(CudaCounters):
    """A real GPU. Making this does not start CUDA, so a process may still fork. `start` does."""

    name = "cuda"

    def __init__(self) -> None:
        includes = (f"-I{folder}" for folder in card.headers())
        self._lib = ctypes.CDLL(str(_build("capped_cuda.cpp", *includes, "-lc10_cuda")))
        self._lib.capped_set_capacity.argtypes = [ctypes.c_int64]
        self._lib.capped_failures.restype = ctypes.c_int64
        self._capacity: int | None = None

    def start(self) -> None:
        """Also has cuBLAS take its workspaces, which would dwarf what a small job needs."""
        layer = torch.nn.Linear(8, 8, device="cuda")
        x = torch.ones(8, 8, device="cuda", requires_grad=True)
        # The checkpoint runs the layer's forward on the backward's thread too.
        checkpoint(layer, x, use_reentrant=True).sum().backward()
        self._lib.capped_install()
        real = torch.cuda.mem_get_info

        def mem_get_info(device=None):
            if self._capacity is None:
                return real(device)
            return max(0, self._capacity - torch.cuda.memory_reserved(device)), self._capacity

        torch.cuda.mem_get_info = mem_get_info

    def cap(self, capacity: int | None) -> None:
        self._capacity = capacity
        self._lib.capped_set_capacity(_UNLIMITED if capacity is None else capacity)

    def failures(self) -> int:
        return self._lib.capped_failures()
