"""Keeps the device's storages in the order of their use, and moves them to the host and back."""

from __future__ import annotations

import enum
import itertools
import weakref
from collections import Counter, OrderedDict
from collections.abc import Iterator

import torch
from torch import Tensor

from jupyter_gpu.fitting.paging.buffers import Buffers, Storage
from jupyter_gpu.fitting.utils import cards, host, internals

_BLOCK = 512  # CUDA's allocator rounds to this. A storage no larger is never worth moving
_CHOICE = 8  # pages


class Tier(enum.IntEnum):
    """Pages leave in this order."""

    IDLE_STATE = 0  # an optimizer's, which its running or last step is done with
    DUE_STATE = 1
    MADE = 2  # under the mode, so that nobody can have its address
    OLDER = 3
    FIXED = 4  # never leaves


class Page:
    """One storage. It is away while it has a `copy`."""

    __slots__ = ("copy", "device", "key", "nbytes", "pins", "size", "storage", "tier")

    def __init__(self, storage: weakref.ref[Storage], key: int, device: torch.device) -> None:
        self.storage, self.key, self.device = storage, key, device
        self.nbytes = self.size = 0  # its length, and what the allocator counts for it
        self.copy: Storage | None = None
        self.pins = 0
        self.tier = Tier.FIXED


