"""Whether a forward still does the same when it is run again in the backward."""

from __future__ import annotations

from typing import Any

from torch import nn

from jupyter_gpu.fitting.capture import Call
from jupyter_gpu.fitting.verify import Proof

CHANGES = "something that its forward reads changes before the backward"


class Trial:
    """Only a step that paging has carried can be tried, since it does not rely on the answer.

    The step that ran out of memory is rehearsed after its backward. If the next step's proof has
    the same operators, that settles it. Two batches may differ for other reasons, so otherwise the
    next step is paged too, and is compared with its own proof.
    """

    def __init__(self) -> None:
        self.is_due = self.has_failed = False
        self._has_passed = False
        self._after: frozenset[int] | None = None
        self._waiting: tuple[int, frozenset[int], list[Any]] | None = None

    def was_paged(self, call: Call) -> None:
        """PyTorch's own layers read nothing but their arguments and attributes."""
        is_custom = call.anatomy.is_custom and not isinstance(call.module, nn.DataParallel)
        self.is_due = is_custom and not (self._has_passed or self.has_failed)

    def cannot_page(self) -> None:
        self.is_due, self._waiting = False, None

    def allows(self, call: Call, proof: Proof) -> bool:
        """If not, this call is on trial."""
        if self.is_due and proof.digests == self._after:
            self._has_passed, self.is_due = True, False
        if self.is_due and proof.serial == call.serial:
            self._waiting = call.serial, proof.digests, list(call.leaves)
            return False
        return True

    def arguments_of(self, call: Call) -> list[Any] | None:
        return self._waiting[2] if self._waiting and self._waiting[0] == call.serial else None

    @property
    def needs_a_rehearsal(self) -> bool:
        return self.is_due and self._after is None and self._waiting is None

    def rehearsed(self, call: Call, digests: frozenset[int]) -> None:
        """After that call's backward."""
        self._after = digests
        if self._waiting and self._waiting[0] == call.serial:
            self._has_passed = digests == self._waiting[1]
            self.has_failed, self.is_due, self._waiting = not self._has_passed, False, None
