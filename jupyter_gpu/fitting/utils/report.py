"""What `fit.report` and `%fitbatch` tell. docs/fitbatch.md describes the fields."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from jupyter_gpu.units import format_bytes

Where = Literal["forward", "loss", "backward", "optimizer", "cell"]
Method = Literal["split", "parts", "recompute", "offload", "rerun"]


@dataclass(frozen=True)
class Oom:
    step: int  # the backward that it came before or in, from 1
    where: Where
    model: str | None


@dataclass(frozen=True)
class Size:
    """One way in which a model was run, other than plainly."""

    model: str
    training: bool  # whether gradients were on
    batch: int | None
    micro_batches: int
    micro_batch: int | None
    method: Method
    calls: int


@dataclass(frozen=True)
class Memory:
    """The bytes that a step on the whole batch needs. 0 where nothing was measured."""

    weights: int = 0
    gradients: int = 0
    optimizer_state: int = 0
    activations: int = 0
    rest: int = 0  # of the tensors on the GPUs


@dataclass(frozen=True)
class Report:
    steps: int
    ooms: tuple[Oom, ...]
    sizes: tuple[Size, ...]
    differences: tuple[str, ...]  # ways in which the result is not the plain cell's
    refusal: str | None
    paged_bytes: int = 0  # sent to host memory
    memory: Memory = Memory()

    @property
    def exact(self) -> bool:
        """Whether every step that was taken had the whole batch's gradient, up to rounding."""
        return not self.differences

    def __str__(self) -> str:
        result = "exact" if self.exact else f"not exact ({', '.join(self.differences)})"
        ooms = _many(len(self.ooms), "out-of-memory error")
        result = "refused" if self.refusal else result
        lines = [f"{_many(self.steps, 'step')}, {ooms}. Result: {result}."]
        for oom in self.ooms:
            lines.append(f"  OOM at step {oom.step}, in the {oom.where}")
            lines[-1] += f" of {oom.model}" if oom.model else ""
        for size in self.sizes:
            how = _HOW[size.method]
            if size.micro_batch:
                chunks = _product(size.batch or 0, size.micro_batches, size.micro_batch)
                how = f"batch {size.batch} as {chunks}{how}"
            phase = "training" if size.training else "evaluation"
            lines.append(
                f"  {size.model}, {phase}: {how.lstrip(', ')} ({_many(size.calls, 'call')})"
            )
        if self.paged_bytes:
            lines.append(f"  Paging sent {format_bytes(self.paged_bytes)} to host memory in all.")
        elif not self.sizes and not self.refusal:
            lines.append("  Everything fit, so nothing was split.")
        return "\n".join([*lines, self.refusal] if self.refusal else lines)


_HOW = {
    "split": "",
    "recompute": ", blocks recomputed",
    "offload": ", paged to host memory",
    "rerun": ", by running the cell again",
}


def _product(batch: int, count: int, size: int) -> str:
    return f"{count} × {size}" if count * size == batch else f"{count} × at most {size}"


def _many(count: int, thing: str) -> str:
    return f"{count} {thing}{'' if count == 1 else 's'}"
