"""Makes a CUDA card, real or simulated, run out of memory."""

from __future__ import annotations

import gc
from contextlib import contextmanager

import torch

MIB = 2**20


def leave(size, card=0):
    """Through the allocator's limit, so that others can use the card meanwhile."""
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved(card) + size
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info(card)[1], card)


@contextmanager
def room(size, card=0):
    gc.collect()
    leave(size, card)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0, card)


@contextmanager
def filled_but_for(size):
    """Takes the rest of the card, so that cudaMalloc itself fails."""
    gc.collect()
    torch.cuda.empty_cache()
    ballast = torch.empty(
        torch.cuda.mem_get_info()[0] - int(size), dtype=torch.uint8, device="cuda"
    )
    try:
        yield
    finally:
        del ballast
        torch.cuda.empty_cache()


def peak_of(run, card=0):
    """Less what stays, which includes the workspaces that cuBLAS takes on first use."""
    gc.collect()
    torch.cuda.reset_peak_memory_stats(card)
    run()
    return torch.cuda.max_memory_allocated(card) - torch.cuda.memory_allocated(card)
