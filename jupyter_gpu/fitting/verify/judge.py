"""Decides whether trial runs agree, up to rounding."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from jupyter_gpu.fitting.batching import InDims
from jupyter_gpu.fitting.utils import tolerances
from jupyter_gpu.fitting.utils.errors import CannotSplit
from jupyter_gpu.fitting.verify.trial import Trial

MIXES = "it mixes the samples of a batch"
_NOISE_MARGIN = 8
_LOOSEST = 0.25
_GRADIENT_FLOOR = 0.02  # a rounding error can flip a ReLU, and with it a part of the gradient


class Disagreement(CannotSplit):
    """The samples did run apart, so this says more than an error from a wrong guess."""


class Judge:
    """Compares with a trial. Beyond a tight bound, the tolerance is the noise that is measured."""

    def __init__(self, reference: Trial, disturb: Callable[[], Trial]) -> None:
        self._reference, self._disturb = reference, disturb
        self._disturbed: Trial | None = None
        self._base = min(tolerances.tolerance(reference.trace.eps), 1e-4)

    def _noisy(self) -> Trial:
        self._disturbed = self._disturbed or self._disturb()
        return self._disturbed

    def _check(self, got: Tensor, expected: Tensor, noise: Callable[[], float]) -> None:
        gap = tolerances.distance(got, expected)
        if gap <= self._base:
            return
        if not expected.is_floating_point() and not expected.is_complex():
            # An argmax can fall the other way on a near tie.
            if got.shape == expected.shape and (got != expected).double().mean() <= min(
                50 * self._reference.trace.eps, 0.05
            ):
                return
        elif gap <= min(_NOISE_MARGIN * max(noise(), self._reference.trace.eps / 2), _LOOSEST):
            return
        raise Disagreement(MIXES)

    def values(self, got: Tensor, index: int, other: Trial | None = None) -> None:
        value = self._reference.outputs[index]
        self._check(
            got,
            other.outputs[index] if other else value,
            lambda: tolerances.distance(self._noisy().outputs[index], value),
        )

    def total(self, got: Tensor, index: int, other: Trial | None = None) -> None:
        value = self._reference.totals[index]
        self._check(
            got,
            other.totals[index] if other else value,
            lambda: tolerances.distance(self._noisy().totals[index], value),
        )

    def gradients_match(self, parts: list[Trial], in_dims: InDims) -> bool:
        expected = _gradients([self._reference], in_dims)
        got = _gradients(parts, in_dims)
        sizes = sorted(float(gradient.norm()) for gradient in expected.values()) or [0.0]
        eps = self._reference.trace.eps
        floor = _GRADIENT_FLOOR if eps > 1e-12 else 1e-7
        for key in expected.keys() | got.keys():
            value = expected[key] if key in expected else torch.zeros_like(got[key])
            gap = float((got.get(key, 0) - value).norm())
            # A gradient that is zero in theory, like a key bias's, is all rounding error.
            allowed = floor * float(value.norm()) + tolerances.tolerance(eps) * sizes[-1] / 10
            if gap > allowed:
                noise = _gradients([self._noisy()], in_dims).get(key, value) - value
                if gap > allowed + _NOISE_MARGIN * float(noise.norm()):
                    return False
        return True


def _gradients(parts: list[Trial], in_dims: InDims) -> dict[int, Tensor]:
    found: dict[int, Tensor] = {}
    for part in parts:
        for key, sketch in part.gradients.items():
            found[key] = found.get(key, 0) + tolerances.wide(sketch)
    for key in set.intersection(*(set(part.input_gradients) for part in parts)):
        slices = [tolerances.wide(part.input_gradients[key]) for part in parts]
        found[key] = torch.cat(slices, in_dims.dims[key] or 0)
    return found
