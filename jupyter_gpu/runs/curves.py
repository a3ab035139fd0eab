"""A run's curves as a few kilobytes, and back."""

from __future__ import annotations

import json
import zlib
from dataclasses import asdict
from typing import Any

from jupyter_gpu.monitor.readings import Gpu, Host, Sample
from jupyter_gpu.monitor.trace import Totals, Trace


def pack(trace: Trace) -> bytes:
    """A trace has a bounded number of points, however long it ran."""
    cards = [[gpu.index, gpu.name, gpu.shares_ram] for gpu in trace.gpus(trace.latest)]
    points = [
        [
            round(point.time, 2),
            [_whole(point.host.cpu), point.host.memory_used, point.host.memory_total],
            [_figures(gpu) for gpu in point.gpus],
        ]
        for point in trace.points
    ]
    going_on = [(trace.pause.time, trace.seconds)] if trace.pause else []
    content = {
        "cards": cards,
        "points": points,
        "ooms": trace.ooms,
        "pauses": trace.pauses + going_on,
        "totals": asdict(trace.totals()),
    }
    return zlib.compress(json.dumps(content).encode(), level=1)


def unpack(packed: bytes) -> tuple[Trace, Totals]:
    """The totals are those of all the samples, which the thinned points no longer give exactly."""
    content = json.loads(zlib.decompress(packed))
    first, *later = (
        Sample(time, tuple(map(_gpu, content["cards"], figures)), Host(*host))
        for time, host, figures in content["points"]
    )
    trace = Trace(first)
    for sample in later:
        trace.add(sample)
    totals = content["totals"]
    totals["peaks"] = {int(index): peak for index, peak in totals["peaks"].items()}
    trace.seconds = totals["seconds"]
    trace.ooms = content["ooms"]
    trace.pauses = [(start, end) for start, end in content["pauses"]]
    return trace, Totals(**totals)


def _whole(value: float | None) -> int | None:
    return None if value is None else round(value)


def _figures(gpu: Gpu) -> list[int | None]:
    memory = gpu.usable
    rates = _whole(gpu.utilization), _whole(gpu.temperature), _whole(gpu.power)
    return [memory.memory_used, memory.memory_total, *rates]


def _gpu(card: list[Any], figures: list[Any]) -> Gpu:
    index, name, shares_ram = card
    used, total, utilization, temperature, power = figures
    return Gpu(
        index,
        name,
        memory_used=used,
        memory_total=total,
        utilization=utilization,
        temperature=temperature,
        power=power,
        shares_ram=shares_ram,
    )
