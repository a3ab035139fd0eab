"""Remembers how attention has drawn from each state of the generator.

A checkpoint, or a loop that caches gradients, sets the generator back to get the same masks again.
Ours may differ from the kernel's own, and a checkpoint has to save the same tensors twice. So a
state has to be served by whichever served it first.
"""

from __future__ import annotations

from collections import OrderedDict

import torch

_MOST_KNOWN = 1 << 16


def _state() -> tuple[tuple[int, int], int]:
    """The current card with its seed, and the offset."""
    card = torch.cuda.current_device()
    generator = torch.cuda.default_generators[card]
    return (card, generator.initial_seed()), generator.get_offset()


class Draws:
    def __init__(self) -> None:
        self._reached: OrderedDict[tuple[int, int], int] = OrderedDict()  # offsets, by the seed
        self._by_sample: OrderedDict[tuple[tuple[int, int], int], None] = OrderedDict()

    def note(self) -> None:
        """After a model call: every state up to this one has been used."""
        if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
            seed, offset = _state()
            self._reached[seed] = max(offset, self._reached.get(seed, 0))
            if len(self._reached) > _MOST_KNOWN:
                self._reached.popitem(last=False)

    def is_by_sample(self, if_new: bool) -> bool:
        """For a call that is about to draw."""
        seed, offset = state = _state()
        if if_new and offset >= self._reached.get(seed, 0):
            self._by_sample[state] = None
            if len(self._by_sample) > _MOST_KNOWN:
                self._by_sample.popitem(last=False)
        return state in self._by_sample
