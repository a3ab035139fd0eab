"""Holds DistributedDataParallel's reductions back until the backward has been recorded to its end.

It reduces each bucket of gradients as soon as that is full, and to compute one would take a pass of
its own. It does not wait for a reduction before the backward's end, so that is where they run, in
their order. Any other collective runs at once, after those that are being held.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

from jupyter_gpu.fitting.operators import Operator
from jupyter_gpu.fitting.utils import internals


class HeldReductions:
    def __init__(self, run: Callable[[Any, Operator, Any, dict[str, Any]], Any]) -> None:
        """`run` runs an operator now."""
        self.before_release: Callable[[], None] = lambda: None  # computes all gradients at once
        self._run = run
        self._held: list[tuple[tuple[Any, Operator, Any, Any], torch.futures.Future[Any]]] = []

    def dispatch(self, func: Any, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        """For a collective in a step that is being recorded."""
        if operator.name != "c10d::allreduce" or not _is_the_reducers():
            self.release()
            return self._run(func, operator, args, kwargs)
        if not self._held:  # ahead of the reducer's own callback, which waits for them
            internals.at_the_backwards_end(self.release)
        future: torch.futures.Future[Any] = torch.futures.Future()
        self._held.append(((func, operator, args, kwargs), future))
        return args[0], internals.work_of(future)

    def release(self) -> None:
        held, self._held = self._held, []
        if not held:
            return
        self.before_release()
        with internals.below_autograd():
            started = [(self._run(*call), future) for call, future in held]
            for (tensors, work), future in started:
                internals.wait_for_work(work)
                future.set_result(tensors)


def _is_the_reducers() -> bool:
    """It is the one that calls from C++, in a hook on a weight."""
    return internals.is_accumulating_a_gradient() and internals.is_called_by_autograd()
