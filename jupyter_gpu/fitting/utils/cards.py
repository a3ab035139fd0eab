"""What CUDA and its allocator say about a card's memory."""

from __future__ import annotations

from typing import Any

import torch


def fraction(card: torch.device | int) -> float:
    """With `backend:cudaMallocAsync`, torch gives a huge number until a limit has been set."""
    return min(1.0, float(torch.cuda.get_per_process_memory_fraction(card)))


def limit_and_counters(card: torch.device) -> tuple[int, Any]:
    """The most that this process could reserve on the card now, and its allocator's counters."""
    free, total = torch.cuda.mem_get_info(card)
    counters = torch.cuda.memory_stats_as_nested_dict(card)
    reachable = free + counters["reserved_bytes"]["all"]["current"]
    return min(reachable, int(fraction(card) * total)), counters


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


def is_capturing() -> bool:
    """Whether the current stream is recording a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def current() -> torch.device:
    """The CPU, while CUDA has not started."""
    started = torch.cuda.is_initialized()
    return torch.device("cuda", torch.cuda.current_device()) if started else torch.device("cpu")
