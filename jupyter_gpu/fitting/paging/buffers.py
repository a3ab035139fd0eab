"""The host memory that pages wait in."""

from __future__ import annotations

from collections import defaultdict

import torch

from jupyter_gpu.fitting.utils import host, internals

Storage = torch.UntypedStorage


class Buffers:
    """Pinned memory is slow to get, so it is kept for the next step.

    PyTorch hands it out in powers of two, and the system cannot swap it. So it takes at most half
    of what is free, and pageable memory of the exact size takes over from there.
    """

    def __init__(self) -> None:
        self._spare: dict[int, list[Storage]] = defaultdict(list)
        self._pinned: dict[int, int] = {}  # sizes, by the storage's id

    def take(self, size: int, pinned: bool) -> Storage | None:
        """At least `size` bytes, or None if the host has no room."""
        rounded = 1 << (size - 1).bit_length()
        if pinned and self._spare[rounded]:
            return self._spare[rounded].pop()
        if pinned and host.has_room(sum(self._pinned.values()) + 2 * rounded):
            made = torch.empty(rounded, dtype=torch.uint8, device="cpu", pin_memory=True)
            self._pinned[id(storage := internals.storage_of(made))] = rounded
            return storage
        if not host.has_room(size):
            self.release()
        if not host.has_room(size):
            return None
        return internals.storage_of(host.empty((size,), torch.uint8))

    def give_back(self, buffer: Storage) -> None:
        """A copy from it may still be queued, and so will the next one into it be."""
        if id(buffer) in self._pinned:
            self._spare[buffer.nbytes()].append(buffer)

    def forget(self, buffer: Storage) -> None:
        """It belongs to a tensor from now on."""
        self._pinned.pop(id(buffer), None)

    def release(self) -> None:
        """Returns the spare buffers to the system."""
        spare = [id(buffer) for buffers in self._spare.values() for buffer in buffers]
        self._spare.clear()
        for key in spare:
            self._pinned.pop(key, None)
        if spare:
            internals.empty_pinned_cache()
