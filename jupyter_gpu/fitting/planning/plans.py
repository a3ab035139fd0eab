"""The ways in which one call can be run."""

from __future__ import annotations

import enum
import functools
from dataclasses import dataclass, field
from typing import NamedTuple

from jupyter_gpu.fitting.batching import Chunk
from jupyter_gpu.fitting.utils.errors import Why
from jupyter_gpu.fitting.verify import Proof


class Strategy(enum.Enum):
    """How a forward saves memory, besides having fewer samples."""

    NONE = "keeps its activations"
    CHECKPOINT = "checkpointed"
    OFFLOAD = "activations offloaded"


class Role(enum.Enum):
    """What the caller can be handed."""

    MODEL = enum.auto()  # an outermost call, which may return placeholders
    REAL_OUTPUTS = enum.auto()  # an outermost call whose caller looks at the graph


@dataclass(frozen=True)
class Plain:
    """As if the engine were not there."""


@dataclass(frozen=True)
class MicroBatch:
    """In `chunks`, one after another."""

    spec: Proof = field(repr=False)
    chunks: list[Chunk]
    work: int
    role: Role
    strategy: Strategy  # within each micro-batch
    early: bool  # take the gradient in the first pass
    offload_outputs: bool  # join the outputs on the host
    last: bool  # no plan that needs less is left

    @property
    def batch_size(self) -> int:
        return self.chunks[0].samples

    @functools.cached_property
    def size(self) -> int:
        return max(chunk.size for chunk in self.chunks)


@dataclass(frozen=True)
class Whole:
    """On the whole batch, since it cannot be split."""

    why: Why
    work: int
    last: bool = False


@dataclass(frozen=True)
class Paged(Whole):
    """Its Python runs once, and the pager finds the room."""


@dataclass(frozen=True)
class Tiled(Whole):
    """It should fit with its logits in tiles, as they are under any other plan too."""


@dataclass(frozen=True)
class Checkpoint(Whole):
    """Blocks of layers keep only their inputs, and are recomputed in the backward."""

    kept: float = 0  # the share of the layers, at the end, that keep their activations
    by_call: bool = False  # the whole call is one block
    splits_parts: bool = False  # a large part that can be split exactly is split instead
    trial: bool = False  # the blocks keep their activations after all


@dataclass(frozen=True)
class Offload(Whole):
    """Under a budget that is only counted: the saved activations wait in host memory."""


Plan = Plain | MicroBatch | Paged | Tiled | Checkpoint | Offload
PLAIN = Plain()


def strategy_of(plan: Plan) -> Strategy:
    match plan:
        case MicroBatch():
            return plan.strategy
        case Checkpoint():
            return Strategy.CHECKPOINT
        case Offload():
            return Strategy.OFFLOAD
    return Strategy.NONE


class Hints(NamedTuple):
    """What a caller of the runner knows, and the planner cannot."""

    lean: bool = False  # keep no activations, even if they would fit
    defer: bool | None = None  # whether to return placeholders; None leaves it to experience
    real: bool = False  # never return placeholders

    @property
    def role(self) -> Role:
        return Role.REAL_OUTPUTS if self.real else Role.MODEL
