"""Keeps the last micro-batch's graph for the backward, where the loss leaves room for it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from jupyter_gpu.fitting.microbatch.job import Job
from jupyter_gpu.fitting.planning import MicroBatch, Site
from jupyter_gpu.fitting.utils import host, internals


class LastChunk:
    """Follows the latest split call, and measures what the code up to its backward allocates."""

    def __init__(self) -> None:
        self._job: Callable[[], Job | None] = lambda: None
        self.measuring = False
        self._total = self._largest = 0

    def follow(self, job: Job, site: Site, plan: MicroBatch) -> None:
        self._job, self.measuring = weakref.ref(job), True
        self._site, self._work = site, plan.work
        self._total, self._largest = 0, int(plan.spec.cost.main_output * plan.work)
        job.keeps_last = site.keeps_last_chunk(plan)

    def note(self, result: Any) -> None:
        if type(result) is Tensor and host.is_dense(result) and internals.base_of(result) is None:
            self._total += result.nbytes
            self._largest = max(self._largest, result.nbytes)

    def reach_backward(self) -> None:
        if self.measuring and self._job():
            self._site.measured_loss((self._total + 2 * self._largest) / self._work)
        self.measuring = False

    def let_go(self, for_good: bool = False) -> bool:
        """Returns whether a graph was freed."""
        job, self.measuring = self._job(), False
        return job is not None and job.drop_last(for_good)
