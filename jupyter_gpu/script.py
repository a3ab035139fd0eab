"""`jupyter_gpu.fitbatch`: what `%%fitbatch` does, for a script."""

from __future__ import annotations

import functools
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from types import TracebackType
from typing import Any

from jupyter_gpu.advice.choosing import idle_cards
from jupyter_gpu.advice.cooling import Cooling, parse_temperature
from jupyter_gpu.advice.variables import Holder, find_holders
from jupyter_gpu.fitting import Engine, Options, Report
from jupyter_gpu.monitor.snapshot import free_before_spilling
from jupyter_gpu.units import LARGEST_COUNT, Amount, parse_amount


def _variables(in_use: Sequence[object]) -> list[Holder]:
    """Those of the code whose `with` block is ending."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    theirs = (f for f in frames if not f.f_globals.get("__name__", "").startswith("jupyter_gpu"))
    frame = next(theirs, None)  # there is none as a script's process ends
    names = frame.f_globals if frame else vars(sys.modules["__main__"])
    return find_holders({**names, **(frame.f_locals if frame else {})}, [names, *in_use])


class Fit:
    """What `fitbatch` returns."""

    def __init__(self, options: Options, max_temp: float | None) -> None:
        self._new_engine = functools.partial(
            Engine,
            options,
            spill_guard=free_before_spilling,
            variables=_variables,
            idle_cards=idle_cards,
        )
        self._engine = self._new_engine()
        self._max_temp = max_temp
        self._cooling = ExitStack()

    def tell_to(self, say: Callable[[str], None], on_oom: Callable[[], object]) -> None:
        """Private: for a script that a cell has started."""
        self._engine = self._new_engine(say=say, on_oom=on_oom)

    @property
    def report(self) -> Report:
        """What has happened so far."""
        return self._engine.report

    @property
    def micro_batch_size(self) -> int:
        return self._sizes()[0]

    @property
    def accumulation_steps(self) -> int:
        return self._sizes()[1]

    def _sizes(self) -> tuple[int, int]:
        if not self._engine.sizes:
            raise AttributeError("only fitbatch(batch_size=...) has a size and a number of steps")
        return self._engine.sizes

    def __iter__(self) -> Iterator[Fit]:
        """The attempts of a whole-block retry. The caller's variables say what to put back."""
        frame = sys._getframe(1)
        self._engine.retry_from({**frame.f_globals, **frame.f_locals}, own_names=False)
        return self._attempts()

    def _attempts(self) -> Iterator[Fit]:
        try:
            yield self
            while self._engine.again:
                yield self
        finally:
            self._engine.retry_from(None, own_names=False)

    def __enter__(self) -> Fit:
        with ExitStack() as stack:
            if self._max_temp is not None:
                stack.enter_context(Cooling(self._max_temp))
            self._engine.__enter__()
            self._cooling = stack.pop_all()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> bool:
        with self._cooling:
            return self._engine.__exit__(kind, error, traceback)


def fitbatch(
    *,
    micro_batch: int | None = None,
    max_memory: str | int | None = None,
    exact: bool = False,
    batch_size: int | None = None,
    max_temp: str | float | None = None,
) -> Fit:
    """Takes the training code in a `with` block through out-of-memory errors.

        with jupyter_gpu.fitbatch(max_memory="6GB") as fit:
            train(model, loader)
        print(fit.report)

    The options are those of `%%fitbatch`; `max_memory` may also be a number of bytes. A `with`
    block cannot run itself again, so the retry of `batch_size` takes a loop:

        for attempt in jupyter_gpu.fitbatch(batch_size=64):
            with attempt:
                train(model, attempt.micro_batch_size, attempt.accumulation_steps)
    """
    counts = {"micro_batch": micro_batch, "batch_size": batch_size}
    if not isinstance(max_memory, str):
        counts["max_memory"] = max_memory
    for name, value in counts.items():
        if value is not None and not _is_count(value):
            raise ValueError(f"{name} must be a whole number from 1 up, not {value!r}")
    if exact not in (True, False):
        raise ValueError(f"exact must be True or False, not {exact!r}")
    if batch_size and batch_size > LARGEST_COUNT:
        raise ValueError(f"batch_size must be at most {LARGEST_COUNT:,}, not {batch_size!r}")
    amount = parse_amount(max_memory) if isinstance(max_memory, str) else None
    if max_memory and not isinstance(max_memory, str):
        amount = Amount(size=int(max_memory))
    options = Options(
        micro_batch and int(micro_batch), amount, exact, batch_size and int(batch_size)
    )
    limit = None if max_temp is None else parse_temperature(max_temp)
    return Fit(options, limit)


def _is_count(value: Any) -> bool:
    return hasattr(value, "__index__") and not isinstance(value, bool) and value >= 1
