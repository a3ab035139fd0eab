"""Memory for the driver, which takes its own outside PyTorch's allocator.

CUDA loads each kernel at its first use, and the backward's thread makes a cuBLAS handle of its own.
Paging frees memory only into PyTorch's cache, and goes on with a full card. So the first backward
and the first optimizer step would find the driver with nothing.
"""

from __future__ import annotations

from contextlib import AbstractContextManager
from typing import Any

import torch

from jupyter_gpu.fitting.paging.store import Store, Tier
from jupyter_gpu.fitting.utils import cards
from jupyter_gpu.fitting.utils.logs import log

_SHARE = 1 / 50  # of the card
_SHARE_OF_STEP = 1 / 8  # of what the step has made, where other tensors take most of the card
_LEAST = 1 << 22  # the allocator works in segments of 2 MiB, so less cannot be set aside
_MOST = 1 << 28
_MOST_FAILURES = 6  # of one operator. Each asks for twice the room of the one before


class Headroom:
    """Lowers the allocator's limit from the first OOM until an optimizer step has ended."""

    def __init__(self, store: Store, lock: AbstractContextManager[Any]) -> None:
        self._store = store
        self._lock = lock
        self._has_ended = False
        self._cards: set[torch.device] = set()

    def keep(self, device: torch.device) -> None:
        """After an OOM in the allocator."""
        if device.type != "cuda" or self._has_ended or device in self._cards:
            return
        self._cards.add(device)
        size = self._size_for(device)
        if size >= _LEAST and cards.leave_unreserved(device, size):
            self._free(device, size, Tier.MADE)

    def give_up(self) -> bool:
        """Ends it. Returns whether the allocator may have more now."""
        self._has_ended = True
        lifted = [cards.lift_headroom(card) for card in self._cards]
        return any(lifted)

    def make_way(self, device: torch.device, failures: int) -> bool:
        """After the driver's own OOM. Returns whether it has more than it had."""
        if device.type != "cuda" or failures > _MOST_FAILURES:
            return False
        before = _free_for_the_driver(device)
        size = before + max(self._size_for(device), _LEAST) * 2 ** (failures - 1)
        log.debug("The driver ran out of memory, so it is left %d bytes", size)
        self._free(device, size, Tier.OLDER)
        return _free_for_the_driver(device) > before

    def _size_for(self, card: torch.device) -> int:
        with self._lock:
            made = sum(page.size for page in self._store.movable(card, Tier.MADE))
        return int(min(_SHARE * torch.cuda.mem_get_info(card)[1], _SHARE_OF_STEP * made, _MOST))

    def _free(self, card: torch.device, size: int, last: Tier) -> None:
        """A segment goes back to the driver only once all the storages in it have left."""
        with self._lock:
            torch.cuda.empty_cache()
            while _free_for_the_driver(card) < size and self._store.evict(card, size, last):
                torch.cuda.empty_cache()


def _free_for_the_driver(card: torch.device) -> int:
    return torch.cuda.mem_get_info(card)[0]
