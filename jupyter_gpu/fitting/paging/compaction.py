"""Closes the gaps in CUDA's allocator, where the host has no room for more pages.

The allocator returns a segment to the driver only once all its blocks are free. After some paging,
many segments hold one small storage each. Such a storage goes to the host for a moment, and comes
back into a gap of another segment.
"""

from __future__ import annotations

from contextlib import suppress

import torch

from jupyter_gpu.fitting.paging.store import Page, Store
from jupyter_gpu.fitting.utils import cards, host
from jupyter_gpu.fitting.utils.logs import log

_SEGMENT = 20 << 20  # the most that the allocator adds to a request, when it takes a new segment


def compact(store: Store, card: torch.device, size: int) -> bool:
    """Tries to make room for one block of that size. Returns whether any segment has come free."""
    if card.type != "cuda":
        return False
    limit, counters = cards.limit_and_counters(card)
    if counters["inactive_split_bytes"]["all"]["current"] < size:
        return False
    torch.cuda.empty_cache()
    before = torch.cuda.memory_reserved(card)
    for pages in _emptiest_first(store, card):
        if limit - torch.cuda.memory_reserved(card) >= size + _SEGMENT:
            break
        with host.using_the_reserve():
            for page in pages:
                store.send_pageable(page)
        torch.cuda.empty_cache()
        with suppress(torch.OutOfMemoryError):  # then they wait on the host like any other
            for page in pages:
                store.fetch(page)
    freed = before - torch.cuda.memory_reserved(card)
    log.debug("Closing the allocator's gaps has freed %d bytes", freed)
    return freed > 0


def _emptiest_first(store: Store, card: torch.device) -> list[list[Page]]:
    """The pages of each segment that is at most half full, and holds nothing that has to stay."""
    by_address = {
        storage.data_ptr(): page
        for page in store.movable(card)
        if (storage := page.storage()) is not None
    }
    found = []
    for segment in torch.cuda.memory_snapshot():
        used = [block["address"] for block in segment["blocks"] if block["state"] != "inactive"]
        share = segment["active_size"] / segment["total_size"]
        if used and share <= 0.5 and all(address in by_address for address in used):
            found.append((share, [by_address[address] for address in used]))
    return [pages for _, pages in sorted(found, key=lambda each: each[0])]
