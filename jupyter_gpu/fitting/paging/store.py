"""Keeps the device's storages in the order of their use, and moves them to the host and back."""

from __future__ import annotations

import enum
import functools
import itertools
import os
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from jupyter_gpu.fitting.paging.ahead import Ahead
from jupyter_gpu.fitting.paging.buffers import Storage
from jupyter_gpu.fitting.paging.files import Origin
from jupyter_gpu.fitting.paging.places import Places
from jupyter_gpu.fitting.utils import cards, host, internals
from jupyter_gpu.fitting.utils.errors import mark_unrecoverable

_BLOCK = 512  # CUDA's allocator rounds to this. A storage no larger is never worth moving
_CHOICE = 8  # pages


class Tier(enum.IntEnum):
    """Pages leave in this order."""

    IDLE_WEIGHT = 0  # weights.py explains the tiers of weights
    IDLE_STATE = 1  # an optimizer's, which its running or last step is done with
    DUE_STATE = 2
    BACKED = 3  # a streamed weight that has a copy elsewhere, and so only has to be dropped
    STREAMED = 4
    MADE = 5  # under the mode, so that nobody can have its address
    OLDER = 6
    WEIGHT = 7  # it stays
    FIXED = 8  # never leaves


IN_USE = Tier.BACKED, Tier.STREAMED, Tier.WEIGHT
WEIGHTS = frozenset({Tier.IDLE_WEIGHT, *IN_USE})
STATE = Tier.IDLE_STATE, Tier.DUE_STATE


@dataclass(eq=False, slots=True)
class Page:
    """One storage.

    State              `copy`  `backing`  To leave, it is
    here               None    None       copied out, or compared with its `origin`
    here, and backed   None    its bytes  only dropped. A write makes it the first kind again
    away               data    None
    """

    storage: weakref.ref[Storage]
    key: int
    device: torch.device
    nbytes: int = 0
    size: int = 0  # what the allocator counts for it
    copy: Storage | None = None
    pins: int = 0
    tier: Tier = Tier.FIXED
    was_loaded: bool = False  # from the host and outside a step, so that it may become a weight
    origin: Origin | None = None
    # Of a weight:
    backing: Storage | None = None  # a copy that is still right, while it is on the card
    stays: bool = False  # although others are streamed
    used: int = 0  # by the clock in weights.py
    missed: tuple[int, int] = (0, 0)  # the last two times that it had to be fetched


class Whereabouts(NamedTuple):
    """The bytes that are away, by the name of their place."""

    weights_in_use: Counter[str]
    idle_weights: Counter[str]
    others: Counter[str]


