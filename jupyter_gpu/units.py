"""Amounts of memory, as people type and read them."""

from __future__ import annotations

import re
import reprlib
from dataclasses import dataclass

LARGEST_COUNT = 10**9  # of samples in a batch

_LARGEST_SIZE = 2**60
_PREFIXES = "KMGT"
_AMOUNT = re.compile(r"(\d+(?:\.\d*)?|\.\d+)\s*(?:(%)|([kmgt])(?:i?b)?|b)", re.IGNORECASE)


@dataclass(frozen=True)
class Amount:
    """Either a number of bytes or a share of a device."""

    size: int | None = None
    share: float | None = None

    def of(self, total: int) -> int:
        return self.size if self.size is not None else int(total * (self.share or 0))


def parse_amount(text: str) -> Amount:
    """Reads `6GB`, `6 gb`, `6GiB` or `80%`. A GB is 2**30 bytes, as on the card's box."""
    match = _AMOUNT.fullmatch(text.strip())
    if match:
        number, percent, prefix = float(match[1]), match[2], match[3]
        size = number * 1024 ** (_PREFIXES.index(prefix.upper()) + 1 if prefix else 0)
        if percent and 0 < number <= 100:
            return Amount(share=number / 100)
        if not percent and 1 <= size <= _LARGEST_SIZE:  # enough digits make a float infinite
            return Amount(size=int(size))
    raise ValueError(
        f"{reprlib.repr(text)} is not an amount of memory: use a form such as 6GB, 500MiB or 80%"
    )


def format_bytes(size: float) -> str:
    """`1536` gives `1.5 KiB`."""
    for power in range(len(_PREFIXES), 0, -1):
        scaled = size / 1024**power
        if abs(scaled) >= 1:
            return f"{scaled:.{0 if abs(scaled) >= 100 else 1}f} {_PREFIXES[power - 1]}iB"
    return f"{size:.0f} B"
