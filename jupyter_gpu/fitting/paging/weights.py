"""Which weights leave the card, and which one is needed next.

    idle        of no model that this cell has called. They leave before anything else
    in use      they stay, if they fit the card at all
    streamed    in use, and too many for the card. They leave before activations

A step goes through its weights in a cycle, in which the one that was used longest ago is needed
soonest. So of streamed weights the *latest* used leaves, and only the shortfall moves. Those that
have a copy already leave first, so the same few are streamed in every step.
"""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Iterable, Iterator

import torch

from jupyter_gpu.fitting.paging.room import Room
from jupyter_gpu.fitting.paging.store import IN_USE, Page, Store, Tier

_FITTING = 0.95  # of the card. Weights that take more leave no room for a step
_OUTSIZE = 10  # times the median weight
_FOR_OUTSIZE = 0.6  # of the card, at most
_LOOKED_AHEAD = 16  # uses
_MOST_LINKS = 1 << 16


class Weights:
    """Its callers hold the pager's lock."""

    def __init__(self, store: Store, room: Room) -> None:
        self._store = store
        self._room = room
        self._clock = itertools.count(1)
        self._forced: set[torch.device] = set()
        # What has followed each two weights. One alone is followed by another in the backward.
        self._links: dict[tuple[int, int], int] = {}
        self._latest = 0, 0

    def use(self, pages: Iterable[Page]) -> None:
        """For weights that an operator or a model is about to use."""
        woken = set()
        for page in pages:
            if page.tier is Tier.IDLE_WEIGHT:
                woken.add(page.device)
            page.used = next(self._clock)
            self._store.place(page, self._store.tier_in_use(page))
        for device in woken:
            self.review(device)

    def read(self, page: Page) -> None:
        """As `use`, for an operator."""
        if page.key != self._latest[1]:
            if len(self._links) > _MOST_LINKS:
                self._links.clear()
            self._links[self._latest] = page.key
            self._latest = self._latest[1], page.key
        if page.copy is not None:
            # What has not been used through two whole cycles of this one is no part of them.
            self._retire(page.device, before=page.missed[0])
            page.missed = page.missed[1], next(self._clock)
        self.use([page])

    def upcoming(self) -> Iterator[Page]:
        """The weights that came next when the last two were used before."""
        link = self._latest
        for _ in range(_LOOKED_AHEAD):
            if (page := self._store.pages.get(self._links.get(link, 0))) is None:
                return
            yield page
            link = link[1], page.key

    def _retire(self, device: torch.device, before: float) -> None:
        store = self._store
        resident = (store.coldest(tier) for tier in IN_USE)
        if any(page and page.device == device and page.used < before for page in resident):
            for page in self._on(device, IN_USE):
                if page.used < before:
                    store.place(page, Tier.IDLE_WEIGHT)
            self.review(device)

    def retire_all(self) -> None:
        """Between cells."""
        for page in sorted(self._on(None, IN_USE), key=lambda page: page.used):
            self._store.place(page, Tier.IDLE_WEIGHT)
            page.missed = 0, 0
        self._forced.clear()

    def review(self, device: torch.device) -> None:
        """Decides whether the weights in use on that card are streamed."""
        store = self._store
        if device not in self._room.limits:
            return
        in_use = self._on(device, IN_USE)
        fixed = sum([page.size for page in self._on(device, (Tier.FIXED,))])
        capacity = self._room.free(device) + store.resident(device) - fixed
        are_too_many = sum([page.size for page in in_use]) > _FITTING * capacity
        if are_too_many or device in self._forced:
            store.streaming.add(device)
        else:
            store.streaming.discard(device)
        staying = set() if device in self._forced else _outsize(in_use, _FOR_OUTSIZE * capacity)
        for page in sorted(in_use, key=lambda page: page.used):
            page.stays = page in staying
            store.place(page, store.tier_in_use(page))

    def stream(self, device: torch.device, size: int) -> bool:
        """When nothing else can leave. Returns whether that gives room for so many bytes."""
        staying = [page for page in self._on(device, (Tier.WEIGHT,)) if not page.pins]
        if not staying or self._room.free(device) + sum(page.size for page in staying) < size:
            return False
        self._forced.add(device)
        self.review(device)
        return bool(self._store.evict(device, size))

    def _on(self, device: torch.device | None, tiers: tuple[Tier, ...]) -> list[Page]:
        pages = [page for page in self._store.pages.values() if page.tier in tiers]
        return pages if device is None else [page for page in pages if page.device == device]


def _outsize(weights: list[Page], room: float) -> set[Page]:
    """Such as an embedding. To stream it, that much more would have to be kept free."""
    typical = statistics.median([page.size for page in weights] or [0])
    found = set()
    for page in sorted(weights, key=lambda page: -page.size):
        if _OUTSIZE * typical < page.size <= room:
            found.add(page)
            room -= page.size
    return found
