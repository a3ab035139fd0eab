"""Whether a split call can do without its second forward, as its earlier steps have shown."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


class Use(enum.Enum):
    OFF = enum.auto()  # until a backward shows that it would have served
    ON = enum.auto()
    NEVER = enum.auto()  # it has done harm, or been of no use


@dataclass
class OnePass:
    """Two bets that the next step is like the last one.

    To `defer` is to return placeholders, in the hope that a built-in loss is their first use. An
    `early` gradient is taken at that loss, in the hope that the backward starts from it alone.
    """

    defer: Use = Use.OFF
    early: Use = Use.OFF
    _terms_unused: bool = False  # the last backward passed by the losses that the model computed
    _grad_output: Tensor | None = None  # what the loss's total got in the last backward

    @property
    def uses_terms(self) -> bool:
        return not self._terms_unused or self.defer is Use.NEVER

    def note_terms(self, used: bool) -> None:
        self._terms_unused = not used

    def _set_early(self, on: bool) -> None:
        if self.early is not Use.NEVER:
            self.early = Use.ON if on else Use.OFF

    def step_ended(self, in_builtin_loss: Callable[[], bool]) -> None:
        if self.defer is Use.OFF and in_builtin_loss():
            self.defer = Use.ON
            self._set_early(True)

    def take_early(self) -> Tensor | None:
        """The grad_output to expect, if it is known. The bet is off until a backward renews it."""
        self.early = Use.OFF
        return self._grad_output

    def backward_started(self, alone: bool, grad_output: Tensor | None) -> None:
        self._set_early(alone)
        self._grad_output = grad_output

    def allow_early(self) -> None:
        self._set_early(True)

    def forbid_early(self) -> None:
        self.early = Use.NEVER

    def placeholders_were_no_use(self) -> None:
        if self.defer is Use.ON:
            self.defer = Use.NEVER

    def forbid_placeholders(self) -> None:
        self.defer = Use.NEVER
