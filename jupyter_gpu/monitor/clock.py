"""The time on samples and marks."""

from __future__ import annotations

import time


def now() -> float:
    """Seconds since the epoch. Call it as `clock.now()`, so that a test can run a night quickly."""
    return time.time()
