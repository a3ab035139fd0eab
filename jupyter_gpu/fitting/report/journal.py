"""What happened in a cell: the notices while it runs, and the report afterwards."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import suppress
from typing import NamedTuple

from jupyter_gpu.fitting.report.report import Memory, Method, Oom, Report, Size, Where
from jupyter_gpu.fitting.utils.errors import has_tag, tag
from jupyter_gpu.fitting.utils.logs import log
from jupyter_gpu.units import format_bytes

Say = Callable[[str], None]

_MUCH = 1 << 30  # bytes, which take a second or so to move

DIFFERENCES = {
    "BatchNorm": "The result changes: BatchNorm now normalizes each micro-batch by itself, so the "
    "gradient differs from the whole batch's. Drop --micro-batch and --batch-size to keep it as "
    "it was.",
    "random draws": "The random draws of sampling, and of dropout within attention or an RNN, are "
    "no longer those of a plain run with the same seed. Their distribution is the same. Use "
    "--exact to keep them as they were.",
}
_HIDDEN_FROM_A_FINDER = (
    "waits for an out-of-memory error, which does not reach it here. So it keeps a batch that does "
    "not fit, and a search upwards may go on to the whole data set. Set the batch size that you "
    "want to train with, or run the finder without %%fitbatch."
)


def to_stderr(text: str) -> None:
    print(f"%%fitbatch: {text}", file=sys.stderr, flush=True)


def unchanged(training: bool) -> str:
    """The sentence that ends a notice whose method leaves the result alone."""
    return f"You get the same {'gradient' if training else 'outputs'} as with enough memory."


class _Note(NamedTuple):
    weight: int
    text: str
    assurance: str  # that the result is the plain one, which is said only while it is true


class Journal:
    """Collects the report, and holds each notice back until its step has settled."""

    def __init__(self, on_oom: Callable[[], object] | None = None, say: Say = to_stderr) -> None:
        self.say = say
        self.steps = 0
        self.memory = Memory()
        self.paged_bytes = self.streamed_bytes = self._put_away = 0
        self._paging: dict[Hashable, str] = {}  # why calls of the running step are paged
        self._steps_paged = self._steps_unexplained = 0  # in a row
        self.refusal: str | None = None
        self.error: str | None = None  # the class of the one that ended the cell
        self.may_differ: Callable[[], bool] | None = None  # whether a difference is likely to come
        self.growth: Callable[[], str | None] | None = None  # names what grows with each step
        self.finder: Callable[[], str | None] | None = None  # names a search for a batch size
        self.waiting: dict[Hashable, _Note] = {}
        self.counts: Counter[Hashable] = Counter()  # for notices that wait for a second time
        self._on_oom = on_oom
        self._ooms: list[Oom] = []
        self._sizes: dict[tuple[str, bool, int | None, int, int | None, Method], int] = {}
        self._differences: list[str] = []
        self._told: dict[Hashable, int] = {}
        self._has_assured = False

    def oom(self, error: BaseException, where: Where, model: str | None = None) -> None:
        """Counts each error once, where it was first seen."""
        if has_tag(error, "counted"):
            return
        tag(error, "counted")
        step = max(self.steps, 1) if where == "optimizer" else self.steps + 1
        log.debug("OOM at step %d, in the %s of %s: %s", step, where, model, str(error))
        self._ooms.append(Oom(step, where, model))
        if self.finder and (finder := self.finder()):
            self.tell(finder, f"{finder} {_HIDDEN_FROM_A_FINDER}")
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
        if how not in self._differences:
            self._differences.append(how)
            is_news = self._has_assured and len(self._differences) == 1
            since = f"This holds from step {self.steps + 1} on, in place of what was said above. "
            self.tell(how, since * is_news + DIFFERENCES[how])

    def tell(self, topic: Hashable, text: str, weight: int = 1, assurance: str = "") -> None:
        """Queues a line, unless a weightier one on the topic was shown. A step may revise it."""
        if weight >= 2 * self._told.get(topic, 0):
            self.waiting[topic] = _Note(weight, text, assurance)

    def will_page(self, topic: Hashable, why: str) -> None:
        self._paging[topic] = why

    def paged(self, size: int, training: bool) -> None:
        """At the end of a step, which has sent that many bytes to the host.

        A first step that is paged gets no line, since the next is usually split.
        """
        self.paged_bytes += size
        self._steps_paged = self._steps_paged + 1 if size else 0
        cost = f"Each step moves {format_bytes(size)} to host memory and back, which takes time."
        for topic, why in self._paging.items():
            if size:
                self.tell(topic, f"{why} {cost}", 2, unchanged(training))
            elif topic not in self._told:
                self.tell(topic, f"{why} It runs whole.")
        self._steps_unexplained = self._steps_unexplained + 1 if size and not self._paging else 0
        if self._steps_unexplained > 3:
            self.tell("paging", f"Memory is short. {cost}", assurance=unchanged(training))
        self._paging.clear()
        is_due = self._steps_paged > 2 and self._steps_paged.bit_count() == 1
        if is_due and self.growth and (cause := self.growth()):
            self.tell("growth", cause[0].upper() + cause[1:])

    def put_away(self, size: int) -> None:
        """Of a weight that leaves the card. Each time that their sum has doubled, that is said."""
        before, self._put_away = self._put_away, self._put_away + size
        if (self._put_away // _MUCH).bit_length() > (before // _MUCH).bit_length():
            self.say(
                f"Making room: {format_bytes(self._put_away)} of weights have left the GPU so far."
            )

    def paging_ended(self, total: int, state: int, stranded: int) -> None:
        self.paged_bytes = total
        if total and not (self._told or self.waiting):
            text = f"Memory ran out, so {format_bytes(total)} were moved to host memory and back."
            self.tell("paging", text, assurance="That does not change the result.")
        if state:
            self.tell(
                "state",
                f"The optimizer's state does not fit beside the model, so {format_bytes(state)} of "
                "it stays in host memory. It can still step and be saved.",
            )
        if stranded:
            text = f"{format_bytes(stranded)} of the cell's tensors do not fit on the device, "
            self.tell("stranded", text + "and are CPU tensors now. `%gpu vars` shows which.")

    def flush(self) -> None:
        while self.waiting:
            topic = next(iter(self.waiting))
            note = self.waiting.pop(topic)
            self._told[topic] = note.weight
            if note.assurance and self._can_assure():
                self._has_assured = True
                self.say(f"{note.text} {note.assurance}")
            else:
                self.say(note.text)

    def _can_assure(self) -> bool:
        """An assurance is about the whole cell, since one model's gradient depends on another's."""
        return not (self._differences or self.error or (self.may_differ and self.may_differ()))

    def report(self) -> Report:
        sizes = tuple(Size(*key, calls) for key, calls in self._sizes.items())
        return Report(
            self.steps,
            tuple(self._ooms),
            sizes,
            tuple(self._differences),
            self.refusal,
            self.paged_bytes,
            self.memory,
            self.error,
            self.streamed_bytes,
        )