class Store:
    """The pages. Its callers hold the pager's lock, with all modes off."""

    def __init__(self) -> None:
        self.pages: dict[int, Page] = {}  # by the storage's id
        self.away: OrderedDict[int, Page] = OrderedDict()
        self.held: Counter[torch.device] = Counter()  # bytes of all pages, here or away
        self.gone: Counter[torch.device] = Counter()
        self.older: Counter[torch.device] = Counter()  # bytes that were there before their pages
        self.sent = 0  # bytes other than weights, since the start
        self.streamed = 0  # bytes of weights that have been fetched
        self.on_put_away: Callable[[int], None] = lambda _: None  # as a weight first leaves
        self.has_sent = False  # anything at all
        self.weights_gone: Counter[torch.device] = Counter()
        self.streaming: set[torch.device] = set()  # the cards that are too small for their weights
        self.has_weights = False
        self.host_is_full = False
        self.places = Places()
        self.buffers = self.places.buffers
        self.ahead = Ahead(self.buffers)
        self._streams: dict[torch.device, int] = {}  # the one that each card's copies are queued on
        self._many_streams = False  # then one stream's order is not enough
        self._queues: list[OrderedDict[int, Page]] = [OrderedDict() for _ in Tier]
        # A storage may die at any line, so its page is dropped later. The keys are what counts.
        self._dead: dict[int, object] = {}

    def resident(self, device: torch.device) -> int:
        return self.held[device] - self.gone[device] + self.ahead.held[device]

    def sweep(self) -> None:
        while self._dead:
            page = self.pages.get(self._dead.popitem()[0])
            if page and page.storage() is None:
                self._drop(page)

    def _drop(self, page: Page) -> None:
        self._arrived(page)
        self._queues[page.tier].pop(page.key, None)
        self.held[page.device] -= page.size
        page.backing = None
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
        page = Page(
            weakref.ref(storage, functools.partial(dead.__setitem__, key)), key, storage.device
        )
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
        if page.copy is None:
            self._queues[tier][page.key] = page
        else:
            self.away.move_to_end(page.key)  # so that order is one of use too
            self.weights_gone[page.device] += page.size * (
                (tier in WEIGHTS) - (page.tier in WEIGHTS)
            )
        page.tier = tier
        self.has_weights |= tier in WEIGHTS

    def fix(self, page: Page) -> None:
        """It leaves no more, once it is here."""
        if page.tier is not Tier.FIXED:
            page.backing = None
            self.place(page, Tier.FIXED)

    def whereabouts(self) -> Whereabouts:
        self.sweep()
        found = Whereabouts(Counter(), Counter(), Counter())
        for page in self.away.values():
            assert page.copy is not None
            sizes = found.idle_weights if page.tier is Tier.IDLE_WEIGHT else found.others
            sizes = found.weights_in_use if page.tier in IN_USE else sizes
            sizes[self.places.name_of(page.copy)] += page.nbytes
        return found

    def tier_in_use(self, weight: Page) -> Tier:
        if weight.stays or weight.device not in self.streaming:
            return Tier.WEIGHT
        return Tier.STREAMED if weight.backing is None else Tier.BACKED

    def forget_backing(self, page: Page) -> None:
        """Before it may be written to."""
        page.backing = None
        if page.tier is Tier.BACKED:
            self.place(page, Tier.STREAMED)

    def has_weights_to_spare(self) -> bool:
        return any(self._queues[tier] for tier in (Tier.IDLE_WEIGHT, Tier.BACKED, Tier.STREAMED))

    def coldest(self, tier: Tier) -> Page | None:
        return next(iter(self._queues[tier].values()), None)

    def movable(
        self, device: torch.device, last: Tier = Tier.OLDER, first: Tier = Tier.IDLE_WEIGHT
    ) -> Iterator[Page]:
        """In the order in which they would leave."""
        for tier in range(first, last + 1):
            pages = self._queues[tier].values()
            in_order = reversed(pages) if tier in IN_USE else pages
            yield from (page for page in in_order if page.device == device and not page.pins)

    def evict(
        self,
        device: torch.device,
        size: float,
        last: Tier = Tier.OLDER,
        first: Tier = Tier.IDLE_WEIGHT,
    ) -> int:
        """Sends the coldest pages away until `size` bytes have come free. Returns how many did."""
        freed = 0
        self.host_is_full = False
        while freed < size:
            page = self._victim(self.movable(device, last, first), size - freed)
            if (
                (page is None or page.tier >= Tier.MADE)
                and last >= Tier.MADE
                and self.ahead.arriving
            ):
                freed += self.ahead.drop_all()
            elif page is None:
                break
            elif (storage := page.storage()) is None or not _can_shrink(storage, page):
                self.place(page, Tier.FIXED)
            elif self._send(page, storage, pinned=True):
                freed += page.size
            else:
                self.host_is_full = True
                if page.tier >= Tier.MADE:
                    break
                first = Tier(page.tier + 1)  # weights have other places
        return freed

    def _victim(self, pages: Iterator[Page], wanted: float) -> Page | None:
        """The coldest page, or if that is more than enough, the smallest near it that will do."""
        cold = list(itertools.islice(pages, _CHOICE))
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
        """False if no place has room. Without `pinned`, it is to end as a plain host tensor."""
        places, is_there = self.places, False
        if page.backing is not None and not places.files.has_changed(page.backing):
            self.left(page, page.backing)
            return True
        self.follow_stream(page.device)
        if page.tier in WEIGHTS or (page.origin and pinned):
            buffer = places.on_an_idle_card(page.nbytes, page.device)
            if buffer is None and page.origin:
                buffer = places.files.same_bytes(page.origin, storage)
                is_there = buffer is not None
                page.origin = page.origin if is_there else None
            if buffer is None:
                buffer = places.for_a_weight(page.nbytes, page.device)
            has_left_before = any(page.missed)
            if buffer is not None and not has_left_before:
                self.on_put_away(page.nbytes)
        else:
            buffer = places.for_any_page(page.nbytes, page.device, pinned)
            if buffer is None and page.was_loaded:
                buffer = places.scratch.take(page.nbytes)
        if buffer is None:
            return False
        if not is_there:
            self._copy(buffer, storage, page)
        self.left(page, buffer)
        return True

    def left(self, page: Page, buffer: Storage) -> None:
        """From now on its data is in the buffer."""
        self.away[page.key] = page
        page.copy, page.backing, self.has_sent = buffer, None, True
        self._queues[page.tier].pop(page.key, None)
        self.gone[page.device] += page.size
        if page.tier in WEIGHTS:
            self.weights_gone[page.device] += page.size
        else:
            self.sent += page.nbytes
        if (storage := page.storage()) is not None:
            if storage.nbytes():
                storage.resize_(0)
            self.bar_reads(storage)

    def fetch(self, page: Page) -> None:
        """May run out of memory, and the page is then still away."""
        storage, copy = page.storage(), page.copy
        if storage is not None and copy is not None:
            self.places.files.check(copy)
            early = self.ahead.take(page.key)
            source = copy if early is None else internals.storage_of(early)
            if early is None or storage.nbytes() or not internals.hand_over(storage, source):
                self.grow(storage, page.nbytes)
                self._copy(storage, source, page)
        self._arrived(page)
        if page.tier in IN_USE:
            self.streamed += page.nbytes
            page.backing = copy if page.device in self.streaming and not page.stays else None
            page.tier = self.tier_in_use(page)
        self.place(page, page.tier)

    def need_of(self, page: Page) -> int:
        """The room that it takes to fetch it."""
        return 0 if internals.CAN_HAND_OVER and page.key in self.ahead.arriving else page.size

    def fetch_ahead(self, page: Page) -> None:
        copy = page.copy
        is_plain = not (self._many_streams or cards.is_capturing())
        if (
            is_plain
            and copy is not None
            and copy.device.type == "cpu"
            and page.device.type == "cuda"
        ):
            self.places.files.check(copy)
            self.ahead.start(page.key, copy, page.device)

    def leave_file(self, status: os.stat_result) -> None:
        """Before that file is overwritten."""
        files = self.places.files
        for page in list(self.pages.values()):
            if page.backing is not None and files.is_in(page.backing, status):
                self.forget_backing(page)
            if page.copy is not None and files.is_in(page.copy, status):
                files.check(page.copy)
                if (other := self.places.for_a_weight(page.nbytes, None)) is None:
                    reason = "the weights that are read from that file have no other place."
                    raise mark_unrecoverable(None, f"{reason} Save to another folder.")
                page.copy = other.copy_(page.copy)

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
            self.ahead.take(page.key)
            self.gone[page.device] -= page.size
            self.weights_gone[page.device] -= page.size * (page.tier in WEIGHTS)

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
            self.ahead.drop_all()
            self.wait()

    def bar_reads(self, storage: Storage) -> None:
        """Not with many streams or cards: autograd takes the address of a gradient that crosses."""
        if not self._many_streams and len(self._streams) < 2:
            internals.bar_reads(storage)

    def wait_if_many_streams(self) -> None:
        if self._many_streams:
            self.wait()

    def on_host(self, tensor: Tensor) -> Tensor | None:
        """The tensor as a view of its page's copy, if it is away. `wait` before using that."""
        page = self.find(internals.storage_of(tensor))
        if page is None or page.copy is None:
            return None
        self.places.files.check(page.copy)
        self.ahead.take(page.key)  # the view may be written to
        return internals.alias(page.copy, tensor)

    def wait(self) -> None:
        for device in self.held:
            if device.type == "cuda":
                torch.cuda.synchronize(device)


def _can_shrink(storage: Storage, page: Page) -> bool:
    """Not if NumPy or another process shares it, or somebody else has resized it."""
    shared = page.device.type == "cpu" and storage.is_shared()
    return storage.resizable() and storage.nbytes() == page.nbytes and not shared
