"""What the user has asked for."""

from __future__ import annotations

from dataclasses import dataclass

from jupyter_gpu.units import Amount

_LEAST_BUDGET = 1 << 10  # bytes. Below that, a unit was left out


@dataclass(frozen=True)
class Options:
    """Those of the magic, parsed."""

    micro_batch: int | None = None
    max_memory: Amount | None = None
    exact: bool = False
    batch_size: int | None = None

    def check(self) -> None:
        """Raises ValueError for one that is well formed and makes no sense."""
        size = self.max_memory and self.max_memory.size
        if size and size < _LEAST_BUDGET:
            raise ValueError(
                f"a budget of {size} byte{'s' * (size != 1)} has no room for a step. "
                f"For {size} gigabyte{'s' * (size != 1)}, write '{size}GB'"
            )
