"""`--max-memory`: CUDA's allocator enforces it; on other devices the saved bytes are counted."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import psutil
import torch
from torch import Tensor

from jupyter_gpu.fitting.utils import cards, host, internals
from jupyter_gpu.units import Amount, format_bytes

# For a card's index in CUDA: the bytes that it has free by itself, if its driver would spill.
SpillGuard = Callable[[int], "int | None"]


class _Saved:
    __slots__ = ("share", "tensor", "version")

    def __init__(self, tensor: Tensor, share: _Share | None) -> None:
        self.tensor = tensor.detach()
        self.share = share
        self.version = internals.version(tensor)

    def unpack(self) -> Tensor:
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
        self.limit = amount.of(psutil.virtual_memory().total) if amount else None
        self.used = 0
        self._running = False
        self._seen: set[int] = set()
        self._fractions: dict[int, float] = {}  # what to give each capped card back
        self._shares: weakref.WeakValueDictionary[int, _Share] = weakref.WeakValueDictionary()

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
        cards.empty_cache()  # the limit does not apply to what is cached already
        self._fractions[card] = before
        torch.cuda.set_per_process_memory_fraction(min(1.0, limit / total), card)

    def counts(self, devices: set[torch.device]) -> bool:
        return self.limit is not None and not any(device.type == "cuda" for device in devices)

    def cap(self, devices: set[torch.device]) -> None:
        for device in devices:
            if device.type == "cuda" and device.index not in self._seen:
                self._cap(device.index)

    def counting(self, on_excess: Callable[[BaseException], None]) -> AbstractContextManager[Any]:
        """Within it, what autograd saves is counted. `on_excess` may raise the OOM that it gets."""
        if not torch.is_grad_enabled() or internals.in_transform():
            return nullcontext()
        pack = functools.partial(self._pack, on_excess)
        return torch.autograd.graph.saved_tensors_hooks(pack, _Saved.unpack)

    def _pack(self, on_excess: Callable[[BaseException], None], tensor: Tensor) -> _Saved:
        if not host.is_dense(tensor) or host.is_weight(tensor):
            return _Saved(tensor, None)
        size = host.counted_bytes(tensor)
        key = hash((id(internals.storage_of(tensor)), size))
        share = self._shares.get(key)
        room = max(0, (self.limit or 0) - self.used)
        if share is None and size <= room:
            share = self._shares[key] = _Share(self, size)
        elif share is None:
            text = (
                f"Out of memory under --max-memory. Tried to allocate {size} bytes for the "
                f"backward. The budget has a total capacity of {self.limit} bytes of which "
                f"{room} bytes is free."
            )
            on_excess(torch.OutOfMemoryError(text))
        return _Saved(tensor, share)
