"""Code that is said to keep samples apart, such as a Triton kernel's Function, as one operator.

Its operators cannot be followed, so it is itself called on each micro-batch. Nothing is known of it
but what a trial on two made-up samples shows: its results' shapes, the memory that it takes, and
whether the claim is plainly false.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jupyter_gpu.fitting.layers.by_sample import KERNELS, SHARED, Kernel, Layer
from jupyter_gpu.fitting.programs import View
from jupyter_gpu.fitting.utils import internals, rng

_TOLERANCE = 0.03  # wide enough for kernels in 16 bits, which differ with the number of rows

_numbers = itertools.count()
_alive: weakref.WeakValueDictionary[int, RowWise] = weakref.WeakValueDictionary()


class NotRowWise(Exception):
    """Its text completes "since ..."."""


class _Trial(NamedTuple):
    results: list[Tensor]
    gradients: list[Tensor | None]  # of each input
    saved: int  # bytes


@dataclass(eq=False)
class RowWise:
    """One kind of call. `try_out` fills in the rest."""

    function: Callable[[list[Tensor]], Any]
    is_cut: list[bool]  # whether each input has the samples, along its first dimension
    autocast: torch.dtype | None
    is_a_tuple: bool = False
    layouts: list[View] = field(default_factory=list)  # of its results, for two samples
    has_gradient: list[bool] = field(default_factory=list)  # each of its results, then each input
    saved_by_a_row: int = 0  # bytes
    number: int = field(default_factory=_numbers.__next__)

    def __repr__(self) -> str:
        """How it passes through the operator. Whoever records that has to keep it alive."""
        return str(self.number)

    def __call__(self, inputs: list[Tensor]) -> Any:
        of_results, of_inputs = self.has_gradient[: -len(inputs)], self.has_gradient[-len(inputs) :]
        rows = [x for x, is_cut in zip(inputs, self.is_cut, strict=True) if is_cut]
        workspace = sum(x.nbytes for x in rows) + len(rows[0]) * self.saved_by_a_row
        dims = [0 if is_cut else SHARED for is_cut in self.is_cut]
        layer = Layer(
            "row_wise", (self,), dims, [0] * len(self.layouts), 1, workspace, 2 * workspace
        )
        results = _detached(layer(*_detached(inputs, of_inputs)), of_results)
        return tuple(results) if self.is_a_tuple else results[0]

    def run(self, inputs: list[Tensor]) -> list[Tensor]:
        """On copies of the rows, since such kernels save memory by writing over them."""
        pairs = zip(inputs, self.is_cut, strict=True)
        inputs = [x.clone() if is_cut else x for x, is_cut in pairs]
        device = inputs[self.is_cut.index(True)].device.type
        with torch.autocast(device, self.autocast, bool(self.autocast), cache_enabled=False):
            returned = self.function(inputs)
        self.is_a_tuple = type(returned) is tuple
        results = list(returned) if self.is_a_tuple else [returned]
        if not all(isinstance(result, Tensor) for result in results):
            raise NotRowWise("it returns something other than tensors")
        for result in results:
            if any(result is x for x in inputs):
                raise NotRowWise("it changes an input in place")
            if result.requires_grad:
                result.register_hook(lambda seed: seed if seed is None else seed.clone())
        return results

    def try_out(self, inputs: list[Tensor]) -> None:
        """For real. Of the inputs that are cut, only the shapes are read."""
        device = inputs[self.is_cut.index(True)].device
        generator = torch.Generator(device).manual_seed(0)
        before = rng.RngState(rng.generators([device], host=False))
        with internals.with_autograd():
            made_up = [
                _made_up(x, generator) if is_cut else _spared(x)
                for x, is_cut in zip(inputs, self.is_cut, strict=True)
            ]
            wanted = [x.requires_grad for x in inputs]
            try:
                both, second = (self._trial(made_up, wanted, first) for first in (0, 1))
            finally:
                if has_drawn := before.torch_has_drawn():
                    before.restore()
            if has_drawn:
                raise NotRowWise("it draws random numbers")
            shared = zip(inputs, made_up, self.is_cut, strict=True)
            if not all(is_cut or x is own or x.equal(own) for x, own, is_cut in shared):
                raise NotRowWise("it changes an input in place")
            if not all(map(_is_its_second_row, self._rows_in(both), self._rows_in(second))):
                raise NotRowWise("a sample's result depends on the batch that it is in")
        self.layouts = [View.of(result) for result in both.results]
        self.has_gradient = [result.requires_grad for result in both.results]
        self.has_gradient += [gradient is not None for gradient in both.gradients]
        self.saved_by_a_row = max(both.saved - second.saved, 0)
        _alive[self.number] = self

    def _trial(self, made_up: list[Tensor], wanted: list[bool], first: int) -> _Trial:
        """On the samples from that one on."""
        inputs = [
            (x[first:] if is_cut else x).detach().requires_grad_(is_wanted)
            for x, is_cut, is_wanted in zip(made_up, self.is_cut, wanted, strict=True)
        ]
        sizes = []

        def count(saved: Tensor) -> Tensor:
            sizes.append(saved.nbytes)
            return saved.detach()

        with torch.autograd.graph.saved_tensors_hooks(count, lambda saved: saved):
            results = self.run(inputs)
        if any(result.shape[:1] != (2 - first,) for result in results):
            raise NotRowWise("a result does not have the samples along its first dimension")
        kept = [x.detach().clone().requires_grad_(x.requires_grad) for x in results]
        gradients: list[Tensor | None] = [None] * len(inputs)
        if roots := [result for result in results if result.requires_grad]:
            leaves = {index: x for index, x in enumerate(inputs) if x.requires_grad}
            seeds = [root.detach().cos() for root in roots]
            found = torch.autograd.grad(roots, [*leaves.values()], seeds, allow_unused=True)
            for index, x in zip(leaves, found, strict=True):
                # A weight's may be large, and it matters only whether there is one.
                gradients[index] = x if x is None or self.is_cut[index] else x.new_empty(0)
        return _Trial(kept, gradients, sum(sizes))

    def _rows_in(self, trial: _Trial) -> list[Tensor]:
        pairs = zip(trial.gradients, self.is_cut, strict=True)
        return trial.results + [x for x, is_cut in pairs if is_cut and x is not None]


def _detached(tensors: Any, has_gradient: list[bool]) -> list[Tensor]:
    return [x if has else x.detach() for x, has in zip(tensors, has_gradient, strict=True)]


def _spared(shared: Tensor) -> Tensor:
    """A copy of what may be state, such as a running mean. A weight is too large for that."""
    return shared if isinstance(shared, torch.nn.Parameter) else shared.detach().clone()


def _made_up(like: Tensor, generator: torch.Generator) -> Tensor:
    """Two samples. An integer may be an index, for which only 0 is sure to be valid."""
    size, stride, _, dtype = View.of(like).resized((2, *like.shape[1:]))
    rows = torch.empty_strided(size, stride, dtype=dtype, device=like.device)
    return rows.uniform_(generator=generator) if like.is_floating_point() else rows.zero_()


def _is_its_second_row(both: Tensor, alone: Tensor) -> bool:
    if both.shape[1:] != alone.shape[1:]:
        return False
    both, alone = (x.detach().float().nan_to_num(0, 0, 0) for x in (both[1:], alone))
    return bool((both - alone).norm() <= _TOLERANCE * alone.norm())


def _run(inputs: list[Tensor], number: int) -> list[Tensor]:
    return _alive[number].run(inputs)


def _shapes(inputs: list[Tensor], number: int) -> list[Tensor]:
    call = _alive[number]
    rows = inputs[call.is_cut.index(True)]
    views = [layout.resized((len(rows), *layout.size[1:])) for layout in call.layouts]
    return [rows.new_empty_strided(view.size, view.stride, dtype=view.dtype) for view in views]


KERNELS["row_wise"] = Kernel(_run, _shapes)
