"""How much memory there is for a step: asked of CUDA, and elsewhere learnt from failures."""

from __future__ import annotations

import traceback
from typing import NamedTuple

import torch
from torch import Tensor

from jupyter_gpu.fitting import errors, graph, tree

_GROWTH_STEP = 1.25
_UNFRAGMENTED = 0.93  # the share of free memory that CUDA's allocator is trusted to hand out


class Shortage(NamedTuple):
    """What an OOM showed, once the failed attempt had been freed."""

    room: int | None
    requested: int | None
    exact: bool  # or else `room` is a lower bound


def cuda_fraction(device: torch.device | int) -> float:
    return float(torch.cuda.get_per_process_memory_fraction(device))


def queried_room(devices: set[torch.device]) -> int | None:
    """What PyTorch could still allocate on these devices, where they can be asked."""
    cards = [device for device in devices if device.type == "cuda"]
    if not cards:
        return None
    room = 0
    for card in cards:
        free, total = torch.cuda.mem_get_info(card)
        limit = min(free + torch.cuda.memory_reserved(card), int(cuda_fraction(card) * total))
        room += max(0, limit - torch.cuda.memory_allocated(card))
    return int(room * _UNFRAGMENTED)


def release(error: BaseException, since: int | None, freed: graph.Freed) -> None:
    """Frees what the failed attempt's frames hold, and the graph that it built `since`."""
    tensors = [
        tensor
        for frame, _ in list(traceback.walk_tb(error.__traceback__))[1:]  # the first is running
        for value in list(frame.f_locals.values())
        if isinstance(value, Tensor) or (type(value) in (tuple, list, dict) and len(value) < 999)
        for tensor in tree.tensors_in(value, depth=2)
        if type(tensor) is Tensor
    ]
    for tensor in tensors:
        freed.note(tensor)
    if since is not None:
        graph.drop([tensor.grad_fn for tensor in tensors], since, (), freed)
    errors.clear_frames(error)
    torch.clear_autocast_cache()


def measure(error: BaseException, freed: graph.Freed, devices: set[torch.device]) -> Shortage:
    figures = errors.Figures.of(error)
    room = queried_room(devices)
    if room is not None:
        torch.cuda.empty_cache()  # blocks cut for the old size would not suit the new one
        return Shortage(room, figures.requested, True)
    if figures.free is None or (figures.requested or 0) <= figures.free:
        return Shortage(None, figures.requested, False)
    return Shortage(figures.free + freed.total(), figures.requested, False)


def larger_room(devices: set[torch.device], room: int, enough: int) -> int:
    """How much there is now, up to `enough`. Where nobody can be asked, it tries allocating."""
    queried = queried_room(devices)
    if queried is not None:
        return queried
    device = next(iter(devices), torch.device("cpu"))
    while room < enough:
        wanted = int(room * _GROWTH_STEP) + 1024
        try:
            torch.empty(wanted, dtype=torch.uint8, device=device)
        except RuntimeError as error:
            return max(room, min(errors.Figures.of(error).free or 0, wanted))
        room = wanted
    return room
