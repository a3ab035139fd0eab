"""Gathers, while a cell runs, what the verdicts are drawn from."""

from __future__ import annotations

import math
import statistics
import sys
from collections import Counter, defaultdict
from collections.abc import Callable

from jupyter_gpu.advice.cards import in_use, reserved
from jupyter_gpu.advice.processes import Tenant, tenants
from jupyter_gpu.advice.stacks import StackSampler
from jupyter_gpu.advice.verdicts import Evidence
from jupyter_gpu.monitor import clock, snapshot, torch_counters
from jupyter_gpu.monitor.history import Thinned
from jupyter_gpu.monitor.readings import Gpu, Sample
from jupyter_gpu.monitor.sampler import Sampler

_LAG_S = 1.0  # utilization is about the second before, which belongs to an earlier cell
_PROCESSES_EVERY_S = 10.0
_BUSY = 50  # %. An idle card can report its power cap too.


class Witness:
    """Make it on the cell's thread, and call `finish` when the cell ends."""

    def __init__(self, sampler: Sampler, is_paused: Callable[[], bool] = lambda: False) -> None:
        self._started = clock.now()
        self._before = sampler.latest
        self._is_paused = is_paused
        self._kept = Thinned(256)
        self._throttled: defaultdict[int, Counter[str]] = defaultdict(Counter)
        self._tenants: dict[int, list[Tenant]] = {}
        self._tenants_read = -math.inf
        self._stacks = StackSampler()
        self._unsubscribe = sampler.subscribe(self._observe)

    def _observe(self, sample: Sample) -> None:
        if sample.is_silent or sample.time - self._started < _LAG_S or self._is_paused():
            return
        self._kept.add(sample)
        for gpu in sample.shown:
            if (gpu.utilization or 0) >= _BUSY:
                self._throttled[gpu.index].update(gpu.throttle or ())
        if sample.gpus and sample.time - self._tenants_read >= _PROCESSES_EVERY_S:
            self._tenants_read = sample.time
            for index, listed in tenants().items():  # keeps the most crowded moment
                computing = [tenant for tenant in listed or () if tenant.compute]
                if len(computing) >= len(self._tenants.get(index, ())):
                    self._tenants[index] = computing

    def finish(self) -> Evidence:
        self._unsubscribe()
        places, samples = self._stacks.stop(), list(self._kept.samples)
        seconds = clock.now() - self._started
        loader, model = places.get("loader", 0), places.get("model", 0)
        cards = {gpu.index for sample in samples for gpu in sample.gpus if reserved(gpu)}
        cards = cards or {gpu.index for sample in samples for gpu in in_use(sample)}
        if not cards:
            return Evidence(seconds, loader, model)

        series = max(
            ([g for s in samples for g in s.gpus if g.index == i] for i in cards), key=_load
        )
        last = series[-1]
        own = any(map(reserved, series))
        used = (gpu.usable.memory_used for gpu in series)
        before = [g for g in self._before.gpus if g.index == last.index] if self._before else []
        count = sum(sample.count for sample in samples)
        return Evidence(
            seconds,
            loader,
            model,
            gpu=last.index,
            hidden=last.visible is False,
            torch_on_gpu=own,
            torch_cpu_only="torch" in sys.modules and snapshot.torch_is_cpu_only(),
            only_torch=_only_torch(),
            utilization=tuple(g.utilization for g in series if g.utilization is not None),
            utilization_before=before[0].utilization if before else None,
            memory=tuple(map(reserved, series) if own else (u for u in used if u is not None)),
            memory_total=last.usable.memory_total,
            throttled={reason: n / count for reason, n in self._throttled[last.index].items()},
            temperature=max((g.temperature or 0 for g in series), default=0) or None,
            power_limit=last.power_limit,
            tenants=() if last.slices else tuple(self._tenants.get(last.index, ())),
        )


def _load(series: list[Gpu]) -> tuple[float, int]:
    """The verdict is about the busiest card."""
    used = [gpu.memory_used or 0 for gpu in series]
    return statistics.fmean(gpu.utilization or 0 for gpu in series), used[-1] - used[0]


def _only_torch() -> bool:
    """And it holds nothing on a card that the driver's list could not be matched with."""
    has_memory = any(each.tensors or each.cache for each in torch_counters.read_all().values())
    return "torch" in sys.modules and not (has_memory or {"jax", "tensorflow"} & sys.modules.keys())
