"""What is known of one run."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from typing import Literal

from jupyter_gpu.monitor.pressure import Pressure
from jupyter_gpu.monitor.readings import Gpu
from jupyter_gpu.runs.owner import Owner

State = Literal["running", "paused", "finished", "interrupted", "failed", "died"]
UNDER_WAY = "running", "paused"
SHORTEST_RUN_S = 3


@dataclass(frozen=True, slots=True)
class Failure:
    error: str  # its type and its message
    line: int | None = None  # in the cell
    code: str = ""  # on that line


@dataclass(frozen=True, slots=True)
class LastReading:
    """Of one card."""

    index: int
    memory_used: int | None
    memory_total: int | None
    utilization: float | None
    temperature: float | None
    error: str | None

    @classmethod
    def of(cls, gpu: Gpu) -> LastReading:
        memory = gpu.usable.memory_used, gpu.usable.memory_total
        return cls(gpu.index, *memory, gpu.utilization, gpu.temperature, gpu.error)


@dataclass(frozen=True, slots=True)
class Run:
    """Times are seconds since the epoch."""

    key: str  # unique, from the start
    cell: int | None
    source: str  # its first line of code
    started: float
    seen: float  # its end, or else the last time that it was known to run
    state: State = "running"
    notebook: str | None = None  # its full path
    kernel: str | None = None  # the connection file, which stays the same over a restart
    owner: Owner | None = None
    paused_at: float | None = None
    pause: str = ""  # the reason for it
    failure: Failure | None = None
    ooms: int = 0
    notes: tuple[str, ...] = ()  # of %%fitbatch
    report: str = ""
    cards: tuple[LastReading, ...] = ()
    ram: Pressure | None = None
    number: int | None = None  # given by the record

    @property
    def seconds(self) -> float:
        return max(self.seen - self.started, 0)

    @property
    def has_readings(self) -> bool:
        """It has none if its kernel died before the first write."""
        return bool(self.cards or self.ram)

    @property
    def since(self) -> float:
        """When it came into its state."""
        if self.state == "running":
            return self.started
        return self.paused_at if self.state == "paused" and self.paused_at else self.seen

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str, number: int | None) -> Run:
        facts = json.loads(text)
        for name, kind in (("owner", Owner), ("failure", Failure), ("ram", Pressure)):
            facts[name] = facts[name] and kind(**facts[name])
        facts["cards"] = tuple(LastReading(**card) for card in facts["cards"])
        facts["notes"] = tuple(facts["notes"])
        facts["number"] = number
        return cls(**facts)


def clipped(text: str, most: int) -> str:
    """At most so many characters, none of them a lone surrogate, which UTF-8 cannot hold."""
    short = text if len(text) <= most else text[: most - 1] + "…"
    return short.encode(errors="replace").decode()
