"""`--max-memory`: CUDA's allocator enforces it; on other devices the saved bytes are counted."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import psutil
import torch
from torch import Tensor

from jupyter_gpu.fitting.planning import memory
from jupyter_gpu.fitting.utils import cards, graph, host, internals
from jupyter_gpu.units import Amount, format_bytes

# For a card's index in CUDA: the bytes that it has free by itself, if its driver would spill.
SpillGuard = Callable[[int], "int | None"]
_NOTHING = nullcontext()


def is_over_budget(error: BaseException) -> bool:
    """Whether it comes from the count of saved bytes, rather than from an allocator."""
    return "--max-memory" in str(error)


class _Saved:
    __slots__ = ("__weakref__", "number", "share", "tensor", "version")

    def __init__(self, tensor: Tensor, share: object) -> None:
        self.tensor: Tensor | None = tensor.detach()
        self.share, self.version = share, internals.version(tensor)
        self.number = internals.next_sequence_number()

    def unpack(self) -> Tensor:
        if self.tensor is None:
            raise graph.Dropped
        if internals.version(self.tensor) != self.version:  # hooks switch off autograd's own check
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: a tensor of shape {list(self.tensor.shape)}"
            )
        return self.tensor


class _Share:
    """One storage's part of the budget, given back when nothing saves it any more."""

    def __init__(self, budget: Budget, size: int) -> None:
        self._budget, self._size = budget, size
        budget.used += size

    def __del__(self) -> None:
        self._budget.used -= self._size


class Budget:
    """One cell's limit, from `--max-memory` or from the guard against a driver that spills."""

    def __init__(
        self, amount: Amount | None, guard: SpillGuard | None, say: Callable[[str], None]
    ) -> None:
        self._amount, self._guard, self._say = amount, guard, say
        self.active = bool(amount or guard)
        self.limit = amount.of(psutil.virtual_memory().total) if amount else None
        self.used = 0
        self._running = False
        self._seen: set[int] = set()
        self._fractions: dict[int, float] = {}  # what to give each capped card back
        self._shares: weakref.WeakValueDictionary[int, _Share] = weakref.WeakValueDictionary()
        self._saved: weakref.WeakSet[_Saved] = weakref.WeakSet()

    def start(self) -> None:
        """Does not start CUDA: the cell may be about to choose its cards."""
        self._running = True
        if self._amount:
            internals.once_cuda_has_started(self._cap_current)

    def _cap_current(self) -> None:
        if self._running:
            self._cap(torch.cuda.current_device())

    def stop(self) -> None:
        self._running = False
        for card, fraction in list(self._fractions.items()):
            torch.cuda.set_per_process_memory_fraction(fraction, card)
            del self._fractions[card]

    def _cap(self, card: int) -> None:
        self._seen.add(card)
        free = None
        if self._guard and not self._amount:
            with suppress(Exception):  # a fault in the monitor must not cost the cell
                free = self._guard(card)
        if not self._amount and free is None:
            return
        cards.lift_headroom(torch.device("cuda", card))  # or that limit would be the one to restore
        before, total = cards.fraction(card), torch.cuda.mem_get_info(card)[1]
        if self._amount:
            limit = self._amount.of(total)
        else:
            limit = min((free or 0) + torch.cuda.memory_reserved(card), int(before * total))
            self._say(
                f"--max-memory is {format_bytes(limit)}, what GPU {card} has free: past that, "
                "this driver would spill into system RAM and training would crawl."
            )
        memory.empty_cache()  # the limit does not apply to what is cached already
        self._fractions[card] = before
        torch.cuda.set_per_process_memory_fraction(min(1.0, limit / total), card)

    def counts(self, devices: set[torch.device]) -> bool:
        return self.limit is not None and not any(device.type == "cuda" for device in devices)

    def around(self, devices: set[torch.device]) -> AbstractContextManager[Any]:
        """The surroundings for a model's forward on these devices."""
        for device in devices:
            if device.type == "cuda" and device.index not in self._seen:
                self._cap(device.index)
        if self.counts(devices) and torch.is_grad_enabled():
            return torch.autograd.graph.saved_tensors_hooks(self._pack, _Saved.unpack)
        return _NOTHING

    def room(self) -> int:
        return max(0, (self.limit or 0) - self.used)

    def _pack(self, tensor: Tensor) -> _Saved:
        share = None
        if host.is_dense(tensor) and not host.is_weight(tensor):
            size = host.counted_bytes(tensor)
            key = hash((id(internals.storage_of(tensor)), size))
            share = self._shares.get(key)
            if share is None:
                if size > self.room():
                    raise torch.OutOfMemoryError(
                        f"Out of memory under --max-memory. Tried to allocate {size} bytes for the "
                        f"backward. The budget has a total capacity of {self.limit} bytes of which "
                        f"{self.room()} bytes is free."
                    )
                share = self._shares[key] = _Share(self, size)
        saved = _Saved(tensor, share)
        self._saved.add(saved)
        return saved

    def drop(self, since: int, until: int) -> None:
        for saved in list(self._saved):
            if since < saved.number <= until:
                saved.tensor = saved.share = None
