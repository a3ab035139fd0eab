"""Counts the bytes of storages for as long as they live, on any device."""

from __future__ import annotations

import weakref
from typing import Any

import torch


class LiveBytes:
    """Unlike the CUDA allocator's counters, it sees only what it is shown, and resets nothing."""

    def __init__(self) -> None:
        self.now = self.peak = 0
        self._storages: dict[int, weakref.ref[Any]] = {}

    def add(self, storage: torch.UntypedStorage) -> None:
        """A storage that is counted already is passed over."""
        key, size = id(storage), storage.nbytes()
        if key in self._storages:
            return

        def release(_: object) -> None:
            self.now -= size
            del self._storages[key]

        # torch keeps a storage's Python object alive for as long as any tensor uses the storage.
        self._storages[key] = weakref.ref(storage, release)
        self.now += size
        self.peak = max(self.peak, self.now)
