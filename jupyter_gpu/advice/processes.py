"""Puts names to the processes that the driver lists."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import TypeVar

import psutil

from jupyter_gpu.advice.cards import reserved
from jupyter_gpu.monitor import nvml
from jupyter_gpu.monitor.readings import Gpu, Process
from jupyter_gpu.units import format_bytes

T = TypeVar("T")

NAMELESS = "A process without a name is outside this container, or hidden from you."

_FIRST_PID_NAMESPACE = "pid:[4026531836]"  # a constant of the Linux kernel
_DRIVER_LIBRARIES = ("libcuda.", "libnvidia-")


@dataclass(frozen=True)
class Tenant:
    """A process on one card. One that cannot be identified has no name."""

    gpu: int
    pid: int
    memory: int | None
    compute: bool
    name: str | None = None
    user: str | None = None
    notebook: str | None = None  # also for a process that the notebook started
    ours: bool = False  # this process, or one that it started

    @property
    def label(self) -> str:
        return self.notebook or self.name or f"PID {self.pid}"


def tenants(notebooks: Mapping[int, str] | None = None) -> dict[int, list[Tenant] | None]:
    """By card index, largest first: `None` where the driver will not tell.

    `notebooks` has the current paths by kernel PID, which only the server knows.
    """
    return {
        index: None
        if listed is None
        else sorted(
            (_identify(process, notebooks or {}) for process in listed),
            key=lambda tenant: (-(tenant.memory or 0), not tenant.ours, tenant.notebook is None),
        )
        for index, listed in nvml.processes().items()
    }


def card_notes(gpu: Gpu, listed: list[Tenant] | None) -> Iterator[str]:
    """What explains a card's list of processes, or the lack of one."""
    used = "" if gpu.memory_used is None else f" {format_bytes(gpu.memory_used)} is in use."
    if gpu.error:
        yield f"GPU {gpu.index} does not answer: {gpu.error}."
    elif listed is None:
        yield f"GPU {gpu.index}: the driver does not list its processes.{used}"
    elif not listed:
        yield f"GPU {gpu.index}: the driver lists no process.{used}"
    elif all(tenant.memory is None for tenant in listed):
        yield f"GPU {gpu.index}: the driver does not tell memory by process.{used}"
    if reserved(gpu) and not any(t.pid == os.getpid() and t.memory for t in listed or ()):
        yield f"GPU {gpu.index}: this kernel's torch holds {format_bytes(reserved(gpu))}."


def pids_are_local() -> bool:
    """False in a container and under WSL2, where the driver's PIDs may be the host's."""
    if sys.platform == "win32":
        return True
    return _ask(lambda: os.readlink("/proc/self/ns/pid")) == _FIRST_PID_NAMESPACE and (
        not os.path.exists("/dev/dxg")
    )


def _identify(listed: Process, notebooks: Mapping[int, str]) -> Tenant:
    facts = listed.gpu, listed.pid, listed.memory, listed.compute
    process = _ask(lambda: psutil.Process(listed.pid))
    if process is None or not (pids_are_local() or _is_plausible(process)):
        return Tenant(*facts)
    family = [process.pid, *(parent.pid for parent in _ask(process.parents) or ())]
    notebook = next((notebooks[pid] for pid in family if pid in notebooks), None)
    if notebook is None and (session := (_ask(process.environ) or {}).get("JPY_SESSION_NAME")):
        notebook = os.path.basename(session)
    name, user = _ask(process.name), _ask(process.username)
    return Tenant(*facts, _text(name), _text(user), _text(notebook), os.getpid() in family)


def _is_plausible(process: psutil.Process) -> bool:
    """A second sign that the local process with this PID is the one that the driver means."""
    if process.pid == os.getpid() or any("ipykernel" in w for w in _ask(process.cmdline) or ()):
        return True

    def has_driver() -> bool:
        with open(f"/proc/{process.pid}/maps", errors="replace") as maps:
            return any(library in line for line in maps for library in _DRIVER_LIBRARIES)

    return bool(_ask(has_driver))


def _ask(question: Callable[[], T]) -> T | None:
    try:
        return question()
    except (psutil.Error, OSError, ValueError, OverflowError):  # it ended, or is someone else's
        return None


def _text(name: str | None) -> str | None:
    """Without control characters, or bytes that are not UTF-8."""
    return "".join(c if c.isprintable() else "?" for c in name) if name else None
