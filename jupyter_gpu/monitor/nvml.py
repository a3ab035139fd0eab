"""The only file that imports `pynvml`. Any call may fail, and none creates a CUDA context.

NVML is started on first use and never shut down, since a shutdown that races a query can crash.
"""

from __future__ import annotations

import os
import platform
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

from jupyter_gpu.monitor.readings import Gpu, Process, Slice

T = TypeVar("T")
Failure = Literal["no library", "no driver", "mismatch", "no permission", "forked", "other"]

_SLOW_FIELDS_S = 30  # every call gives up the GIL, so what seldom changes is seldom read
_RETRY_S = 30
_THROTTLES = {"power": 0x04 | 0x80, "thermal": 0x20 | 0x40, "hardware": 0x08}
_FAILURES: dict[object, Failure] = {
    4: "no permission",
    9: "no driver",
    12: "no library",
    18: "mismatch",
}
_NOT_SUPPORTED = 3
_DEAD = (15, 16, 999)  # GPU_IS_LOST, RESET_REQUIRED, UNKNOWN


@dataclass(frozen=True)
class Problem:
    """Why NVML cannot be used."""

    kind: Failure
    detail: str = ""


@dataclass(frozen=True)
class _Card:
    handle: Any
    fixed: Gpu
    slices: tuple[tuple[Any, str | None], ...] = ()


def _first(*calls: Callable[[], T]) -> T | None:
    """The first answer. Not only NVMLError: names can be bad UTF-8, and functions can be absent."""
    for call in calls:
        _library.calls += 1
        try:
            return call()
        except Exception:
            continue
    return None


class _Library:
    def __init__(self) -> None:
        self.api: Any = None
        self.calls = 0
        self._lock = threading.Lock()
        self._pid: int | None = None
        self._problem: Problem | None = None
        self._cards: list[_Card] = []
        self._expires = -float("inf")

    def cards(self) -> tuple[list[_Card], Problem | None]:
        if self._pid not in (None, os.getpid()):  # before the lock, which a fork may have copied
            return [], Problem("forked")
        with self._lock:
            if time.monotonic() >= self._expires:
                self._refresh()
            return self._cards, self._problem

    def _refresh(self) -> None:
        try:
            if self._pid is None:
                import pynvml

                pynvml.nvmlInit()
                self.api, self._pid = pynvml, os.getpid()
            known = {card.fixed.index: card.fixed for card in self._cards}
            indices = range(self.api.nvmlDeviceGetCount())
            self._cards = [self._find(known.get(index, Gpu(index))) for index in indices]
            self._problem, self._expires = None, time.monotonic() + _SLOW_FIELDS_S
        except Exception as error:
            kind = _FAILURES.get(getattr(error, "value", None), "other")
            self._cards, self._problem = [], Problem(kind, str(error))
            self._expires = time.monotonic() + _RETRY_S

    def _find(self, known: Gpu) -> _Card:
        """A card that has died keeps the name and UUID that it had."""
        api = self.api
        try:
            handle = api.nvmlDeviceGetHandleByIndex(known.index)
        except Exception as error:
            return _Card(None, Gpu(known.index, known.name, known.uuid, error=str(error)))
        model = _first(  # the first needs a function that older drivers lack
            lambda: api.nvmlDeviceGetCurrentDriverModel(handle),
            lambda: api.nvmlDeviceGetDriverModel_v1(handle)[0],
        )
        if model is None and platform.system() == "Windows":  # WDDM is the default there
            model = api.NVML_DRIVER_WDDM
        fixed = Gpu(
            known.index,
            name=_first(lambda: api.nvmlDeviceGetName(handle)) or known.name,
            uuid=_first(lambda: api.nvmlDeviceGetUUID(handle)) or known.uuid,
            power_limit=_first(lambda: api.nvmlDeviceGetEnforcedPowerLimit(handle) / 1000),
            display=_first(lambda: bool(api.nvmlDeviceGetDisplayActive(handle))),
            wddm=model == api.NVML_DRIVER_WDDM or "microsoft" in platform.release().lower(),
        )
        places = 0
        if _first(lambda: api.nvmlDeviceGetMigMode(handle)[0]):
            places = _first(lambda: api.nvmlDeviceGetMaxMigDeviceCount(handle)) or 0
        slices = (self._find_slice(handle, place) for place in range(places))
        return _Card(handle, fixed, tuple(part for part in slices if part))

    def _find_slice(self, card: Any, place: int) -> tuple[Any, str | None] | None:
        handle = _first(lambda: self.api.nvmlDeviceGetMigDeviceHandleByIndex(card, place))
        if handle is None:  # places may be empty
            return None
        return handle, _first(lambda: self.api.nvmlDeviceGetUUID(handle))


