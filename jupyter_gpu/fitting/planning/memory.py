"""How much memory there is for a step: asked of CUDA, and elsewhere learnt from failures."""

from __future__ import annotations

import traceback
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from jupyter_gpu.fitting.utils import cards, errors, graph, internals, pytree
from jupyter_gpu.oom import clear_frames

_GROWTH_STEP = 1.25
_UNFRAGMENTED = 0.93  # the share of free memory that CUDA's allocator is trusted to hand out
_USABLE_GAP = 1 / 64  # of the room: about one activation of a micro-batch that fills it

Shares = Mapping[torch.device, float]  # of a call's memory, on each device other than the CPU


class Shortage(NamedTuple):
    """What an OOM showed, once the failed attempt had been freed."""

    room: int | None
    requested: int | None
    exact: bool  # or else `room` is a lower bound


def empty_cache() -> None:
    if torch.cuda.is_initialized() and errors.device_works():
        torch.cuda.empty_cache()


def queried_room(shares: Shares) -> int | None:
    """What a call could still allocate before one of its cards is full, where they can be asked."""
    rooms = [
        _card_room(device) / share
        for device, share in shares.items()
        if device.type == "cuda" and share
    ]
    return int(min(rooms) * _UNFRAGMENTED) if rooms else None


def _card_room(card: torch.device) -> int:
    """Free memory and torch's cache, less the gaps between tensors that are too small to use."""
    limit, counters = cards.limit_and_counters(card)
    room: int = max(0, limit - counters["allocated_bytes"]["all"]["current"])
    gaps = counters["inactive_split_bytes"]["all"]["current"]
    if gaps > (1 - _UNFRAGMENTED) / 2 * room:  # listing the blocks takes milliseconds
        room -= sum(
            block["size"]
            for segment in torch.cuda.memory_snapshot()
            if segment["device"] == card.index and len(segment["blocks"]) > 1
            for block in segment["blocks"]
            if block["state"] == "inactive" and block["size"] < _USABLE_GAP * room
        )
    return max(0, room)


def never_used(card: torch.device) -> int:
    """What this process could have beyond the most that it has ever reserved."""
    limit, counters = cards.limit_and_counters(card)
    return max(0, int(limit - counters["reserved_bytes"]["all"]["peak"]))


def release(error: BaseException, since: int | None, freed: graph.Freed) -> None:
    """Frees what the failed attempt's frames hold, and the graph that it built `since`."""
    tensors = [
        tensor
        for frame, _ in list(traceback.walk_tb(error.__traceback__))[1:]  # the first is running
        for value in list(frame.f_locals.values())
        if isinstance(value, Tensor) or (type(value) in (tuple, list, dict) and len(value) < 999)
        for tensor in pytree.tensors_in(value, depth=2)
        if type(tensor) is Tensor
    ]
    for tensor in tensors:
        freed.note(tensor)
    if since is not None:
        graph.drop([tensor.grad_fn for tensor in tensors], since, (), freed)
    clear_frames(error)
    torch.clear_autocast_cache()


def measure(error: BaseException, freed: graph.Freed, shares: Shares) -> Shortage:
    figures = errors.Figures.of(error)
    room = queried_room(shares)
    if room is not None:
        torch.cuda.empty_cache()  # blocks carved for the old size would not suit the new one
        return Shortage(room, figures.requested, True)
    if figures.free is None or (figures.requested or 0) <= figures.free:
        return Shortage(None, figures.requested, False)
    return Shortage(figures.free + freed.total(), figures.requested, False)


def larger_room(shares: Shares, room: int, enough: int) -> int:
    """How much there is now, up to `enough`. Where nobody can be asked, it tries allocating."""
    queried = queried_room(shares)
    if queried is not None:
        return queried
    device = next(iter(shares), torch.device("cpu"))
    while room < enough:
        wanted = int(room * _GROWTH_STEP) + 1024
        try:
            with internals.no_modes():
                torch.empty(wanted, dtype=torch.uint8, device=device)
        except RuntimeError as error:
            return max(room, min(errors.Figures.of(error).free or 0, wanted))
        room = wanted
    return room
