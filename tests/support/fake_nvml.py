"""Drives the stand-in for libnvidia-ml.so.1, whose readings can change while a kernel runs."""

from __future__ import annotations

import copy
import json
import os
import subprocess
import threading
import time
from pathlib import Path

MACHINES = Path(__file__).with_name("machines")
MIB = 2**20

# NVML's return codes.
NOT_SUPPORTED, NO_PERMISSION, DRIVER_NOT_LOADED, LIBRARY_NOT_FOUND = 3, 4, 9, 12
FUNCTION_NOT_FOUND, GPU_IS_LOST, VERSION_MISMATCH, UNKNOWN = 13, 15, 18, 999

REASONS = {
    "idle": 0x01,
    "sw_power_cap": 0x04,
    "hw_slowdown": 0x08,
    "sw_thermal_slowdown": 0x20,
    "hw_thermal_slowdown": 0x40,
    "hw_power_brake_slowdown": 0x80,
}

# The first driver that has each function.
_SINCE = {
    "nvmlDeviceGetMemoryInfo_v2": 510,
    "nvmlDeviceGetTemperatureV": 565,
    "nvmlDeviceGetDriverModel_v2": 555,
    "nvmlDeviceGetCurrentClocksEventReasons": 535,
    "nvmlDeviceGetComputeRunningProcesses_v3": 510,
    "nvmlDeviceGetGraphicsRunningProcesses_v3": 510,
    "nvmlDeviceGetComputeRunningProcesses_v2": 460,
    "nvmlDeviceGetGraphicsRunningProcesses_v2": 460,
}


def build(folder: Path) -> Path:
    library = folder / "libnvidia-ml.so.1"
    source = Path(__file__).with_suffix(".c")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", library, source], check=True)
    return library


def machine(name: str) -> dict:
    return json.loads((MACHINES / f"{name}.json").read_text())


class FakeNvml:
    """`gpus` has the form of the files in machines/. Give `env` to a process that should see it."""

    def __init__(self, library: Path, folder: Path, name: str = "t4") -> None:
        self.library = library
        self._state, self._log = folder / "nvml-state", folder / "nvml-calls"
        self._lock = threading.RLock()
        search = [str(library.parent), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]
        self.env = {"LD_LIBRARY_PATH": os.pathsep.join(search), "FAKE_NVML_STATE": str(self._state)}
        self.load(name)

    def load(self, name: str, copies: int = 1) -> FakeNvml:
        """Becomes one of machines/, with its cards repeated `copies` times, and no failures."""
        data = machine(name)
        self.driver = data["driver"]
        self.gpus = [copy.deepcopy(gpu) for _ in range(copies) for gpu in data["gpus"]]
        for index, gpu in list(enumerate(self.gpus))[len(data["gpus"]) :]:
            gpu["uuid"] = f"GPU-{index:08x}{gpu['uuid'][12:]}"
        self._extra: dict[str, object] = {}
        self._joules: dict[int, tuple[float, float]] = {}
        self._written = time.time()
        self.write()
        return self

    def set(self, index: int = 0, *, used_mib: float | None = None, **fields: object) -> None:
        """Changes a card, as in `set(0, used_mib=900, temperature_c=85, power_w=None)`."""
        with self._lock:
            gpu = self.gpus[index]
            assert set(fields) <= set(gpu), f"unknown fields: {set(fields) - set(gpu)}"
            gpu.update(fields)
            if used_mib is not None:
                memory = gpu["memory_mib"]
                free = memory["total"] - (memory["reserved"] or 0) - used_mib
                memory.update(used=used_mib, free=max(free, 0))
            self.write()

    def fail(self, code: int | None, function: str = "*", gpu: int | None = None) -> None:
        """Makes a function of one card fail, or of the system without `gpu`. `None` mends it."""
        self._put(f"{-1 if gpu is None else gpu}.fail.{function}", code)

    def hang(self, hanging: bool = True) -> None:
        """Blocks every call until `hang(False)`."""
        self._put("-1.hang", int(hanging))

    def record(self) -> None:
        self._log.write_text("")
        self._put("-1.log", self._log)

    def calls(self) -> list[tuple[int, str]]:
        """The process and function of every call since `record`."""
        return [
            (int(pid), name) for pid, name in map(str.split, self._log.read_text().splitlines())
        ]

    def write(self) -> None:
        with self._lock:
            now = time.time()
            values = {"-1.driver": self.driver, "-1.count": len(self.gpus)}
            values["-1.written_ms"] = int(now * 1000)
            for index, gpu in enumerate(self.gpus):
                joules, watts = self._joules.get(index, (1e6, 0))
                joules += watts * (now - self._written)
                self._joules[index] = joules, gpu["power_w"] or 0
                values |= self._card(index, gpu, joules)
            self._written = now
            lines = [f"\n{k} {v}" for k, v in (values | self._extra).items() if v is not None]
            draft = self._state.with_suffix(".new")
            draft.write_bytes("".join([*lines, "\n"]).encode(errors="surrogateescape"))
            draft.replace(self._state)

    def _put(self, key: str, value: object) -> None:
        with self._lock:
            self._extra[key] = value
            self.write()

    def _card(self, index: int, gpu: dict, joules: float) -> dict[str, object]:
        driver = int(self.driver.split(".")[0])
        card = {
            "name": gpu["name"],
            "uuid": gpu["uuid"],
            "driver_model": {"WDDM": 0, "TCC": 1}.get(gpu["driver_model"]),
            "display": _scaled(gpu["display_active"], 1),
            "utilization": _scaled(gpu["utilization_percent"], 1),
            "temperature": _scaled(gpu["temperature_c"], 1),
            "power": _scaled(gpu["power_w"], 1000),
            "power_limit": _scaled(gpu["power_limit_w"], 1000),
            "energy": None if gpu["power_w"] is None else int(joules * 1000),
            "reasons": sum(REASONS[reason] for reason in gpu["clock_event_reasons"]),
            "slices": len(gpu["mig_slices"]) or None,
            **_memory(gpu),
            **_processes(gpu["processes"]),
            **{f"fail.{f}": FUNCTION_NOT_FOUND for f, since in _SINCE.items() if driver < since},
        }
        values = {f"{index}.{key}": value for key, value in card.items()}
        for place, part in enumerate(gpu["mig_slices"]):
            inside = [p for p in gpu["processes"] if p.get("gpu_instance") == part["gpu_instance"]]
            fields = {"uuid": self.slice_uuid(index, place), **_memory(part), **_processes(inside)}
            values |= {f"{100 * (index + 1) + place}.{k}": v for k, v in fields.items()}
        return values

    def slice_uuid(self, index: int, place: int) -> str:
        return f"MIG-{place:08x}{self.gpus[index]['uuid'][12:]}"


def _scaled(value: float | None, factor: int) -> int | None:
    return None if value is None else round(value * factor)


def _memory(device: dict) -> dict[str, int | None]:
    return {key: _scaled(mib, MIB) for key, mib in (device["memory_mib"] or {}).items()}


def _processes(processes: list[dict]) -> dict[str, str]:
    def listed(letter: str) -> str:
        chosen = [process for process in processes if letter in process["type"]]
        sizes = [2**64 - 1 if p["used_mib"] is None else p["used_mib"] * MIB for p in chosen]
        pairs = [f"{p['pid']} {size}" for p, size in zip(chosen, sizes, strict=True)]
        return " ".join([str(len(chosen)), *pairs])

    return {"compute": listed("C"), "graphics": listed("G")}
