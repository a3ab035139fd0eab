"""What CUDA and its allocator say about a card's memory."""

from __future__ import annotations

import math
import os
from typing import Any

import torch

from jupyter_gpu.fitting.utils import errors, internals

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every card

# For each card whose limit leaves headroom: the fraction that it had, and the one that it has.
_lowered: dict[int, tuple[float, float]] = {}


def fraction(card: torch.device | int) -> float:
    """With `backend:cudaMallocAsync`, torch gives a huge number until a limit has been set."""
    return min(1.0, float(torch.cuda.get_per_process_memory_fraction(card)))


def limit_and_counters(card: torch.device) -> tuple[int, Any]:
    """The most that this process could reserve on the card now, and its allocator's counters."""
    free, total = torch.cuda.mem_get_info(card)
    counters = torch.cuda.memory_stats_as_nested_dict(card)
    reachable = free + counters["reserved_bytes"]["all"]["current"]
    return min(reachable, int(fraction(card) * total)), counters


def leave_unreserved(card: torch.device, size: int) -> bool:
    """Has the allocator leave that much of the card alone. False if its limit does so already."""
    free, total = torch.cuda.mem_get_info(card)
    lower = (free + torch.cuda.memory_reserved(card) - size) / total
    if not 0 < lower < fraction(card):
        return False
    _lowered[card.index] = fraction(card), lower
    torch.cuda.set_per_process_memory_fraction(lower, card)
    return True


def lift_headroom(card: torch.device) -> bool:
    """Takes `leave_unreserved` back, unless the cell has set a limit of its own since."""
    before, lower = _lowered.get(card.index, (None, 0.0))
    is_ours = before is not None and math.isclose(fraction(card), lower, rel_tol=1e-6)
    if is_ours:
        torch.cuda.set_per_process_memory_fraction(before, card)
    _lowered.pop(card.index, None)
    return is_ours


def unallocated(card: torch.device) -> int:
    """Free memory and torch's cache, gaps included."""
    limit, counters = limit_and_counters(card)
    return max(0, int(limit - counters["allocated_bytes"]["all"]["current"]))


def allocated(card: torch.device) -> int:
    """As `torch.cuda.memory_allocated`, which would first flatten all the counters."""
    return int(torch.cuda.memory_stats_as_nested_dict(card)["allocated_bytes"]["all"]["current"])


def allocated_on_all() -> int:
    """0 while CUDA has not started."""
    indices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    return sum(allocated(torch.device("cuda", index)) for index in indices)


def empty_cache() -> None:
    if torch.cuda.is_initialized() and errors.device_works():
        torch.cuda.empty_cache()


def are_several() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.device_count() > 1


def is_one_of_several_ranks() -> bool:
    """The other cards are then the other ranks', though those may not have started yet."""
    return os.environ.get("WORLD_SIZE", "1") != "1"


def is_capturing() -> bool:
    """Whether the current stream is recording a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def current() -> torch.device:
    """The CPU, while CUDA has not started."""
    started = torch.cuda.is_initialized()
    return torch.device("cuda", torch.cuda.current_device()) if started else torch.device("cpu")


def pin(address: int, size: int) -> bool:
    """Pins host memory. False if the driver refuses, as WSL2's does beyond about 1 GB."""
    return _succeeded(torch.cuda.cudart().cudaHostRegister(address, size, _PORTABLE))


def unpin(address: int) -> None:
    _succeeded(torch.cuda.cudart().cudaHostUnregister(address))


def _succeeded(status: Any) -> bool:
    if int(status):
        internals.clear_cuda_error()
    return not int(status)
