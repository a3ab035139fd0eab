"""How many bytes the pages may take, and how many an operator will add, as the OOMs have shown."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from jupyter_gpu.fitting.paging.store import Store
from jupyter_gpu.fitting.utils import cards
from jupyter_gpu.fitting.utils.errors import Figures

_MOST_KNOWN = 1 << 15
_MOST_GAPS = 16  # the card, divided by that
_LEAST_SPARE, _MOST_SPARE = 1 << 11, 1 << 25


class Room:
    """Until an OOM nothing is known, and nothing is sent away."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.limits: dict[torch.device, int] = {}  # for the pages that were made under the mode
        self.margins: Counter[torch.device] = Counter()  # for temporaries and fragmentation
        self._capacities: dict[torch.device, int] = {}  # of the cards, for this process
        self.drifts = False  # whether a card has been found to hold more than the pages tell
        self._needs: dict[Hashable, int] = {}
        self._with_gaps: set[Hashable] = set()
        self._largest = 0

    def free(self, device: torch.device) -> int:
        return self.limits[device] + self._store.older[device] - self._store.resident(device)

    def margin(self, device: torch.device, key: Hashable = None) -> int:
        """To be kept free, also for the few allocations that pass no dispatch mode."""
        learnt = 0 if key in self._with_gaps else self.margins[device]
        return max(learnt, min(self.limits[device] // 256, _MOST_SPARE), _LEAST_SPARE)

    def shortfall(self, device: torch.device) -> int:
        """If nothing were away but weights."""
        return self._store.gone[device] - self._store.weights_gone[device] - self.free(device)

    def found_free(self, device: torch.device, free: int) -> None:
        self.limits[device] = self._store.resident(device) - self._store.older[device] + free

    def ran_out(self, device: torch.device, figures: Figures) -> int:
        """Returns what is free now."""
        free = figures.free or 0
        if device.type == "cuda":
            expected = self.free(device) if device in self.limits else 0
            self._capacities[device] = cards.limit_and_counters(device)[0]
            self.recount(device)
            self.drifts |= expected > self.free(device) + self.margin(device)
            return self.free(device)
        if device in self.limits and free < self.free(device) <= free + 2 * self._largest:
            free = self.free(device)  # the text counts what the failed operator held by then
        self.found_free(device, free)
        return free

    def recount(self, device: torch.device) -> None:
        """CUDA's allocator may hand out up to 1 MiB more than is asked, which no page shows."""
        if device in self._capacities:
            self.found_free(device, max(0, self._capacities[device] - cards.allocated(device)))

    def look_again(self) -> None:
        """Another process may have come or gone."""
        for device in self._capacities:
            self._capacities[device] = cards.limit_and_counters(device)[0]
            self.recount(device)

    def need(self, key: Hashable, work_out: Callable[[], int | None]) -> int:
        """0 if that cannot be told, so that the operator is simply tried."""
        if key not in self._needs:
            self.made(key, work_out() or 0)
        return self._needs[key]

    def failed(self, key: Hashable, size: int, has_gaps: bool) -> None:
        """It needs that much. With `has_gaps`, that includes what the margin stands for."""
        self.made(key, size)
        if has_gaps:
            self._with_gaps.add(key)

    def found_gaps(self, device: torch.device, free: int) -> None:
        """A weight has found no block in that much. That may happen once, for a large one."""
        most = self._capacities.get(device, 0) // _MOST_GAPS
        self.margins[device] = max(self.margins[device], min(free, most))

    def made(self, key: Hashable | None, size: int) -> None:
        self._largest = max(self._largest, size)
        if key is not None:
            if len(self._needs) > _MOST_KNOWN:
                self._needs.clear()
                self._with_gaps.clear()
            self._needs[key] = max(size, self._needs.get(key, 0))


def key_of(func: Any, args: Any, kwargs: dict[str, Any], operands: list[Tensor]) -> Hashable:
    """Calls with the same key nearly always make results of the same size."""
    lists = [arg for arg in args if isinstance(arg, list | tuple) and arg]
    sizes = [tuple(each) for each in lists if type(each[0]) is int]
    return func, kwargs.get("dtype"), *sizes, *[(tensor.shape, tensor.dtype) for tensor in operands]
