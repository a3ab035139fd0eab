"""Chooses the cards that this process will use, before CUDA starts."""

from __future__ import annotations

import ctypes
import getpass
import itertools
import os
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from jupyter_gpu.monitor import nvml, torch_counters, visibility
from jupyter_gpu.monitor.readings import Gpu
from jupyter_gpu.monitor.snapshot import read_gpus

_EMPTY = 1 << 27  # bytes in use. A CUDA context takes more
_VARIABLE = "CUDA_VISIBLE_DEVICES"


class ChoiceError(ValueError):
    """Nothing was changed. The message is one line for the user."""


@dataclass(frozen=True)
class Candidate:
    """A card, or one of its MIG slices."""

    uuid: str
    gpu: Gpu
    free: int | None


@dataclass(frozen=True)
class Choice:
    chosen: tuple[Candidate, ...]  # cuda:0 first
    also_claimed: tuple[Candidate, ...] = ()  # by other notebooks, as nothing better was left
    settled: bool = False  # CUDA had started, on these very cards


@dataclass
class _State:
    """Belongs to the process, like the variable: it outlives a reload of the extension."""

    granted: str | None = None  # the variable as it was before any choice
    written: str | None = None
    claims: list[BaseFileLock] = field(default_factory=list)


_state = _State()


def cuda_has_started() -> bool:
    """Whether any library has made CUDA read the variable, as `torch.cuda.is_available()` does."""
    if torch_counters.started():
        return True
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
        return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)
    except (OSError, AttributeError):
        return False


def use(gpus: Sequence[Gpu], indices: Sequence[int] | None = None, count: int = 1) -> Choice:
    """Takes the cards with these NVML indices, or else the `count` freest."""
    current = os.environ.get(_VARIABLE)
    ours = current is not None and current == _state.written
    granted = _state.granted if ours else current
    ranked = sorted(_candidates(gpus, granted), key=_preference)
    _check(gpus, ranked, granted, indices, count)

    if cuda_has_started():
        uuids = current.split(",") if current and ours else []
        kept = [option for uuid in uuids for option in ranked if option.uuid == uuid]
        had = [option.gpu.index for option in kept]
        if had == list(indices or ()) if indices else len(had) == count:
            return Choice(tuple(kept), settled=True)
        raise ChoiceError(
            "it is too late for this kernel, because CUDA has started. Restart the kernel and "
            "choose before anything touches CUDA, torch.cuda.is_available() included"
        )

    for claim in _state.claims:
        claim.release()
    _state.claims.clear()
    if indices:
        picks = [_claim([o for o in ranked if o.gpu.index == index]) for index in indices]
    else:
        picks = []
        for _ in range(count):
            taken = {option.gpu.index for option, _ in picks}
            picks.append(_claim([option for option in ranked if option.gpu.index not in taken]))
    _state.granted = granted
    _state.written = os.environ[_VARIABLE] = ",".join(option.uuid for option, _ in picks)
    return Choice(tuple(o for o, _ in picks), tuple(o for o, contested in picks if contested))


def idle_cards() -> list[int] | None:
    """The indices in CUDA of the cards that nobody uses, or None if the driver does not tell."""
    gpus = read_gpus()
    return (
        [gpu.cuda_index for gpu in gpus if gpu.cuda_index is not None and _is_idle(gpu)]
        if gpus
        else None
    )


def _is_idle(gpu: Gpu) -> bool:
    """In doubt it is not. Some Windows desktops deny having a display."""
    if gpu.display is not False or gpu.wddm or gpu.slices or gpu.error or gpu.memory_used is None:
        return False
    pids = {process.pid for process in nvml.processes().get(gpu.index) or ()}
    # Within a container, others' processes show only by their memory.
    is_unused = pids == {os.getpid()} or (not pids and gpu.memory_used < _EMPTY)
    return is_unused and not _is_claimed_by_another(gpu)


