"""The machine's CPU, and its RAM within a container's limit."""

from __future__ import annotations

import time

import psutil

from jupyter_gpu.monitor.readings import Host
from jupyter_gpu.ram import RamMeter

_SHORTEST_S = 0.05  # the system counts CPU time in ticks of about 10 ms
_STALE_S = 5


class HostMeter:
    """Keeps its own baseline, since `psutil.cpu_percent` shares one with the user's code."""

    def __init__(self, longest: float = _STALE_S) -> None:
        """`longest` is the most seconds over which the CPU's load may be averaged."""
        self._longest = longest
        self._baseline: tuple[float, float, float] | None = None
        self._cpu: float | None = None
        self._ram = RamMeter()

    def read(self) -> Host:
        try:
            cpu = self._read_cpu()
        except (OSError, psutil.Error):
            cpu = None
        ram = self._ram.read()
        return Host(cpu, ram.used, ram.total) if ram else Host(cpu)

    def _read_cpu(self) -> float | None:
        now, times = time.monotonic(), psutil.cpu_times()._asdict()
        # Linux counts guest time in user time too.
        total = sum(times.values()) - times.get("guest", 0) - times.get("guest_nice", 0)
        idle = times["idle"] + times.get("iowait", 0)
        then, total_then, idle_then = self._baseline or (-float("inf"), 0, 0)
        if now - then > self._longest:  # an average over a long lull is not a current figure
            self._baseline, self._cpu = (now, total, idle), None
        elif now - then >= _SHORTEST_S and total > total_then:
            busy = 1 - (idle - idle_then) / (total - total_then)
            self._baseline, self._cpu = (now, total, idle), min(max(100 * busy, 0), 100)
        return self._cpu
