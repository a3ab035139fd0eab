"""What happened in a cell: the notices while it runs, and the report afterwards."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from jupyter_gpu.fitting.utils.errors import has_tag, tag
from jupyter_gpu.fitting.utils.logs import log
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
class Report:
    """What `fit.report` and `%fitbatch` tell. docs/fitbatch.md describes the fields."""

    steps: int
    ooms: tuple[Oom, ...]
    sizes: tuple[Size, ...]
    differences: tuple[str, ...]  # ways in which the result is not the plain cell's
    refusal: str | None
    paged_bytes: int = 0  # sent to host memory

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
                chunks = product(size.batch or 0, size.micro_batches, size.micro_batch)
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
DIFFERENCES = {
    "BatchNorm": "BatchNorm now normalizes each micro-batch by itself, so the gradient differs "
    "from the whole batch's. Use --exact to keep it as it was.",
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
        self.inexact_runs = self.paged_bytes = 0
        self._paging: dict[Hashable, str] = {}  # why calls of the running step are paged
        self._steps_paged = self._steps_unexplained = 0  # in a row
        self.refusal: str | None = None
        self.growth: Callable[[], str | None] | None = None  # names what grows with each step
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

    def will_page(self, topic: Hashable, why: str) -> None:
        self._paging[topic] = why

    def paged(self, size: int, training: bool) -> None:
        """At the end of a step, which has sent that many bytes to the host.

        A first step that is paged gets no line, since the next is usually split.
        """
        self.paged_bytes += size
        self._steps_paged = self._steps_paged + 1 if size else 0
        same = "same gradient" if training else "same outputs"
        cost = f"each step pages {format_bytes(size)} to host memory and back, {same}"
        for topic, why in self._paging.items():
            if size or topic not in self._told:
                self.tell(topic, f"{why}: {cost if size else 'it runs whole'}", 1 + bool(size))
        self._steps_unexplained = self._steps_unexplained + 1 if size and not self._paging else 0
        if self._steps_unexplained > 3:
            self.tell("paging", f"memory is short: {cost}")
        self._paging.clear()
        is_due = self._steps_paged > 2 and self._steps_paged.bit_count() == 1
        if is_due and self.growth and (cause := self.growth()):
            self.tell("growth", cause)

    def paging_ended(self, total: int, state: int, stranded: int) -> None:
        self.paged_bytes = total
        if total and not (self._told or self.waiting):
            self.tell("paging", f"memory ran out: {format_bytes(total)} were paged to host memory")
        if state:
            text = f"the optimizer's state ({format_bytes(state)}) does not fit beside the model, "
            self.tell("state", text + "and stays in host memory. It can still step and be saved.")
        if stranded:
            text = f"{format_bytes(stranded)} of the cell's tensors do not fit on the device, "
            self.tell("stranded", text + "and are CPU tensors now. `%gpu vars` shows which.")

    def flush(self) -> None:
        while self.waiting:
            topic = next(iter(self.waiting))
            self._told[topic], text = self.waiting.pop(topic)
            say(text)

    def report(self) -> Report:
        sizes = tuple(Size(*key, calls) for key, calls in self._sizes.items())
        return Report(
            self.steps,
            tuple(self._ooms),
            sizes,
            tuple(self._differences),
            self.refusal,
            self.paged_bytes,
        )


def say(text: str) -> None:
    print(f"%%fitbatch: {text}", file=sys.stderr, flush=True)
