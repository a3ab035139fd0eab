"""Copies pages to the card before they are needed, on a stream of their own.

Such a page is still away. Its bytes arrive in a buffer beside it, and `Store.fetch` takes them from
there. So a wrong guess can be dropped at any time, and nothing else has to know of it.

    the second stream waits for the first      whose kernels may have used that buffer's memory
    it copies, and records an event
    the first stream waits for that event      before the buffer is read, or freed
"""

from __future__ import annotations

from collections import Counter, deque
from typing import NamedTuple

import torch
from torch import Tensor

from jupyter_gpu.fitting.paging.buffers import Buffers, Storage
from jupyter_gpu.fitting.utils import host

_MOST_STAGED = 3  # pinned buffers for sources that are not pinned themselves
_PAUSE = 64  # tries that are left out, after one has found no block


class _Arrival(NamedTuple):
    data: Tensor
    event: torch.cuda.Event
    source: Storage  # which must not be used for anything else until then


class Ahead:
    def __init__(self, of_pages: Buffers) -> None:
        self.arriving: dict[int, _Arrival] = {}  # by the page's key
        self.held: Counter[torch.device] = Counter()
        self._of_pages = of_pages
        # The host writes to these at once. A page's block may still have a copy queued.
        self._staging = Buffers()
        self._streams: dict[torch.device, torch.cuda.Stream] = {}
        self._staged: deque[tuple[torch.cuda.Event, Tensor]] = deque()
        self._largest = self._pause = 0

    def start(self, key: int, source: Storage, card: torch.device) -> None:
        """Unless the card has no block for it."""
        if self._pause:
            self._pause -= 1
            return
        values = host.as_bytes(source, source.device)
        try:
            data = torch.empty_like(values, device=card)
        except torch.OutOfMemoryError:
            self._pause = _PAUSE
            return
        staged = None if self._of_pages.is_pinned(source) else self._stage(values, card)
        if card not in self._streams:
            self._streams[card] = torch.cuda.Stream(card)
        stream, event = self._streams[card], torch.cuda.Event()
        # Entered first, so that an interrupt cannot free the buffer under the copy.
        self.arriving[key] = _Arrival(data, event, source)
        self.held[card] += data.nbytes
        stream.wait_stream(torch.cuda.current_stream(card))
        try:
            with torch.cuda.stream(stream):
                data.copy_(values if staged is None else staged, non_blocking=True)
            event.record(stream)
        except BaseException:
            stream.synchronize()
            self.take(key)
            raise
        if staged is not None:
            self._staged.append((event, staged))

    def _stage(self, values: Tensor, card: torch.device) -> Tensor | None:
        """From other memory the driver would keep the host until the copy is done."""
        # This is what keeps the host from running far ahead of the card.
        while self._staged and (len(self._staged) >= _MOST_STAGED or self._staged[0][0].query()):
            event, _ = self._staged[0]
            if not event.query():
                event.synchronize()
            self._staged.popleft()
        self._largest = max(self._largest, values.nbytes)  # one size, so that they are used again
        if (buffer := self._staging.take_pinned(self._largest, card)) is None:
            return None
        return host.as_bytes(buffer, buffer.device)[: values.nbytes].copy_(values)

    def take(self, key: int) -> Tensor | None:
        """Its bytes on the card, if they were sent for. The current stream may use them."""
        if (arrival := self.arriving.get(key)) is None:
            return None
        card = arrival.data.device
        arrival.event.wait(torch.cuda.current_stream(card))
        del self.arriving[key]
        self.held[card] -= arrival.data.nbytes
        return arrival.data

    def drop_all(self) -> int:
        """Returns the bytes that have come free."""
        size = self.held.total()
        for key in list(self.arriving):
            self.take(key)
        return size

    def close(self) -> None:
        self.drop_all()
        for stream in self._streams.values():
            stream.synchronize()
        self._staged.clear()
        self._staging.close()
