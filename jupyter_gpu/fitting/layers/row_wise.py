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
from jupyter_gpu.fitting.utils import graph, internals, rng
from jupyter_gpu.fitting.utils.errors import FitbatchError

_TOLERANCE = 0.03  # wide enough for kernels in 16 bits, which differ with the number of rows
_WORTH_COPYING = 1 << 20  # bytes of a Parameter. One that is larger is taken to hold no state

_numbers = itertools.count()
_by_number: weakref.WeakValueDictionary[int, RowWise] = weakref.WeakValueDictionary()


class NotRowWise(Exception):
    """Its text completes "since ..."."""


class _Trial(NamedTuple):
    results: list[Tensor]
    gradients: list[Tensor]  # of the inputs that are cut
    saved: int  # bytes


@dataclass(eq=False)
class RowWise:
    """One kind of call. An operator takes only plain values, so this passes through as a number.

    Whoever records a call has to keep it alive until that has run.
    """

    function: Callable[[list[Tensor]], Any]
    is_cut: list[bool]  # whether each input has the samples, along its first dimension
    autocast: torch.dtype | None
    is_trusted: bool  # a library's, which is known to write only to inputs that nobody reads again
    number: int = field(default_factory=_numbers.__next__)
    # What `try_out` finds:
    is_a_tuple: bool = False
    layouts: list[View] = field(default_factory=list)  # of its results, for two samples
    has_gradient: list[bool] = field(default_factory=list)  # for each result
    saved_by_a_row: int = 0  # bytes

    def __call__(self, inputs: list[Tensor]) -> Any:
        rows = self._rows_among(inputs)
        workspace = sum(x.nbytes for x in rows) + len(rows[0]) * self.saved_by_a_row
        layer = Layer(
            "row_wise",
            (self.number,),
            dims=[0 if is_cut else SHARED for is_cut in self.is_cut],
            out_dims=[0] * len(self.layouts),
            workspace=workspace,
            backward_workspace=2 * workspace,
            keeps_alive=self,
        )
        # The layer saves its inputs, which the caller may go on to change in place.
        pairs = zip(layer(*self._with_copied_rows(inputs)), self.has_gradient, strict=True)
        results = [result if has_gradient else result.detach() for result, has_gradient in pairs]
        return tuple(results) if self.is_a_tuple else results[0]

    def _rows_among(self, inputs: list[Tensor]) -> list[Tensor]:
        return list(itertools.compress(inputs, self.is_cut))

    def _with_copied_rows(self, inputs: list[Tensor]) -> list[Tensor]:
        return [x.clone() if is_cut else x for x, is_cut in zip(inputs, self.is_cut, strict=True)]

    def run(self, inputs: list[Tensor]) -> list[Tensor]:
        """On copies, since such kernels save memory by writing over their rows and their seeds."""
        results = self._run_on(self._with_copied_rows(inputs))
        if [x.shape[1:] for x in results] != [layout.size[1:] for layout in self.layouts]:
            raise FitbatchError(
                "The shape of a Function's result depends on its samples' values, so it must not "
                "be given to keeps_samples_apart."
            )
        return results

    def _run_on(self, inputs: list[Tensor]) -> list[Tensor]:
        device = self._rows_among(inputs)[0].device.type
        with torch.autocast(device, self.autocast, bool(self.autocast), cache_enabled=False):
            returned = self.function(inputs)
        self.is_a_tuple = type(returned) is tuple
        results = list(returned) if self.is_a_tuple else [returned]
        for result in results:
            if not isinstance(result, Tensor):
                raise NotRowWise("it returns something other than tensors")
            if any(result is x for x in inputs):
                raise NotRowWise("it changes an input in place")
            if result.requires_grad:
                result.register_hook(lambda seed: seed if seed is None else seed.clone())
        return results

    def try_out(self, inputs: list[Tensor]) -> None:
        """For real. Of the floating-point inputs that are cut, only the shapes are read."""
        device = self._rows_among(inputs)[0].device
        generator = torch.Generator(device).manual_seed(0)
        before = rng.RngState(rng.generators([device]))
        wanted = [x.requires_grad for x in inputs]
        with internals.with_autograd():
            pairs = zip(inputs, self.is_cut, strict=True)
            made_up = [self._made_up(x, generator) if is_cut else x for x, is_cut in pairs]
            try:
                both, second = (self._trial(made_up, wanted, first) for first in (0, 1))
            finally:
                if has_drawn := before.any_has_drawn():
                    before.restore()
            if has_drawn:
                raise NotRowWise("it draws random numbers")
            found = [each.results + each.gradients for each in (both, second)]
            if not all(map(_is_its_second_row, *found)):
                raise NotRowWise("a sample's result depends on the batch that it is in")
        self.layouts = [View.of(result) for result in both.results]
        self.has_gradient = [result.requires_grad for result in both.results]
        self.saved_by_a_row = max(both.saved - second.saved, 0)
        _by_number[self.number] = self

    def _trial(self, made_up: list[Tensor], wanted: list[bool], first: int) -> _Trial:
        """On the samples from that one on."""
        leaves = [
            (x[first:] if is_cut else x).detach().requires_grad_(is_wanted)
            for x, is_cut, is_wanted in zip(made_up, self.is_cut, wanted, strict=True)
        ]
        pairs = zip(leaves, made_up, strict=True)
        given = [leaf if self._is_left_uncopied(x) else leaf.clone() for leaf, x in pairs]
        sizes = []

        def count(saved: Tensor) -> Tensor:
            sizes.append(saved.nbytes)
            return saved.detach()

        with torch.autograd.graph.saved_tensors_hooks(count, lambda saved: saved):
            results = self._run_on(given)
        if not (self.is_trusted or all(map(torch.equal, given, leaves))):
            raise NotRowWise("it changes an input in place")
        if any(result.shape[:1] != (2 - first,) for result in results):
            raise NotRowWise("a result does not have the samples along its first dimension")
        kept = [x.detach().clone().requires_grad_(x.requires_grad) for x in results]
        roots = [result for result in results if result.requires_grad]
        if not roots:
            return _Trial(kept, [], sum(sizes))
        # A sample's seed has to be the same in both trials, so it is made from its result.
        seeds = [root.detach().cos() for root in roots]
        trained = [*itertools.compress(leaves, wanted)]
        gradients = torch.autograd.grad(roots, trained, seeds, allow_unused=True)
        if {*map(id, graph.leaves_of(roots))} - {*map(id, trained)}:
            raise NotRowWise("it uses a weight that is not among its arguments")
        if any(gradient is None for gradient in gradients):  # which may depend on the values
            raise NotRowWise("it leaves an input without a gradient")
        of_rows = itertools.compress(gradients, itertools.compress(self.is_cut, wanted))
        return _Trial(kept, list(of_rows), sum(sizes))

    def _is_left_uncopied(self, x: Tensor) -> bool:
        is_a_weight = isinstance(x, torch.nn.Parameter) or (self.is_trusted and x.grad_fn)
        return bool(is_a_weight and x.nbytes > _WORTH_COPYING)

    def _made_up(self, like: Tensor, generator: torch.Generator) -> Tensor:
        """Two samples."""
        size, stride, _, dtype = View.of(like).resized((2, *like.shape[1:]))
        rows = torch.empty_strided(size, stride, dtype=dtype, device=like.device)
        if like.is_floating_point():
            rows.uniform_(generator=generator)[1].mul_(0.3)  # so that a scale for both shows
            return rows
        # Labels and lengths cannot be made up. An index of 0 is valid, and needs no computing.
        return rows.zero_() if self.is_trusted else rows.copy_(like[:2])


def _is_its_second_row(both: Tensor, alone: Tensor) -> bool:
    if both.shape[1:] != alone.shape[1:]:
        return False
    both, alone = (x.detach().float().nan_to_num(0, 0, 0) for x in (both[1:], alone))
    return bool((both - alone).norm() <= _TOLERANCE * alone.norm())


def _run(inputs: list[Tensor], number: int) -> list[Tensor]:
    return _by_number[number].run(inputs)


def _shapes(inputs: list[Tensor], number: int) -> list[Tensor]:
    call = _by_number[number]
    rows = inputs[call.is_cut.index(True)]
    views = [layout.resized((len(rows), *layout.size[1:])) for layout in call.layouts]
    return [rows.new_empty_strided(view.size, view.stride, dtype=view.dtype) for view in views]


KERNELS["row_wise"] = Kernel(_run, _shapes)
