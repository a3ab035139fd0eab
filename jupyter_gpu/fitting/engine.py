"""The engine's front: one watched run of a cell or a `with` block, and its retries."""

from __future__ import annotations

import functools
import gc
import sys
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from types import TracebackType
from typing import Any

from jupyter_gpu import patching
from jupyter_gpu.fitting import capture, diagnosis, intercept, planning, whole_cell
from jupyter_gpu.fitting.microbatch import Context
from jupyter_gpu.fitting.paging import Pager
from jupyter_gpu.fitting.planning import Budget, Planner, Remembered, SpillGuard, note_failure
from jupyter_gpu.fitting.session import Session
from jupyter_gpu.fitting.utils import errors, self_test
from jupyter_gpu.fitting.utils.journal import Journal, Say, to_stderr
from jupyter_gpu.fitting.utils.report import Report
from jupyter_gpu.oom import classify, clear_frames
from jupyter_gpu.units import Amount

_LEAST_BUDGET = 1 << 10  # bytes. Below that, a unit was left out


@dataclass(frozen=True)
class Options:
    """Those of the magic, parsed."""

    micro_batch: int | None = None
    max_memory: Amount | None = None
    exact: bool = False
    batch_size: int | None = None

    def check(self) -> None:
        """Raises ValueError for one that is well formed and makes no sense."""
        size = self.max_memory and self.max_memory.size
        if size and size < _LEAST_BUDGET:
            raise ValueError(
                f"a budget of {size} byte{'s' * (size != 1)} has no room for a step. "
                f"For {size} gigabyte{'s' * (size != 1)}, write '{size}GB'"
            )


class Engine:
    """A context manager. After `retry_from`, leaving it swallows an OOM to ask for another run."""

    def __init__(
        self,
        options: Options,
        remembered: Remembered | None = None,
        on_oom: Callable[[], object] | None = None,
        spill_guard: SpillGuard | None = None,
        variables: diagnosis.Variables | None = None,
        say: Say = to_stderr,
    ) -> None:
        """With `remembered`, a later run of the same cell starts from what this one learns."""
        options.check()
        self._options, self._guard = options, spill_guard
        self._remembered = remembered or Remembered({}, None)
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
        if fault := self_test.of_forward():
            warnings.warn(
                f"%%fitbatch: {self_test.unsupported(fault)} So the code runs plain, with no help "
                "on running out of memory.",
                RuntimeWarning,
                stacklevel=3,
            )
            return
        options = self._options
        self._budget = Budget(options.max_memory, self._guard, self._journal.say)
        pager, journal = Pager(), self._journal
        planner = Planner(
            options.micro_batch, options.exact, self._budget, self._remembered, pager, journal
        )
        self._depth, self._pager = patching.depth(), pager
        context = Context(planner, journal, self._budget, pager)
        self._session = Session(context, not options.batch_size)
        journal.growth = functools.partial(diagnosis.growth_now, self._session)
        journal.finder = functools.partial(diagnosis.finder_now, self._session)
        journal.may_differ = self._session.may_differ
        try:
            self._budget.start()
            intercept.start(self._session)
        except BaseException:
            self._stop(self._session)
            raise

    def _prepare_retry(self) -> None:
        if not self.sizes or self._namespace is None:
            return
        if self.again and self._saved:
            gc.collect()
            self._saved.restore()
            gc.collect()
            planning.empty_cache()
        else:
            self._saved = whole_cell.SavedState(self._namespace, self._own_names)
        if self._own_names:
            names = ("micro_batch_size", "accumulation_steps")
            self._namespace.update(zip(names, self.sizes, strict=True))

    def _stop(self, session: Session) -> None:
        patching.settle(self._depth)
        session.close(finished=False)
        session.footprint.weigh()
        try:
            session.guard.close()
        finally:
            intercept.stop(session)
            self._budget.stop()
            self._session = None
            self._journal.growth = self._journal.finder = self._journal.may_differ = None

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
            try:
                if error is None:
                    session.close(finished=True)
            finally:
                self._stop(session)
            pager = self._pager
            self._journal.error = type(error).__name__ if error and not _is_exit(error) else None
            self._journal.paging_ended(pager.sent, pager.state_on_host, pager.stranded)
            self._journal.flush()
            if error is not None:
                self._failed(error, session)
            if (sizes := self.sizes) and not self.again and error is None:
                self._journal.ran("the cell", True, "rerun", sizes[0] * sizes[1], *sizes[::-1])
                if sizes[1] > 1 and session.has_batchnorm():
                    self._journal.differs("BatchNorm")
                    self._journal.flush()
            if self.again:
                self._journal.error = None
            return self.again
        finally:
            session.planner.remember(refused=self._journal.refusal is not None)
            session.recovery.cause = session.runner.waiting = None
            capture.forget_anatomies()
            if not self.again:
                self._saved = None

    def _failed(self, error: BaseException, session: Session) -> None:
        action, reason = classify(error), errors.reason_of(error)
        if action == "never" and not reason:
            return
        where, text = diagnosis.explain(error, session, self._variables)
        if action != "never":
            self._journal.oom(error, where)
        note_failure(error)
        session.free_graphs()
        session.planner.leftovers.free()
        if self.sizes and errors.is_oom(error):
            if self._saved and len(self._sizes) > 1:
                failed, self.again = self._sizes.pop(0), True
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
                text += diagnosis.causes(error, session, self._variables, cure)
        if action == "ambiguous" and not self.again:
            return  # smaller batches did not help, so it was not about memory
        clear_frames(error)
        if not self.again:
            self._journal.refusal = f"%%fitbatch cannot go on: {text}".strip()
            print(self._journal.refusal, file=sys.stderr, flush=True)
            gc.collect()
            planning.empty_cache()


def _is_exit(error: BaseException) -> bool:
    """Whether it only leaves the block, as `sys.exit(0)` does, or a generator that is closed."""
    return isinstance(error, GeneratorExit) or (isinstance(error, SystemExit) and not error.code)
