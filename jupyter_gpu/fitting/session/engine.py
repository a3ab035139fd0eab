"""The engine's front: one watched run of a cell or a `with` block, and its retries."""

from __future__ import annotations

import functools
import gc
import sys
import warnings
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from types import TracebackType
from typing import Any, NamedTuple

from jupyter_gpu import patching
from jupyter_gpu.fitting import paging
from jupyter_gpu.fitting.options import Options
from jupyter_gpu.fitting.paging import IdleCards
from jupyter_gpu.fitting.report import (
    Diagnosis,
    Journal,
    Report,
    Say,
    Variables,
    diagnosis,
    notices,
    to_stderr,
)
from jupyter_gpu.fitting.session import keeper, patches, whole_cell
from jupyter_gpu.fitting.session.session import Session
from jupyter_gpu.fitting.steps import Budget, SpillGuard, models, note_failure
from jupyter_gpu.fitting.utils import cards, errors, self_test
from jupyter_gpu.oom import classify, clear_frames
from jupyter_gpu.units import format_bytes


class Remembered(NamedTuple):
    surprised: set[Hashable]  # the cells whose last run has met an OOM with the mode off
    cell: Hashable  # this one


class Engine:
    """A context manager. After `retry_from`, leaving it swallows an OOM to ask for another run."""

    def __init__(
        self,
        options: Options,
        remembered: Remembered | None = None,
        on_oom: Callable[[], object] | None = None,
        spill_guard: SpillGuard | None = None,
        variables: Variables | None = None,
        say: Say = to_stderr,
        idle_cards: IdleCards = list,
    ) -> None:
        """With `remembered`, a run that is surprised by an OOM has the cell's next run stay on."""
        options.check()
        self._options, self._guard = options, spill_guard
        self._remembered = remembered or Remembered(set(), None)
        self._idle_cards = idle_cards
        self._on_oom, self._variables = on_oom, variables
        self._journal = Journal(on_oom, say)
        self._session: Session | None = None
        self._saved: whole_cell.SavedState | None = None
        self._sizes = self._all_sizes()
        self._namespace: dict[str, Any] | None = None
        self._own_names = False
        self.again = False

    def retry_from(self, namespace: dict[str, Any] | None, own_names: bool) -> None:
        """With a batch size: whose state to put back, and whether names are defined in it."""
        self._namespace, self._own_names = namespace, own_names

    def _all_sizes(self) -> list[int]:
        options = self._options
        return (
            whole_cell.divisors(options.batch_size, options.micro_batch)
            if options.batch_size
            else []
        )

    @property
    def report(self) -> Report:
        return self._journal.report()

    @property
    def sizes(self) -> tuple[int, int] | None:
        """With a batch size: the micro-batch size and the accumulation steps."""
        batch = self._options.batch_size
        return (self._sizes[0], batch // self._sizes[0]) if batch else None

    def __enter__(self) -> None:
        if self._session:
            raise RuntimeError("this fitbatch() is already running")
        if not self.again:
            self._journal, self._sizes = Journal(self._on_oom, self._journal.say), self._all_sizes()
        self._prepare_retry()
        self.again = False
        if fault := self_test.fault():
            warnings.warn(
                f"%%fitbatch: {self_test.unsupported(fault)} So the code runs plain, with no help "
                "on running out of memory.",
                RuntimeWarning,
                stacklevel=3,
            )
            return
        journal = self._journal
        budget = Budget(self._options.max_memory, self._guard, journal.say)
        stays_on = self._remembered.cell in self._remembered.surprised
        session = Session(journal, budget, self._options, stays_on, self._idle_cards)
        journal.growth = functools.partial(diagnosis.growth_now, session)
        journal.finder = functools.partial(diagnosis.finder_now, session)
        journal.may_differ = session.may_differ
        with ExitStack() as stack:
            stack.callback(keeper.keep_weights)
            keeper.step_down()
            stack.callback(self._let_go)
            stack.callback(budget.stop)
            stack.callback(patches.stop, session)
            stack.callback(session.close)
            self._depth = patching.depth()
            self._session = session
            budget.start()
            patches.start(session)
            self._undo = stack.pop_all()

    def _let_go(self) -> None:
        self._session = None
        self._journal.growth = self._journal.finder = self._journal.may_differ = None

    def _prepare_retry(self) -> None:
        if not self.sizes or self._namespace is None:
            return
        if self.again and self._saved:
            gc.collect()
            self._saved.restore()
            gc.collect()
            cards.empty_cache()
        else:
            self._saved = whole_cell.SavedState(self._namespace, self._own_names)
        if self._own_names:
            names = ("micro_batch_size", "accumulation_steps")
            self._namespace.update(zip(names, self.sizes, strict=True))

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        session = self._session
        if session is None:
            return False
        try:
            self._end(session, error)
        finally:
            if not self.again:
                self._saved = None
        return self.again

    def _end(self, session: Session, error: BaseException | None) -> None:
        journal, found = self._journal, None
        journal.error = type(error).__name__ if error and not is_exit(error) else None
        with self._undo:
            patching.settle(self._depth)  # the blocks that an interrupt has left open
            if error and (classify(error) != "never" or errors.reason_of(error)):
                found = Diagnosis(error, session)
                if classify(error) != "never":
                    journal.oom(error, "optimizer" if found.is_in_an_update else session.where)
                note_failure(error)
            has_run_out = found is not None and classify(error) != "ambiguous"
            away = session.pager.whereabouts()
            try:
                lost = session.close(error if journal.error else None, has_run_out)
            except Exception as late:  # of an operator that was recorded
                journal.error = journal.error or type(late).__name__
                raise
            staying = session.pager.whereabouts()
            sent, streamed = session.pager.sent, session.pager.streamed
        if lost:
            text = f"{format_bytes(lost)} of tensors had room neither on the device nor on the host"
            journal.tell("lost", f"{text}, and were never computed. To read a new one is an error.")
        pager = session.pager
        # Without the cell's budget, they may have found room since.
        notices.weights_ended(journal, away, staying if paging.is_on() else None, streamed)
        journal.paging_ended(sent, pager.state_on_host, pager.stranded)
        if (sizes := self.sizes) and error is None:
            journal.ran("the cell", True, "rerun", sizes[0] * sizes[1], *sizes[::-1])
            if sizes[1] > 1 and models.use_batch_statistics(session.models):
                journal.differs("BatchNorm")
        journal.flush()
        if error and found:
            session.leftovers.free()
            self._failed(error, found)

    def _failed(self, error: BaseException, found: Diagnosis) -> None:
        """Asks for another run, or else says why the cell cannot go on."""
        text = found.explain(self._variables)
        if self.sizes and errors.is_oom(error):
            if self._saved and len(self._sizes) > 1:
                failed, self.again = self._sizes.pop(0), True
                self._journal.error = None
                size, steps = self.sizes
                self._journal.say(
                    f"A micro_batch_size of {failed} does not fit in memory, so the cell starts "
                    f"over with {size}, and {steps} accumulation steps."
                )
            elif len(self._sizes) > 1:
                text = (
                    "a `with` block cannot run itself again. Write "
                    "`for attempt in fitbatch(batch_size=...):` and put `with attempt:` inside."
                )
            else:
                cure = "check that the cell uses that name, or use smaller inputs."
                text = "even a micro_batch_size of 1 does not fit: "
                text += found.causes(self._variables, cure)
        if found.was_a_surprise:
            self._remembered.surprised.add(self._remembered.cell)
        if classify(error) == "ambiguous" and not self.again:
            return  # smaller batches did not help, so it was not about memory
        clear_frames(error)
        if not self.again:
            self._journal.refusal = f"%%fitbatch cannot go on: {text}".strip()
            print(self._journal.refusal, file=sys.stderr, flush=True)
            gc.collect()
            cards.empty_cache()


def is_exit(error: BaseException) -> bool:
    """Whether it only leaves the block, as `sys.exit(0)` does, or a generator that is closed."""
    return isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code)