_library = _Library()


def problem() -> Problem | None:
    return _library.cards()[1]


def progress() -> int:
    """A number that changes as long as calls to the driver return."""
    return _library.calls


def gpus() -> tuple[Gpu, ...]:
    """Every card as the driver sees it, without the fields that are about this process."""
    return tuple(_read(_library.api, card) for card in _library.cards()[0])


def processes() -> dict[int, tuple[Process, ...] | None]:
    """By card index: `None` where the driver will not tell."""
    return {card.fixed.index: _processes(_library.api, card) for card in _library.cards()[0]}


def _read(api: Any, card: _Card) -> Gpu:
    handle = card.handle
    if handle is None:
        return card.fixed
    used = total = free = code = failure = None
    try:
        used, total, free = _memory(api, handle)
    except Exception as error:
        code, failure = getattr(error, "value", None), str(error)
    temperature = _temperature(api, handle)
    if code in _DEAD and temperature is None:
        return replace(card.fixed, error=failure)
    reasons = _first(
        lambda: api.nvmlDeviceGetCurrentClocksEventReasons(handle),
        lambda: api.nvmlDeviceGetCurrentClocksThrottleReasons(handle),
    )
    throttle = tuple(name for name, bits in _THROTTLES.items() if (reasons or 0) & bits)
    return replace(
        card.fixed,
        memory_used=used,
        memory_total=total,
        memory_free=free,
        shares_ram=code == _NOT_SUPPORTED and not card.slices,
        utilization=_first(lambda: api.nvmlDeviceGetUtilizationRates(handle).gpu),
        temperature=temperature,
        power=_first(lambda: api.nvmlDeviceGetPowerUsage(handle) / 1000),
        energy=_first(lambda: api.nvmlDeviceGetTotalEnergyConsumption(handle) / 1000),
        throttle=None if reasons is None else throttle,
        slices=tuple(_read_slice(api, *part) for part in card.slices),
    )


def _read_slice(api: Any, handle: Any, uuid: str | None) -> Slice:
    return Slice(uuid, *(_first(lambda: _memory(api, handle)) or (None, None, None)))


def _memory(api: Any, handle: Any) -> tuple[int, int, int]:
    # Version 1 counts the driver's reserve as used, which nvidia-smi does not.
    info = _first(lambda: api.nvmlDeviceGetMemoryInfo(handle, version=api.nvmlMemory_v2))
    if info is None:
        info = api.nvmlDeviceGetMemoryInfo(handle)
    return info.used, info.total, info.free


def _temperature(api: Any, handle: Any) -> float | None:
    degrees: float | None = _first(
        lambda: api.nvmlDeviceGetTemperatureV(handle, api.NVML_TEMPERATURE_GPU),
        lambda: api.nvmlDeviceGetTemperature(handle, api.NVML_TEMPERATURE_GPU),
    )
    return degrees


def _processes(api: Any, card: _Card) -> tuple[Process, ...] | None:
    def listed(kind: str, handle: Any) -> dict[int, int | None] | None:
        name = f"nvmlDeviceGet{kind}RunningProcesses"
        found = _first(
            lambda: getattr(api, name)(handle), lambda: getattr(api, f"{name}_v2")(handle)
        )
        return None if found is None else {entry.pid: entry.usedGpuMemory for entry in found}

    if card.handle is None:
        return None
    compute, graphics = listed("Compute", card.handle), listed("Graphics", card.handle)
    if compute is None:  # under MIG, only an administrator may ask the whole card
        parts = [part for h, _ in card.slices if (part := listed("Compute", h)) is not None]
        if not parts and graphics is None:
            return None
        compute = {pid: memory for part in parts for pid, memory in part.items()}
    graphics = graphics or {}
    return tuple(
        Process(card.fixed.index, pid, memory, pid in compute, pid in graphics)
        for pid, memory in (graphics | compute).items()
    )
