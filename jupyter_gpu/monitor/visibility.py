"""Which cards CUDA shows this process, worked out without starting CUDA."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from dataclasses import replace

from jupyter_gpu.monitor.readings import Gpu


def parse(value: str | None, gpus: Sequence[Gpu]) -> list[str]:
    """The UUIDs of the cards or MIG slices that a CUDA_VISIBLE_DEVICES names, in CUDA's order.

    As in CUDA, the list ends at the first bad entry, a repeated entry empties it, and a unique
    prefix of a UUID counts. Numbers are taken in NVML's order: see `order_is_known`.
    """
    cards = [identity(gpu) for gpu in gpus]
    if value is None:
        return cards
    known = cards + [part.uuid for gpu in gpus for part in gpu.slices if part.uuid]
    by_uuid = value.lstrip().startswith(("GPU-", "MIG-"))
    chosen: list[str] = []
    for entry in (entry.strip() for entry in value.split(",")):
        if by_uuid:
            matches = [uuid for uuid in known if len(entry) > 4 and uuid.startswith(entry)]
        else:
            number = re.match(r"\+?\d+", entry)  # CUDA reads "1gpu" as 1
            matches = cards[int(number[0]) :][:1] if number else []
        if len(matches) != 1:
            break
        if matches[0] in chosen:
            return []
        chosen += matches
    return chosen


def identity(gpu: Gpu) -> str:
    return gpu.uuid or f"card {gpu.index}"


def order_is_known(gpus: Sequence[Gpu]) -> bool:
    """CUDA numbers the fastest card first, and NVML goes by the bus. Equal cards keep bus order."""
    by_bus = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
    return by_bus or len({gpu.name for gpu in gpus}) <= 1


def annotate(gpus: Sequence[Gpu], from_torch: Sequence[str] | None) -> tuple[Gpu, ...]:
    """Fills in `visible` and `cuda_index`. Once torch has started CUDA, its UUIDs settle it."""
    value = os.environ.get("CUDA_VISIBLE_DEVICES")
    # A dead card, or one that a container is denied, has no number in CUDA.
    working = [gpu for gpu in gpus if gpu.uuid or not gpu.error]
    known = [identity(gpu) for gpu in gpus] + [p.uuid for g in gpus for p in g.slices if p.uuid]
    bare = {uuid[4:]: uuid for uuid in known}  # torch leaves out "GPU-" and "MIG-"
    chosen, sure = parse(value, working), True
    if from_torch and all(uuid in bare for uuid in from_torch):
        named = [bare[uuid] for uuid in from_torch]
        # For a slice, CUDA may give the UUID of the card that it is part of.
        if not (len(named) == len(chosen) and any(uuid.startswith("MIG-") for uuid in chosen)):
            chosen = named
    elif not (value or "").lstrip().startswith(("GPU-", "MIG-")):
        sure = order_is_known(working)
    unknown = not sure and 0 < len(chosen) < len(working)
    return tuple(gpu if unknown else _place(gpu, chosen, sure) for gpu in gpus)


def _place(gpu: Gpu, chosen: list[str], sure: bool) -> Gpu:
    own = [identity(gpu), *(part.uuid for part in gpu.slices)]
    place = next((place for place, uuid in enumerate(chosen) if uuid in own), None)
    # CUDA gives a process one slice of a card: the one named, or else the first.
    used = None if place is None else max(own.index(chosen[place]) - 1, 0)
    return replace(
        gpu,
        visible=place is not None,
        cuda_index=place if sure else None,
        slices=tuple(replace(part, visible=n == used) for n, part in enumerate(gpu.slices)),
    )
