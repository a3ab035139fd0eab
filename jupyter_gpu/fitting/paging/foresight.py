"""Guesses which page will be missed next, and has ahead.py send for it."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from jupyter_gpu.fitting.paging.room import Room
from jupyter_gpu.fitting.paging.store import WEIGHTS, Page, Store, Tier
from jupyter_gpu.fitting.paging.weights import Weights
from jupyter_gpu.fitting.utils import internals

_MOST_AHEAD = 2  # pages


def look_ahead(
    store: Store, room: Room, weights: Weights, card: torch.device, need: int, operands: list[Page]
) -> None:
    """Before an operator that needs that room. Only what is done with may leave for the page."""
    if len(store.ahead.arriving) >= _MOST_AHEAD:
        return
    tiers = {page.tier for page in operands}
    likely: Iterator[Page]
    if Tier.DUE_STATE in tiers:  # an optimizer's state was marked in the order of its use
        likely = (page for page in store.away.values() if page.tier is Tier.DUE_STATE)
        done_with = Tier.IDLE_STATE
    elif tiers & WEIGHTS and store.weights_gone[card]:
        likely, done_with = weights.upcoming(), Tier.STREAMED
    elif internals.in_backward():  # which goes through the activations from the last
        likely = (page for page in reversed(store.away.values()) if page.tier is Tier.MADE)
        done_with = Tier.IDLE_STATE
    else:
        return
    page = next((each for each in likely if each.copy is not None), None)
    if page is None or page.key in store.ahead.arriving or page.device != card:
        return
    if page.tier is Tier.MADE:
        need += page.size  # or the next operator might want the room back
    store.evict(card, need + page.size - room.free(card), done_with)
    if need + page.size <= room.free(card):
        store.fetch_ahead(page)