class Store:
    """The pages. Its callers hold the pager's lock, with all modes off."""

    def __init__(self) -> None:
        self.pages: dict[int, Page] = {}  # by the storage's id
        self.away: dict[int, Page] = {}
        self.held: Counter[torch.device] = Counter()  # bytes of all pages, here or away
        self.gone: Counter[torch.device] = Counter()
        self.older: Counter[torch.device] = Counter()  # bytes that were there before their pages
        self.sent = 0  # bytes, since the start
        self.host_is_full = False
        self.buffers = Buffers()
        self._streams: dict[torch.device, int] = {}  # the one that each card's copies are queued on
        self._many_streams = False  # then one stream's order is not enough
        self._queues: list[OrderedDict[int, Page]] = [OrderedDict() for _ in Tier]
        self._dead: list[int] = []  # a storage may die at any line, so its page is dropped later

    def resident(self, device: torch.device) -> int:
        return self.held[device] - self.gone[device]

    def sweep(self) -> None:
        while self._dead:
            page = self.pages.get(self._dead.pop())
            if page and page.storage() is None:
                self._drop(page)

    def _drop(self, page: Page) -> None:
        self._arrived(page)
        self._queues[page.tier].pop(page.key, None)
        self.held[page.device] -= page.size
        self.pages.pop(page.key, None)

    def discard(self, page: Page) -> bool:
        """Gives up its data, here or away. False if somebody may be using that."""
        storage = page.storage()
        if (
            storage is None
            or page.pins
            or not (page.copy is not None or _can_shrink(storage, page))
        ):
            return False
        if storage.nbytes():
            storage.resize_(0)
        self.bar_reads(storage)
        self._drop(page)
        return True

    def find(self, storage: Storage) -> Page | None:
        page = self.pages.get(id(storage))
        return page if page and page.storage() is storage else None

    def add(self, storage: Storage, tier: Tier, made: bool) -> Page:
        key, dead = id(storage), self._dead
        if stale := self.pages.get(key):
            self._drop(stale)
        page = Page(weakref.ref(storage, lambda _: dead.append(key)), key, storage.device)
        self.pages[key] = page
        # NumPy's memory is not the allocator's, which gains nothing when that is freed.
        is_ours = storage.resizable() or page.device.type != "cpu"
        self.measure(page, storage.nbytes() if is_ours else 0)
        if not made:
            self.older[page.device] += page.size
        self.place(page, tier if page.nbytes > _BLOCK else Tier.FIXED)
        return page

    def adopt(self, storage: Storage, nbytes: int, copy: Storage | None) -> None:
        """Makes a page for a storage that was empty. With a `copy`, it is away from the start."""
        page = self.add(storage, Tier.MADE, made=True)
        self.measure(page, nbytes)
        if copy is not None:
            self.left(page, copy)
        self.place(page, Tier.MADE if nbytes > _BLOCK or copy is not None else Tier.FIXED)

    def measure(self, page: Page, nbytes: int) -> None:
        size = -(-nbytes // _BLOCK) * _BLOCK if page.device.type == "cuda" else nbytes
        self.held[page.device] += size - page.size
        page.nbytes, page.size = nbytes, size

    def place(self, page: Page, tier: Tier) -> None:
        """At the warm end of that tier."""
        self._queues[page.tier].pop(page.key, None)
        page.tier = tier
        if page.copy is None:
            self._queues[tier][page.key] = page

    def movable(self, device: torch.device, last: Tier = Tier.OLDER) -> Iterator[Page]:
        for queue in self._queues[: last + 1]:
            yield from (page for page in queue.values() if page.device == device and not page.pins)

    def evict(self, device: torch.device, size: float, last: Tier = Tier.OLDER) -> int:
        """Sends the coldest pages away until `size` bytes have come free. Returns how many did."""
        freed = 0
        self.host_is_full = False
        while freed < size and (page := self._victim(device, last, size - freed)):
            storage = page.storage()
            if storage is None or not _can_shrink(storage, page):
                self.place(page, Tier.FIXED)
            elif self._send(page, storage, pinned=True):
                freed += page.size
            else:
                self.host_is_full = True
                break
        return freed

    def _victim(self, device: torch.device, last: Tier, wanted: float) -> Page | None:
        """The coldest page, or if that is more than enough, the smallest near it that will do."""
        cold = list(itertools.islice(self.movable(device, last), _CHOICE))
        if not cold or cold[0].size <= wanted:
            return cold[0] if cold else None
        enough = (page for page in cold if page.size >= wanted and page.tier is cold[0].tier)
        return min(enough, key=lambda page: page.size)

    def send_pageable(self, page: Page) -> None:
        """For a copy that is made only once. The page stays if the host has no room."""
        storage = page.storage()
        if storage is not None and page.copy is None and _can_shrink(storage, page):
            self._send(page, storage, pinned=False)

    def _send(self, page: Page, storage: Storage, pinned: bool) -> bool:
        card = page.device if pinned and page.device.type == "cuda" else None
        buffer = self.buffers.take(page.nbytes, card)
        if buffer is None:
            return False
        self._copy(buffer, storage, page)
        self.left(page, buffer)
        return True

    def left(self, page: Page, buffer: Storage) -> None:
        """From now on its data is in the buffer."""
        self.away[page.key] = page
        page.copy = buffer
        self._queues[page.tier].pop(page.key, None)
        self.gone[page.device] += page.size
        self.sent += page.nbytes
        if (storage := page.storage()) is not None:
            if storage.nbytes():
                storage.resize_(0)
            self.bar_reads(storage)

    def fetch(self, page: Page) -> None:
        """May run out of memory, and the page is then still away."""
        storage = page.storage()
        if storage is not None and page.copy is not None:
            self.grow(storage, page.nbytes)
            self._copy(storage, page.copy, page)
        self._arrived(page)
        self.place(page, page.tier)

    def grow(self, storage: Storage, nbytes: int) -> None:
        """Gives an empty storage its memory. May run out of that."""
        is_empty = storage.nbytes() != nbytes  # or else an interrupt has come after this, last time
        if is_empty:
            # Asked for as a tensor's memory is, so that any limit on those holds here too.
            torch.empty(nbytes, dtype=torch.uint8, device=storage.device)
        internals.allow_reads(storage)
        if is_empty:
            storage.resize_(nbytes)

    def _arrived(self, page: Page) -> None:
        buffer, page.copy = page.copy, None
        self.away.pop(page.key, None)
        if buffer is not None:
            self.gone[page.device] -= page.size

    def _copy(self, target: Storage, source: Storage, page: Page) -> None:
        self.follow_stream(page.device)
        queued = page.device.type == "cuda" and not self._many_streams
        if page.device.type == "cuda" and not queued:
            torch.cuda.synchronize(page.device)
        to, values = (host.as_bytes(each, each.device)[: page.nbytes] for each in (target, source))
        to.copy_(values, non_blocking=queued)

    def is_following(self, device: torch.device) -> bool:
        """Whether `follow_stream` would have nothing to do."""
        if self._many_streams or device.index is None:
            return True
        return self._streams.get(device) == internals.current_stream(device)

    def follow_stream(self, device: torch.device) -> None:
        """Before a copy, before any operator once there has been one, and as one is recorded."""
        if device.type != "cuda" or self._many_streams or cards.is_capturing():
            return
        stream = internals.current_stream(device)
        if device not in self._streams:
            torch.cuda.synchronize(device)  # a batch may still be on its way, on a side stream
            self._streams[device] = stream
        elif stream != self._streams[device]:
            self._many_streams = True
            self.wait()

    def bar_reads(self, storage: Storage) -> None:
        """Not with many streams or cards: autograd takes the address of a gradient that crosses."""
        if not self._many_streams and len(self._streams) < 2:
            internals.bar_reads(storage)

    def wait_if_many_streams(self) -> None:
        if self._many_streams:
            self.wait()

    def on_host(self, tensor: Tensor) -> Tensor | None:
        """The tensor as a view of its page's copy, if it is away. `wait` before reading that."""
        page = self.find(internals.storage_of(tensor))
        return None if page is None or page.copy is None else internals.alias(page.copy, tensor)

    def wait(self) -> None:
        for device in self.held:
            if device.type == "cuda":
                torch.cuda.synchronize(device)


def _can_shrink(storage: Storage, page: Page) -> bool:
    """Not if NumPy or another process shares it, or somebody else has resized it."""
    shared = page.device.type == "cpu" and storage.is_shared()
    return storage.resizable() and storage.nbytes() == page.nbytes and not shared
