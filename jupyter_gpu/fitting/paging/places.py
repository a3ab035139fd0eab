"""Where a page waits. In the order of choice:

a card that nobody uses     any page
the file that it came from  a weight that has not changed
host RAM                    any page. Weights take at most half of what is free
a scratch file              weights, and what may yet become one
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import suppress

import torch

from jupyter_gpu import ram
from jupyter_gpu.fitting.paging.buffers import Buffers, Storage
from jupyter_gpu.fitting.paging.files import ModelFiles, Scratch
from jupyter_gpu.fitting.utils import cards, host, internals

# The indices in CUDA of the cards that may be borrowed. None if the driver does not tell.
IdleCards = Callable[[], "list[int] | None"]

_LEFT_FREE = 0.05  # of a borrowed card
_UNUSED = 0.95  # of a card is free, if no more than our own context is on it


class Places:
    def __init__(self) -> None:
        self.buffers = Buffers()
        self.files = ModelFiles()
        self.scratch = Scratch()
        self.find_idle_cards: IdleCards = list
        self.borrowed: set[torch.device] = set()
        self._idle: list[int] | None = None
        self._has_looked = False
        self._weights_in_ram: weakref.WeakKeyDictionary[Storage, int] = weakref.WeakKeyDictionary()

    def look_again(self) -> None:
        """Between cells, in which others may have come."""
        self._has_looked = False

    def for_any_page(self, size: int, device: torch.device, pinned: bool) -> Storage | None:
        found = self.on_an_idle_card(size, device)
        if found is None:
            found = self.buffers.take(size, device if pinned and device.type == "cuda" else None)
        if found is None and self._idle is None:
            found = self._on_a_card_that_looks_empty(size, device)
        return found

    def for_a_weight(self, size: int, card: torch.device | None) -> Storage | None:
        """In RAM or a scratch file. Activations and optimizer state have only RAM."""
        found = None
        left_to_others = sum(self._weights_in_ram.values()) + size  # as much as weights take
        if host.has_room(size + left_to_others):
            found = self.buffers.take(size, card)
        if found is None and (in_scratch := self.scratch.take(size)) is not None:
            return in_scratch
        found = self.buffers.take(size, None) if found is None else found
        if found is not None:
            self._weights_in_ram[found] = size
        return found

    def room_for_weights(self, device: torch.device) -> dict[str, int]:
        """The bytes that each place could still take, by its name."""
        idle = sum(max(_spare_on(card), 0) for card in self._idle_beside(device))
        in_ram = max(ram.available() - host.reserve(), 0)
        return {"on idle GPUs": idle, "in host memory": in_ram, "on disk": self.scratch.room()}

    def name_of(self, copy: Storage) -> str:
        if copy.device.type == "cuda":
            return f"the idle {copy.device}"
        if self.files.has(copy):
            return "the model's files"
        return "a scratch file" if self.scratch.has(copy) else "host memory"

    def stop_borrowing(self) -> None:
        self._has_looked, self._idle = True, []

    def give_back(self) -> None:
        self.buffers.close()
        if self.borrowed:
            cards.empty_cache()

    def _idle_beside(self, device: torch.device) -> list[torch.device]:
        if not _has_neighbours(device):
            return []
        if not self._has_looked:
            self._has_looked, self._idle = True, []
            with suppress(Exception):  # a fault in the monitor must not cost the step
                self._idle = self.find_idle_cards()
        found = (torch.device("cuda", index) for index in self._idle or ())
        return [card for card in found if card != device and self._is_not_at_work(card)]

    def _is_not_at_work(self, card: torch.device) -> bool:
        """For this process. Once it is borrowed, what is on it is ours."""
        return card in self.borrowed or not cards.allocated(card)

    def on_an_idle_card(self, size: int, device: torch.device) -> Storage | None:
        return self._on_one_of(self._idle_beside(device), size)

    def _on_a_card_that_looks_empty(self, size: int, device: torch.device) -> Storage | None:
        """The last resort, without NVML. To ask CUDA instead makes a context on each card."""
        if not _has_neighbours(device):
            return None
        others = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
        others = [card for card in others if card != device and self._is_not_at_work(card)]
        return self._on_one_of([card for card in others if self._looks_empty(card)], size)

    def _looks_empty(self, card: torch.device) -> bool:
        free, total = torch.cuda.mem_get_info(card)
        return card in self.borrowed or free > _UNUSED * total

    def _on_one_of(self, idle: list[torch.device], size: int) -> Storage | None:
        for card in idle:
            with suppress(torch.OutOfMemoryError):
                if size <= _spare_on(card):
                    found = torch.empty(size, dtype=torch.uint8, device=card)
                    self.borrowed.add(card)
                    return internals.storage_of(found)
        return None


def _has_neighbours(device: torch.device) -> bool:
    return device.type == "cuda" and cards.are_several() and not cards.is_one_of_several_ranks()


def _spare_on(card: torch.device) -> int:
    return cards.unallocated(card) - int(_LEFT_FREE * torch.cuda.mem_get_info(card)[1])
