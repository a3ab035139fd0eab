"""When a live view may send its next update.

While a browser is connected, that is every second. While it is away, the server keeps every
message, and later replays them through its rate limit. Past about 3,000 it drops the user's own
output. So a view that is not known to be watched slows down as it ages, and it pays for each
message, which keeps any view under 2,000 in 24 hours. A small reserve of those pays for news that
should not wait.

Colab and Kaggle cannot load the server extension that says who watches, so there a view has a
longest gap instead.
"""

from __future__ import annotations

import math

HOSTED_GAP_S = 4  # with a sample that comes late, the wait is still under 5 s
_BRISK_UNTIL_S = 90  # an update a second
_STEADY_UNTIL_S = 240  # an update every two
_AGE_PER_MESSAGE = 150  # after that, a message buys a wait of this fraction of the view's age
_LONGEST_PER_MESSAGE_S = 118
_RESERVE = 120  # messages
_S_PER_RESERVED = 1800  # in which it gets one back


class Pacer:
    def __init__(self, interval: float | None, longest_gap: float = math.inf) -> None:
        self.period = min(interval or 1, 1)  # of the samples
        self.is_watched = False
        self._interval = interval
        self._longest_gap = longest_gap
        self._born = self._last = self._earned_gap = 0.0
        self._reserve = float(_RESERVE)

    @property
    def gap(self) -> float:
        return self._interval or (
            1 if self.is_watched else min(self._earned_gap, self._longest_gap)
        )

    def restart(self, now: float) -> None:
        self._born = self._last = now
        self._earned_gap = 1

    def due(self, now: float) -> bool:
        return now - self._last >= self.gap - self.period / 2  # samples come a little off time

    def affords_news(self, *, major: bool) -> bool:
        """Minor news leaves half of the reserve alone."""
        return self.is_watched or self._reserve > (0 if major else _RESERVE / 2)

    def spend(self, now: float, messages: int) -> None:
        is_early = not (self.is_watched or self.due(now))
        earned = (now - self._last) / _S_PER_RESERVED
        self._reserve = min(self._reserve + earned, _RESERVE) - messages * is_early
        age, self._last = now - self._born, now
        if age < _STEADY_UNTIL_S:
            self._earned_gap = 1 if age < _BRISK_UNTIL_S and messages <= 2 else 2
        else:
            self._earned_gap = messages * min(age / _AGE_PER_MESSAGE, _LONGEST_PER_MESSAGE_S) + 1
