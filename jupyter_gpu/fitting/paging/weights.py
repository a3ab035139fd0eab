"""Which weights leave the card, and which one is needed next.

    idle        of no model that the last steps have called. They leave before anything else
    in use      they stay, if they fit the card at all
    streamed    in use, and too many for the card. They leave before activations

A step goes through its weights in a cycle, in which the one that was used longest ago is needed
soonest. So of streamed weights the *latest* used leaves, and only the shortfall moves. Those that
have a copy already leave first, so the same few are streamed in every step.
"""

from __future__ import annotations

import itertools
import statistics
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from typing import Any

import torch

from jupyter_gpu.fitting.operators import Operator, flat_tensors, is_foreign
from jupyter_gpu.fitting.paging.room import Room
from jupyter_gpu.fitting.paging.store import IN_USE, WEIGHTS, Page, Store, Tier
from jupyter_gpu.fitting.utils import host, internals

_WORTH_STREAMING = 1 << 16  # bytes
_INITIALIZING = "copy", "normal", "uniform", "fill", "zero"  # which is no sign of a model's use
_PATIENCE = 8  # steps, after which a weight that none has used is idle
_FITTING = 0.95  # of the card. Weights that take more leave no room for a step
_OUTSIZE = 10  # times the median weight
_FOR_OUTSIZE = 0.6  # of the card, at most
_LOOKED_AHEAD = 16  # uses
_MOST_LINKS = 1 << 16


class Weights:
    """Its callers hold the pager's lock."""

    def __init__(self, store: Store, room: Room) -> None:
        self.may_move = False
        self._store = store
        self._room = room
        self._clock = itertools.count(1)
        self._forced: set[torch.device] = set()
        # What has followed each two weights. One alone is followed by another in the backward.
        self._links: dict[tuple[int, int], int] = {}
        self._latest = 0, 0
        self._step_ends = deque([0], maxlen=_PATIENCE)  # by the clock

    def take(self, page: Page) -> bool:
        """For a page that is a weight's. False if that is not worth moving, or must not be."""
        is_worth_it = page.device.type == "cuda" and page.nbytes >= _WORTH_STREAMING
        if is_worth_it and self.may_move and page.tier in (Tier.MADE, Tier.OLDER):
            self._store.place(page, Tier.IDLE_WEIGHT)
        return page.tier in WEIGHTS

    def before(self, operator: Operator, args: Any, kwargs: Any, pages: list[Page]) -> list[Page]:
        """For an operator with those operands. Returns the weights that it may write to."""
        weights = [page for page in pages if page.tier in WEIGHTS]
        for page in () if operator.name in _INITIALIZING else weights:
            self._read(page)
        if is_foreign(operator.name) or "batch_norm" in operator.name:  # whose schemas do not tell
            return weights
        given = operator.bind(args, kwargs) if weights and operator.writes else {}
        written = flat_tensors([given[name] for name in operator.writes if name in given])
        keys = {id(internals.storage_of(x)) for x in written if host.is_array(x)}
        return [page for page in weights if page.key in keys]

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

    def _read(self, page: Page) -> None:
        if page.key != self._latest[1]:
            if len(self._links) > _MOST_LINKS:
                self._links.clear()
            self._links[self._latest] = page.key
            self._latest = self._latest[1], page.key
        if page.copy is not None:
            # What has not been used through two whole cycles of this one is no part of them.
            self._retire(before=page.missed[0])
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

    def retire_unused(self) -> bool:
        """At a step's end. Returns whether any have become idle, as an earlier model's do."""
        before = self._step_ends[0] if len(self._step_ends) == _PATIENCE else 0
        self._step_ends.append(next(self._clock))
        return self._retire(before)

    def _retire(self, before: int) -> bool:
        """Those that were last used before that time."""
        coldest = map(self._store.coldest, IN_USE)
        if not any(page and page.used < before for page in coldest):
            return False
        unused = [page for page in self._on(None, IN_USE) if page.used < before]
        for page in sorted(unused, key=lambda page: page.used):
            self._store.place(page, Tier.IDLE_WEIGHT)
        for device in {page.device for page in unused}:
            self.review(device)
        return True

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

    def with_a_place(self, device: torch.device) -> int:
        """The bytes of weights on that card that could leave it and take no new place."""
        here = [page for page in self._on(device, WEIGHTS) if page.copy is None]
        return sum(page.size for page in here if page.origin or page.backing is not None)

    def _on(self, device: torch.device | None, tiers: Collection[Tier]) -> list[Page]:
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
