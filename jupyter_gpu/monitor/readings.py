"""What the monitor hands out. Memory is in bytes, and unknown is `None`, never 0."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Slice:
    """One MIG instance of a card."""

    uuid: str | None
    memory_used: int | None
    memory_total: int | None
    memory_free: int | None
    visible: bool | None = None


@dataclass(frozen=True, slots=True)
class Gpu:
    index: int  # NVML's, as in nvidia-smi
    name: str | None = None
    uuid: str | None = None
    memory_used: int | None = None
    memory_total: int | None = None
    memory_free: int | None = None  # less than total - used, by the driver's reserve
    utilization: float | None = None  # %
    temperature: float | None = None  # °C
    power: float | None = None  # W
    power_limit: float | None = None  # W
    energy: float | None = None  # J since the driver was loaded
    throttle: tuple[str, ...] | None = None  # of "power", "thermal" and "hardware"
    display: bool | None = None  # whether it drives a screen
    wddm: bool = False  # Windows' display driver, also under WSL2
    shares_ram: bool = False  # it has no memory of its own, as on GB10 and Jetson
    slices: tuple[Slice, ...] = ()
    error: str | None = None  # why the card does not answer

    # The rest is about this process.
    visible: bool | None = None
    cuda_index: int | None = None  # the n of "cuda:n"
    tensors: int | None = None  # None until torch has started CUDA
    cache: int | None = None  # reserved by torch, and holding no tensor
    tensors_peak: int | None = None  # torch's own counter, which the user may reset

    @property
    def usable(self) -> Gpu | Slice:
        """Whose memory this process draws on: its MIG slice if it has one, or else the card."""
        if not self.slices:  # the usual case, and asked for every point of a chart
            return self
        return next((part for part in self.slices if part.visible), self)

    def as_json(self) -> dict[str, object]:
        """One object of `%gpu --json`. These keys are public."""
        memory = ("memory_used", "memory_total", "memory_free")
        keys = ("index", "name", "uuid", *memory, "utilization", "temperature", "power")
        return {
            **{key: getattr(self, key) for key in (*keys, "power_limit")},
            "visible": self.visible,
            "cuda_index": self.cuda_index,
            "kernel_tensors": self.tensors,
            "kernel_cache": self.cache,
            "mig_slices": [
                {key: getattr(part, key) for key in ("uuid", *memory, "visible")}
                for part in self.slices
            ],
            "error": self.error,
        }


@dataclass(frozen=True, slots=True)
class Process:
    """In a container `pid` may be the host's: never name or signal a process on it alone."""

    gpu: int  # the card's index
    pid: int
    memory: int | None
    compute: bool
    graphics: bool


@dataclass(frozen=True, slots=True)
class Host:
    cpu: float | None = None  # % of all cores, since the reading before
    memory_used: int | None = None
    memory_total: int | None = None


@dataclass(frozen=True, slots=True)
class Sample:
    time: float  # seconds since the epoch
    gpus: tuple[Gpu, ...]
    host: Host
    count: int = 1  # how many samples were merged into this one
    is_silent: bool = False  # the driver hangs, so the cards have their names and no figures

    @property
    def shown(self) -> tuple[Gpu, ...]:
        """The cards that this process may be using, or all if it can see none."""
        return tuple(gpu for gpu in self.gpus if gpu.visible is not False) or self.gpus


MarkKind = Literal["cell", "oom", "pause", "resume"]


@dataclass(frozen=True, slots=True)
class Mark:
    time: float
    kind: MarkKind
    label: str = ""  # a cell's number, or the reason for a pause
