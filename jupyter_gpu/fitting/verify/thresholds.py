"""Finds the user's tests on the size of the batch, such as `if len(x) > 500:`.

A probe on a few samples never takes the other branch. A record of two more trials tells how
each test comes out for any number of samples.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from jupyter_gpu.fitting.batching import InDims
from jupyter_gpu.fitting.capture import Call, extent
from jupyter_gpu.fitting.utils.errors import is_oom
from jupyter_gpu.fitting.utils.logs import log_fault
from jupyter_gpu.fitting.verify import trial
from jupyter_gpu.fitting.verify.numerals import Given, Record
from jupyter_gpu.oom import clear_frames

BRANCHES = "its forward tests the size of the batch"
_MANY_SAMPLES = 1 << 12
_MOST_SHAPES = 1024


class _Forecast:
    """The tests of one forward, for inputs that differ in their number of samples alone."""

    def __init__(self, run: Callable[[list[int]], object], few: int) -> None:
        self._few, self._is_complete = few, True
        self._ways: dict[int, Hashable] = {}
        indices = list(range(few))
        record = self._record(run, indices + indices)  # twice over, so that counts double exactly
        half = self._record(run, indices) if record.tests or record.quotients else Record()
        self._steps = record.steps
        self._at_half = dict(step for step in half.steps if isinstance(step, Given))
        self.branches = frozenset(record.tests.values())
        low, high = self._values(1), self._values(_MANY_SAMPLES)
        self._tests = [*record.tests, *(i for i in record.quotients if low[i] != high[i])]
        if not self._tests:
            self._steps, self._at_half = [], {}

    def _record(self, run: Callable[[list[int]], object], indices: list[int]) -> Record:
        record = Record()
        try:
            with record.taken():
                run(indices)
        except Exception as error:
            if is_oom(error):
                raise
            log_fault("A run with recorded sizes failed", error)
            clear_frames(error)
            self._is_complete = False
        return record

    def covers(self, count: int) -> bool:
        probed = self._way(self._few), self._way(2 * self._few)
        return self._is_complete and self._way(count) in probed

    def _way(self, count: int) -> Hashable:
        if count not in self._ways:
            values = self._values(count)
            self._ways[count] = tuple(bool(values[position]) for position in self._tests)
        return self._ways[count]

    def _values(self, count: int) -> list[Any]:
        values: list[Any] = []
        for step in self._steps:
            if isinstance(step, Given):
                values.append(self._extended(step, count))
                continue
            try:
                values.append(step.function(*(values[position] for position in step.operands)))
            except (ArithmeticError, TypeError, ValueError):
                values.append(None)
        return values

    def _extended(self, given: Given, count: int) -> float:
        """Along the line through its values in the two trials."""
        half = self._at_half.get(given.place, given.value)
        if half == given.value:
            return half
        growth = (given.value - half) * (count - self._few)
        return half + (-(-growth // self._few) if type(growth) is int else growth / self._few)


class Thresholds:
    """Made by a probe that passed on `few` samples and on twice as many."""

    def __init__(self, call: Call, in_dims: InDims, few: int, earlier: Thresholds | None) -> None:
        self._in_dims, self._few = in_dims, few
        self._probed = _Forecast(functools.partial(trial.run, call, in_dims), few)
        self._branches: frozenset[Hashable] = self._probed.branches
        if earlier:
            self._branches |= earlier._branches
        self._forecasts = {self._shapes(call): self._probed}

    def takes_a_new_branch(self, call: Call) -> bool:
        """Whether a test on another size, such as the length, calls for a new probe."""
        return not self._forecast(call).branches <= self._branches

    def cover(self, call: Call, counts: Iterable[int]) -> bool:
        """Whether all tests come out for these numbers of samples as they did in the probe."""
        return all(map(self._forecast(call).covers, counts))

    def _forecast(self, call: Call) -> _Forecast:
        if not self._branches:
            return self._probed
        shapes = self._shapes(call)
        if shapes not in self._forecasts:
            if len(self._forecasts) > _MOST_SHAPES:
                self._forecasts.clear()
            run = functools.partial(trial.run, call, self._in_dims)
            few = min(self._few, self._in_dims.samples(call.inputs()))
            try:
                self._forecasts[shapes] = _Forecast(run, few)
            except RuntimeError as error:
                if not is_oom(error):
                    raise
                clear_frames(error)
                self._forecasts[shapes] = self._probed
        return self._forecasts[shapes]

    def _shapes(self, call: Call) -> Hashable:
        return tuple(
            tuple(size for index, size in enumerate(extent(leaf)) if index != dim)
            for leaf, dim in zip(call.inputs(), self._in_dims.dims, strict=True)
        )
