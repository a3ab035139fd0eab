"""When a live view may send its next update.

While the browser is away, the server keeps every message, and later replays them through its rate
limit. Past about 3,000 it drops the user's own output. So a view starts fast and slows down, and
it pays for each message, which keeps any view under 2,000 in 24 hours.
"""

from __future__ import annotations

_BRISK_UNTIL_S = 90  # an update a second
_STEADY_UNTIL_S = 240  # an update every two
_AGE_PER_MESSAGE = 150  # after that, a message buys a wait of this fraction of the view's age
_LONGEST_PER_MESSAGE_S = 120


class Pacer:
    def __init__(self, interval: float | None) -> None:
        self.period = min(interval or 1, 1)  # of the samples
        self.gap = 0.0
        self._interval = interval
        self._born = self._last = 0.0

    def restart(self, now: float) -> None:
        self._born = self._last = now
        self.gap = self._interval or 1

    def due(self, now: float) -> bool:
        return now - self._last >= self.gap - self.period / 2  # samples come a little off time

    def spend(self, now: float, messages: int) -> None:
        age = now - self._born
        self._last = now
        if self._interval:
            self.gap = self._interval
        elif age < _STEADY_UNTIL_S:
            self.gap = 1 if age < _BRISK_UNTIL_S and messages <= 2 else 2
        else:
            self.gap = messages * min(age / _AGE_PER_MESSAGE, _LONGEST_PER_MESSAGE_S) + 1
