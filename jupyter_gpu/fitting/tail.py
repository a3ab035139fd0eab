"""Keeps the last cut's graph for the backward, where the loss leaves room for it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from jupyter_gpu.fitting import host, internals
from jupyter_gpu.fitting.split import Split


class Tail:
    """Follows the latest split call, and measures what the code up to its backward allocates."""

    def __init__(self) -> None:
        self._job: Callable[[], Split | None] = lambda: None
        self.measuring = False
        self._total = self._largest = 0

    def follow(self, job: Split) -> None:
        self._job, self.measuring = weakref.ref(job), True
        self._total, self._largest = 0, int(job.layout.cost.main_output * job.plan.work)
        job.keeps_tail = job.site.has_room_for_tail(job.plan)
        job.site.loss_bytes = None  # until a backward follows with no other call between

    def note(self, result: Any) -> None:
        if type(result) is Tensor and host.is_dense(result) and internals.base_of(result) is None:
            self._total += result.nbytes
            self._largest = max(self._largest, result.nbytes)

    def reach_backward(self) -> None:
        if self.measuring and (job := self._job()):
            job.site.loss_bytes = (self._total + 2 * self._largest) / job.plan.work
        self.measuring = False

    def let_go(self, for_good: bool = False) -> bool:
        """Returns whether a graph was freed."""
        job, self.measuring = self._job(), False
        return job is not None and job.drop_tail(for_good)
