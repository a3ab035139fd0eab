"""What happened in a cell: the notices while it runs, and the report afterwards."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from jupyter_gpu.fitting.utils.errors import has_tag, tag
from jupyter_gpu.fitting.utils.logs import log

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
class Report:
    """What `fit.report` and `%fitbatch` tell. docs/fitbatch.md describes the fields."""

    steps: int
    ooms: tuple[Oom, ...]
    sizes: tuple[Size, ...]
    differences: tuple[str, ...]  # ways in which the result is not the plain cell's
    refusal: str | None

    @property
    def exact(self) -> bool:
        """Whether every step that was taken had the whole batch's gradient, up to rounding."""
        return not self.differences

    def __str__(self) -> str:
        result = "exact" if self.exact else f"not exact ({', '.join(self.differences)})"
        ooms = _many(len(self.ooms), "out-of-memory error")
        lines = [f"{_many(self.steps, 'step')}, {ooms}. Result: {result}."]
        for oom in self.ooms:
            lines.append(f"  OOM at step {oom.step}, in the {oom.where}")
            lines[-1] += f" of {oom.model}" if oom.model else ""
        for size in self.sizes:
            how = _HOW[size.method]
            if size.micro_batch:
                chunks = product(size.batch or 0, size.micro_batches, size.micro_batch)
                how = f"batch {size.batch} as {chunks}{how}"
            phase = "training" if size.training else "evaluation"
            lines.append(
                f"  {size.model}, {phase}: {how.lstrip(', ')} ({_many(size.calls, 'call')})"
            )
        if not self.sizes and not self.refusal:
            lines.append("  Everything fit, so nothing was split.")
        return "\n".join([*lines, self.refusal] if self.refusal else lines)


_HOW = {
    "split": "",
    "parts": ", its submodules split or checkpointed",
    "recompute": ", blocks recomputed",
    "offload": ", activations in host memory",
    "rerun": ", by running the cell again",
}
DIFFERENCES = {
    "BatchNorm": "BatchNorm now normalizes each micro-batch by itself, so the gradient differs "
    "from the whole batch's. Use --exact to keep it as it was, at about a third more time.",
    "random draws": "random draws (dropout, noise) are no longer those of a plain run with the "
    "same seed. Their distribution is the same.",
    "a forward that was redone": "the forward of this step had to be redone with other random "
    "draws or BatchNorm groups. Its outputs were updated in place, but values taken from them "
    "before the backward belong to the first try.",
}


def product(batch: int, count: int, size: int) -> str:
    return f"{count} × {size}" if count * size == batch else f"{count} × at most {size}"


def _many(count: int, thing: str) -> str:
    return f"{count} {thing}{'' if count == 1 else 's'}"


class Journal:
    """Collects the report, and holds each notice back until its step has settled."""

    def __init__(self, on_oom: Callable[[], object] | None = None) -> None:
        self.steps = 0
        self.inexact_runs = 0
        self.refusal: str | None = None
        self.waiting: dict[Hashable, tuple[int, str]] = {}
        self._on_oom = on_oom
        self._ooms: list[Oom] = []
        self._sizes: dict[tuple[str, bool, int | None, int, int | None, Method], int] = {}
        self._differences: list[str] = []
        self._told: dict[Hashable, int] = {}

    def oom(self, error: BaseException, where: Where, model: str | None = None) -> None:
        """Counts each error once, where it was first seen."""
        if has_tag(error, "counted"):
            return
        tag(error, "counted")
        log.debug("OOM at step %d, in the %s of %s: %s", self.steps + 1, where, model, str(error))
        self._ooms.append(Oom(self.steps + 1, where, model))
        if self._on_oom:
            with suppress(Exception):  # a fault in the monitor must not cost the step
                self._on_oom()

    def ran(
        self,
        model: str,
        training: bool,
        method: Method,
        batch: int | None = None,
        count: int = 1,
        size: int | None = None,
    ) -> None:
        key = model, training, batch, count, size, method
        self._sizes[key] = self._sizes.get(key, 0) + 1

    def differs(self, how: str) -> None:
        self.inexact_runs += 1
        if how not in self._differences:
            self._differences.append(how)
            self.tell(how, DIFFERENCES[how])

    def tell(self, topic: Hashable, text: str, weight: int = 1) -> None:
        """Queues a line, unless a weightier one on the topic was shown. A step may revise it."""
        if weight >= 2 * self._told.get(topic, 0):
            self.waiting[topic] = weight, text

    def flush(self) -> None:
        while self.waiting:
            topic = next(iter(self.waiting))
            self._told[topic], text = self.waiting.pop(topic)
            say(text)

    def report(self) -> Report:
        sizes = tuple(Size(*key, calls) for key, calls in self._sizes.items())
        return Report(self.steps, tuple(self._ooms), sizes, tuple(self._differences), self.refusal)


def say(text: str) -> None:
    print(f"%%fitbatch: {text}", file=sys.stderr, flush=True)
