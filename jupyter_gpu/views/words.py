"""Readings in words, the same in every view."""

from __future__ import annotations

import time

from jupyter_gpu.monitor.readings import Gpu
from jupyter_gpu.monitor.trace import Totals, Trace
from jupyter_gpu.units import format_bytes

UNKNOWN = "–"


def size(value: float | None) -> str:
    return UNKNOWN if value is None else format_bytes(value)


def used_of(used: int | None, total: int | None) -> str:
    """`7.2 / 15.0 GiB`, or `900 MiB / 15.0 GiB`."""
    if used is None or total is None:
        return size(used)
    part, whole = size(used), size(total)
    return f"{part.removesuffix(whole[whole.index(' ') :])} / {whole}"


def figure(value: float | None, unit: str) -> str:
    return UNKNOWN if value is None else f"{value:.0f}{unit}"


def duration(seconds: float) -> str:
    if seconds < 9.95:
        return f"{seconds:.{2 if seconds < 0.995 else 1}f} s"
    return whole_duration(seconds)


def whole_duration(seconds: float) -> str:
    """In the two largest units: `45 s`, `2 min 5 s`, `3 h`."""
    minutes, s = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    days, hour = divmod(hours, 24)
    parts = [(days, "d"), (hour, "h"), (minute, "min"), (s, "s")]
    first = next((place for place, (number, _) in enumerate(parts) if number), 3)
    return " ".join(f"{n} {unit}" for n, unit in parts[first : first + 2] if n) or "0 s"


def moment(when: float) -> str:
    """`7 Mar 03:12:45 UTC`. It names the zone, since the kernel's may not be the reader's."""
    return time.strftime("%d %b %H:%M:%S %Z", time.localtime(when)).lstrip("0")


def energy(joules: float) -> str:
    watt_hours = joules / 3600
    if watt_hours >= 1000:
        return f"{watt_hours / 1000:.2f} kWh"
    return f"{watt_hours:.{0 if watt_hours >= 10 else 2}f} Wh"


def short_name(gpu: Gpu) -> str:
    name = (gpu.name or "GPU").removeprefix("NVIDIA ").removeprefix("GeForce ")
    return name if gpu.usable is gpu else f"{name} (MIG slice)"


def summary(trace: Trace, totals: Totals) -> str:
    """The line that ends a view. It leaves out what is not known."""
    parts = [duration(totals.seconds)]
    if totals.peaks:
        index = max(totals.peaks, key=totals.peaks.__getitem__)
        place = trace.cards.index(index)
        sizes = (trace.gpus(point)[place].usable.memory_total for point in trace.points)
        peak = f"peak memory {used_of(totals.peaks[index], next(filter(None, sizes), None))}"
        parts.append(peak + (f" on GPU {index}" if len(trace.cards) > 1 else ""))
    elif totals.host_peak is not None:
        parts.append(f"peak host RAM {used_of(totals.host_peak, trace.latest.host.memory_total)}")
    if totals.tensors_peak is not None:
        parts.append(f"peak tensors {size(totals.tensors_peak)}")
    if totals.utilization is not None:
        parts.append(f"mean utilization {totals.utilization:.0f}%")
    if not trace.cards and totals.host_cpu is not None:
        parts.append(f"mean host CPU {totals.host_cpu:.0f}%")
    if totals.energy is not None:
        parts.append(f"energy {energy(totals.energy)}")
    if totals.ooms:
        parts.append(f"{totals.ooms} OOM{'s' * (totals.ooms > 1)}")
    if totals.paused:
        parts.append(f"paused {duration(totals.paused)}")
    return " · ".join(parts)
