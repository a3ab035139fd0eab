"""The rules that turn a cell's evidence into a verdict, one function each."""

from __future__ import annotations

import statistics
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise

from jupyter_gpu.advice.processes import Tenant
from jupyter_gpu.units import format_bytes

SHORTEST_S = 5
_FEWEST_SAMPLES = 3
_WELL_FED = 85  # % utilization, above which nothing holds the card up


@dataclass(frozen=True)
class Evidence:
    """About one cell and its busiest card. Shares are from 0 to 1."""

    seconds: float
    loader: float = 0  # the share of its time that the cell's thread was in a data loader
    model: float = 0  # and in a model, its backward or its optimizer
    gpu: int | None = None
    hidden: bool = False  # by CUDA_VISIBLE_DEVICES
    torch_on_gpu: bool = False
    torch_cpu_only: bool = False
    only_torch: bool = False  # no other library that could run a model on the GPU is loaded
    utilization: tuple[float, ...] = ()
    utilization_before: float | None = None
    memory: tuple[int, ...] = ()  # torch's if `torch_on_gpu`, or else the whole card's
    memory_total: int | None = None
    throttled: Mapping[str, float] = field(default_factory=dict)  # share of time, while busy
    temperature: float | None = None
    power_limit: float | None = None
    tenants: tuple[Tenant, ...] = ()  # compute processes only

    @property
    def mean(self) -> float | None:
        enough = len(self.utilization) >= _FEWEST_SAMPLES
        return statistics.fmean(self.utilization) if enough else None


def verdict(evidence: Evidence) -> str | None:
    """The likeliest reason that the cell was slow, and a leak if there is one."""
    if evidence.seconds < SHORTEST_S:
        return None
    rules = (not_used, too_hot, waited_for_data, shared, power_capped, small_steps)
    slow = next(filter(None, (rule(evidence) for rule in rules)), None)
    return " ".join(filter(None, [slow, memory_grew(evidence)])) or None


def not_used(e: Evidence) -> str | None:
    if e.hidden:
        return "The GPU was not used: CUDA_VISIBLE_DEVICES hides every card from this kernel."
    if e.only_torch and e.model >= 0.5 > e.loader and not e.torch_on_gpu and (e.mean or 0) > 8:
        return (
            f"The GPU was not used by torch, which holds nothing on it: its {e.mean:.0f}% come "
            "from other work. " + _where_is_the_model(e)
        )
    if e.mean is None or (e.torch_on_gpu and e.loader >= 0.5):
        return None
    # A desktop keeps its card a few percent busy, so a model that runs elsewhere needs more slack.
    elsewhere = e.model >= 0.5 and not e.torch_on_gpu and e.mean <= 8
    if max(e.utilization) > 1 and not elsewhere:
        return None
    return f"The GPU was not used: its utilization averaged {e.mean:.0f}%. {_where_is_the_model(e)}"


def _where_is_the_model(e: Evidence) -> str:
    if e.torch_on_gpu:
        return "Is the model on the CPU? `%gpu vars` shows where each variable is."
    if e.torch_cpu_only:
        return "Is the model on the CPU? This torch is a CPU-only build: install one with CUDA."
    return 'Is the model on the CPU? Move it and each batch with .to("cuda").'


def waited_for_data(e: Evidence) -> str | None:
    # Kernels run while the host loads, so time in the loader is only a loss if the card idles.
    if e.loader < (0.5 if e.mean is None else 0.2) or (e.mean or 0) >= _WELL_FED:
        return None
    who = "The cell" if e.mean is None else f"The GPU, at {e.mean:.0f}%,"
    return (
        f"{who} waited for data: {e.loader:.0%} of the time was spent in the data loader. "
        "Raise num_workers, or prepare the data ahead."
    )


def small_steps(e: Evidence) -> str | None:
    # The median, so that a slow start before a busy loop does not count.
    if e.mean is None or statistics.median(e.utilization) >= 60 or e.mean >= 60 or e.model < 0.5:
        return None
    if _others(e) and e.utilization_before and e.mean <= e.utilization_before + 5:
        return (
            f"The GPU, at {e.mean:.0f}%, was no busier than before the cell, and another process "
            f"is on it. {_where_is_the_model(e)}"
        )
    return (
        f"The steps are too small to fill the GPU: it averaged {e.mean:.0f}% while {e.model:.0%} "
        "of the time was spent in the model. Try a larger batch (see `%gpu scale`) or "
        "torch.compile."
    )


def too_hot(e: Evidence) -> str | None:
    peak = "" if e.temperature is None else f", at up to {e.temperature:.0f} °C"
    if e.mean is None:
        return None
    if (share := e.throttled.get("thermal", 0)) >= 0.3:
        return (
            f"GPU {e.gpu} was throttled by heat for {share:.0%} of the time{peak}. "
            "Check its fans and airflow, or give it breaks with --max-temp."
        )
    if (share := e.throttled.get("hardware", 0)) >= 0.3:
        return (
            f"GPU {e.gpu} was throttled by its hardware for {share:.0%} of the time{peak}. "
            "Check its cooling and its power supply."
        )
    return None


def power_capped(e: Evidence) -> str | None:
    if e.mean is None or (share := e.throttled.get("power", 0)) < 0.5:
        return None
    limit = "" if e.power_limit is None else f" of {e.power_limit:.0f} W"
    return (
        f"GPU {e.gpu} was throttled by its power limit{limit} for {share:.0%} of the time. "
        "That is usual at full load; `nvidia-smi -q -d POWER` shows whether the limit can go up."
    )


def shared(e: Evidence) -> str | None:
    others = _others(e)
    held = sum(tenant.memory or 0 for tenant in others)
    large = e.memory_total is not None and held >= 0.1 * e.memory_total
    # The card is also busy just after this kernel's previous cell, hence the floor on memory.
    active = (e.utilization_before or 0) >= 30 and held >= 2**30
    if not (large or active):
        return None
    who = others[0].label + (f" and {len(others) - 1} more" if others[1:] else "")
    return f"Another process shared GPU {e.gpu}: {who} held {format_bytes(held)}. See `%gpu ps`."


def memory_grew(e: Evidence) -> str | None:
    if not e.torch_on_gpu and shared(e):
        return None  # the growth may be theirs
    if e.utilization and statistics.median(e.utilization) < 5:
        return None  # loading weights or data, which is meant to take memory
    count = len(e.memory)
    if count < 4:
        return None
    floors = [min(e.memory[i * count // 4 : (i + 1) * count // 4]) for i in range(4)]
    rises = [late - early for early, late in pairwise(floors)]
    # A warm-up rises and then levels off. A leak goes on at much the same rate.
    if sum(rises) < 2**26 or min(rises) < sum(rises) / 8:
        return None
    return (
        f"Memory grew steadily, from {format_bytes(e.memory[0])} to {format_bytes(e.memory[-1])}. "
        "Does the loop keep tensors, as in losses.append(loss) without .item()? See `%gpu vars`."
    )


def _others(e: Evidence) -> list[Tenant]:
    """Largest first. Windows lists the whole desktop, without memory: those do not count."""
    others = sorted(
        (t for t in e.tenants if t.memory and not t.ours), key=lambda t: -(t.memory or 0)
    )
    unnamed = [tenant for tenant in others if tenant.name is None]
    if unnamed and not any(tenant.ours for tenant in e.tenants):
        # In a container this kernel is listed under a PID that it cannot recognise.
        own = e.memory[0] if e.torch_on_gpu and e.memory else None
        others.remove(min(unnamed, key=lambda t: 0 if own is None else abs((t.memory or 0) - own)))
    return others
