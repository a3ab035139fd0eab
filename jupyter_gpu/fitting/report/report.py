"""What `fit.report` and `%fitbatch` tell. docs/fitbatch-reference.md has the fields."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from jupyter_gpu.units import format_bytes

Where = Literal["forward", "loss", "backward", "optimizer", "cell"]
Method = Literal["split", "recompute", "offload", "rerun"]
INTERRUPT = KeyboardInterrupt.__name__


@dataclass(frozen=True)
class Oom:
    step: int  # from 1. It ends with its backward, or with the optimizer's step after that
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
    error: str | None = None  # the class of the exception that ended the cell
    streamed_bytes: int = 0  # of weights that were fetched to the GPU

    @staticmethod
    def from_dict(fields: dict[str, Any]) -> Report:
        """As `dataclasses.asdict` has made it, in another process."""
        parts: dict[str, Any] = {
            "ooms": tuple(Oom(**each) for each in fields["ooms"]),
            "sizes": tuple(Size(**each) for each in fields["sizes"]),
            "differences": tuple(fields["differences"]),
            "memory": Memory(**fields["memory"]),
        }
        return Report(**fields | parts)

    @property
    def exact(self) -> bool:
        """Whether the cell has not failed, and each step had the whole batch's gradient."""
        return not (self.differences or self.has_failed)

    @property
    def has_failed(self) -> bool:
        """An interrupt is how many runs are meant to end, so that is no failure."""
        return bool(self.refusal) or self.error not in (None, INTERRUPT)

    def _result(self) -> str:
        if self.refusal:
            return "refused"
        if self.has_failed:
            return f"failed with {self.error}"
        result = "exact" if self.exact else f"not exact ({', '.join(self.differences)})"
        return f"{result}, until it was interrupted" if self.error else result

    def _oom_lines(self) -> Iterator[str]:
        """One for each place."""
        steps_by_place = defaultdict(list)
        for oom in self.ooms:
            place = f"{oom.where} of {oom.model}" if oom.model else oom.where
            steps_by_place[place].append(oom.step)
        for place, steps in steps_by_place.items():
            what = "OOM" if len(steps) == 1 else f"{len(steps)} OOMs"
            first, last = steps[0], steps[-1]
            when = f"at step {first}" if first == last else f"from step {first} to {last}"
            yield f"  {what} {when}, in the {place}"

    def __str__(self) -> str:
        ooms = _many(len(self.ooms), "out-of-memory error")
        lines = [f"{_many(self.steps, 'step')}, {ooms}. Result: {self._result()}."]
        lines += self._oom_lines()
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
        if self.streamed_bytes:
            lines.append(f"  {format_bytes(self.streamed_bytes)} of weights were streamed in all.")
        if len(lines) == 1 and not self.has_failed:
            lines.append("  Everything fit, so nothing was split.")
        return "\n".join([*lines, self.refusal] if self.refusal else lines)


_HOW = {
    "split": "",
    "recompute": ", recomputed or in tiles",
    "offload": ", paged to host memory",
    "rerun": ", by running the cell again",
}


def _product(batch: int, count: int, size: int) -> str:
    return f"{count} × {size}" if count * size == batch else f"{count} × at most {size}"


def _many(count: int, thing: str) -> str:
    return f"{count} {thing}{'' if count == 1 else 's'}"
