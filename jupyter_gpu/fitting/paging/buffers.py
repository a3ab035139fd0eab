"""The host memory that pages wait in.

A page is held once, in a storage of its exact size. So that storage can become a host tensor's, or
be written to a file, without a copy.

Only pinned memory can be copied to while the host goes on. PyTorch's own comes in powers of two,
which would waste up to half of a small host, so blocks are mapped here and registered with CUDA.
"""

from __future__ import annotations

import bisect
import math
import mmap
import weakref
from collections import defaultdict

import numpy as np
import torch

from jupyter_gpu import ram
from jupyter_gpu.fitting.utils import cards, host, internals
from jupyter_gpu.fitting.utils.logs import log

Storage = torch.UntypedStorage

_MOST_WASTED = 1 / 8  # of a page, where it takes a spare block that is larger


class _Block:
    """Whole pages of memory, for the copies of one card, whose stream keeps them in order."""

    def __init__(self, size: int, card: torch.device) -> None:
        # A shared mapping: a fork, as for a DataLoader's worker, copies private pinned memory.
        self.memory = mmap.mmap(-1, size)
        self.address = np.frombuffer(self.memory, np.uint8).ctypes.data
        self.card = card

    def __len__(self) -> int:
        return len(self.memory)


class Buffers:
    """Pinning is slow, so a block is kept for the next step once no storage uses it."""

    def __init__(self) -> None:
        self._pinned: set[_Block] = set()
        self._returned: list[_Block] = []  # unsorted, since a storage may die at any line
        self._spare: dict[torch.device, list[_Block]] = defaultdict(list)  # the smallest first
        self._lent: weakref.WeakSet[Storage] = weakref.WeakSet()
        self._pinned_bytes = 0
        self._lent_bytes = 0
        self._most_lent = 0
        self._ceiling = math.inf  # what the driver has let us pin, once it has refused more

    def take(self, size: int, card: torch.device | None) -> Storage | None:
        """Exactly `size` bytes, pinned for that card if they can be. None if there is no room."""
        try:
            if card is not None and (pinned := self.take_pinned(size, card)) is not None:
                return pinned
            if not host.has_room(size):
                self.release_spare()
                if not host.has_room(size):
                    return None
            return _storage_on(np.empty(size, np.uint8))
        except (MemoryError, OSError):  # a limit that the figures of free memory do not show
            return None

    def take_pinned(self, size: int, card: torch.device) -> Storage | None:
        try:
            block = self._reuse(size, card) or self._pin(size, card)
        except OSError:
            return None
        return self._lend(block, size) if block else None

    def is_pinned(self, storage: Storage) -> bool:
        return storage in self._lent

    def _sort_returned(self) -> None:
        while self._returned:
            block = self._returned.pop()
            if block in self._pinned:
                self._lent_bytes -= len(block)
                bisect.insort(self._spare[block.card], block, key=len)

    def _reuse(self, size: int, card: torch.device) -> _Block | None:
        self._sort_returned()
        spare = self._spare[card]
        index = bisect.bisect_left(spare, size, key=len)
        if index < len(spare) and len(spare[index]) <= _whole_pages(size * (1 + _MOST_WASTED)):
            return spare.pop(index)
        return None

    def _pin(self, size: int, card: torch.device) -> _Block | None:
        size = _whole_pages(size)
        # Where sizes change from step to step, blocks that suit no page any more would pile up.
        if self._pinned_bytes - self._lent_bytes > self._most_lent:
            self.release_spare()
        # The system cannot swap pinned memory, so that takes at most half of what is free.
        pinned_then = self._pinned_bytes + size
        if pinned_then > self._ceiling or not host.has_room(pinned_then + size):
            return None
        block = _Block(size, card)
        self._pinned.add(block)  # first, so that an interrupt cannot leave it pinned for good
        if not cards.pin(block.address, size):
            log.debug("The driver pins no more than %d bytes", self._pinned_bytes)
            self._pinned.remove(block)
            self._ceiling = self._pinned_bytes
            return None
        self._pinned_bytes = pinned_then
        return block

    def _lend(self, block: _Block, size: int) -> Storage:
        array = np.frombuffer(block.memory, np.uint8, count=size)
        weakref.finalize(array, self._returned.append, block).atexit = False
        self._lent_bytes += len(block)
        self._most_lent = max(self._most_lent, self._lent_bytes)
        storage = _storage_on(array)
        self._lent.add(storage)
        return storage

    def release_spare(self) -> None:
        """Returns the blocks that no storage uses to the system."""
        self._sort_returned()
        spare = [block for blocks in self._spare.values() for block in blocks]
        self._spare.clear()
        self._unpin(spare)
        ram.give_back_freed()

    def close(self) -> None:
        """A block that a storage still uses is ordinary memory from now on, and goes with it."""
        self._unpin(list(self._pinned))
        self._returned.clear()
        self._lent.clear()
        self._spare.clear()
        self._lent_bytes = 0

    def _unpin(self, blocks: list[_Block]) -> None:
        for card in {block.card for block in blocks}:
            torch.cuda.synchronize(card)  # a copy from one of them may still be queued
        for block in blocks:
            cards.unpin(block.address)
            self._pinned.discard(block)
            self._pinned_bytes -= len(block)


def _whole_pages(size: float) -> int:
    return math.ceil(size / mmap.PAGESIZE) * mmap.PAGESIZE


def _storage_on(array: np.ndarray) -> Storage:
    return internals.storage_of(torch.from_numpy(array))
