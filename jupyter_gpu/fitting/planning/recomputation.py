"""How much of a model that cannot be split is run again in the backward, instead of being paged."""

from __future__ import annotations

from dataclasses import dataclass

_MANY_CALLS = 3  # for one backward. From there on, each call is one block


@dataclass
class Recomputation:
    """It starts with a trial: blocks keep their activations, and are run again all the same.

    If one then gives another result, or fails, nothing is lost, and the model is paged instead.
    """

    is_thorough: bool = False  # whether keeping the last blocks would be too much
    by_call: bool = False
    has_failed: bool = False
    has_passed: bool = False
    _step: int | None = None  # of the trial
    _agreed: bool = False

    def lessons(self) -> Recomputation:
        return Recomputation(self.is_thorough, self.by_call, self.has_failed)

    def is_on_trial(self, step: int) -> bool:
        """Starts the trial, or ends the one of an earlier step."""
        if self._step is None:
            self._step = step
        elif step > self._step and not self.has_passed:
            self.has_passed, self.has_failed = self._agreed, self.has_failed or not self._agreed
        return not (self.has_passed or self.has_failed)

    def verdict(self, agreed: bool) -> None:
        """On one block."""
        self._agreed, self.has_failed = self._agreed or agreed, self.has_failed or not agreed

    def lacked(self, much: bool, calls: int) -> None:
        self.is_thorough |= much
        if calls >= _MANY_CALLS and not self.by_call:
            self.by_call, self.has_passed, self._step, self._agreed = True, False, None, False