def _is_claimed_by_another(gpu: Gpu) -> bool:
    ours = {Path(claim.lock_file) for claim in _state.claims}
    try:
        for path in set(_claims_folder().glob(f"{gpu.uuid}.*.lock")) - ours:
            with FileLock(path, timeout=0):
                pass
    except Timeout:
        return True
    except (OSError, KeyError, NotImplementedError):
        pass  # then nobody can have made a claim
    return False


def _claims_folder() -> Path:
    return Path(tempfile.gettempdir(), f"jupyter_gpu-{getpass.getuser()}")


def _candidates(gpus: Sequence[Gpu], granted: str | None) -> list[Candidate]:
    working = [gpu for gpu in gpus if gpu.uuid or not gpu.error]
    allowed = visibility.parse(granted, working)
    by_number = granted is not None and not granted.lstrip().startswith(("GPU-", "MIG-"))
    if by_number and 0 < len(allowed) < len(working) and not visibility.order_is_known(working):
        raise ChoiceError(
            f"{_VARIABLE}={granted} is ambiguous among different models of card: "
            "set CUDA_DEVICE_ORDER=PCI_BUS_ID if it counts as nvidia-smi does"
        )
    found = []
    for gpu in working:
        for part in gpu.slices or (gpu,):
            if part.uuid and not gpu.error and (part.uuid in allowed or gpu.uuid in allowed):
                found.append(Candidate(part.uuid, gpu, part.memory_free))
    return found


def _preference(option: Candidate) -> tuple[bool, bool, int, float, int]:
    """Some Windows desktops deny having a display. Within a GiB, the idler card is the freer."""
    gpu, free = option.gpu, option.free or 0
    return bool(gpu.display), gpu.wddm, -round(free / 2**30), gpu.utilization or 0, -free


def _check(
    gpus: Sequence[Gpu],
    options: Sequence[Candidate],
    granted: str | None,
    indices: Sequence[int] | None,
    count: int,
) -> None:
    usable = sorted({option.gpu.index for option in options})
    within = "" if granted is None else f" within {_VARIABLE}={granted!r}"
    if not usable:
        raise ChoiceError(f"there is no working GPU{within}")
    forms = f"use auto or any of {', '.join(map(str, usable))}"
    errors = {gpu.index: gpu.error for gpu in gpus}
    for index in indices or ():
        if index not in errors:
            raise ChoiceError(f"there is no GPU {index}: {forms}")
        if errors[index]:
            raise ChoiceError(f"GPU {index} does not answer ({errors[index]}): {forms}")
        if index not in usable:
            raise ChoiceError(f"GPU {index} is not available{within}: {forms}")
    if count > len(usable):
        raise ChoiceError(f"{count} GPUs are too many{within}: use -n {len(usable)} or fewer")


def _claim(options: Sequence[Candidate]) -> tuple[Candidate, bool]:
    """The first of those that the fewest other notebooks have chosen, and whether any has.

    Free memory cannot tell, since a notebook takes none until it starts to train. A claim is a
    locked file, which the system releases however the kernel ends. A card that is full is no use
    either: having a quarter of the freest one's room counts as one claim, an eighth as two.
    """
    most = max(option.free or 0 for option in options)
    crowding = {
        o.uuid: min(most // (4 * (o.free or 1)), 64) * (o.free is not None) for o in options
    }
    try:
        folder = _claims_folder()
        folder.mkdir(mode=0o700, exist_ok=True)
        for claims in itertools.count():
            for option in options:
                if (place := claims - crowding[option.uuid]) < 0:
                    continue
                claim = FileLock(folder / f"{option.uuid}.{place}.lock", thread_local=False)
                try:
                    claim.acquire(timeout=0)
                except Timeout:
                    continue
                _state.claims.append(claim)
                return option, place > 0
    except (OSError, KeyError, NotImplementedError):
        pass  # no user name, or nowhere to lock: the choice still stands
    return options[0], False
