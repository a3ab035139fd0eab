"""Adds up the gradients of a job's micro-batches.

A large weight's gradient is added by a hook as soon as it is known, so that a second set of
gradients never has to fit. But most leaves are biases and the like, whose hooks would take longer
than their kernels. Those wait for the end of the micro-batch's backward, and one kernel adds all.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from operator import is_

import torch
from torch import Tensor

from jupyter_gpu.fitting import batching
from jupyter_gpu.fitting.batching import Chunk
from jupyter_gpu.fitting.microbatch.job import ChunkRun, Job
from jupyter_gpu.fitting.utils import graph, internals, subclasses


class Gradients(graph.Sinks):
    """Adds up the chunks' gradients: of the job's inputs by position, of leaves by id."""

    def __init__(self, job: Job) -> None:
        self.sums: dict[int, Tensor] = {}
        super().__init__(functools.partial(_add_to_leaf, self.sums))
        self._job = job
        self._leaves: list[Tensor] = []
        self._small: list[Tensor] = []
        self._large: list[Tensor] = []

    def prepare(self, leaves: list[Tensor]) -> None:
        """Shares the leaves out. A hook has to mute those that have one of the user's."""
        if len(leaves) == len(self._leaves) and all(map(is_, leaves, self._leaves)):
            return
        self._leaves, self._small, self._large, left = leaves, [], [], self._job.spare
        for leaf in sorted(leaves, key=torch.numel):
            left -= leaf.numel() * leaf.itemsize
            is_small = left > 0 and not internals.gradient_hooks(leaf)
            (self._small if is_small else self._large).append(leaf)
        self.tap(self._large)

    def add(
        self, ran: ChunkRun, chunk: Chunk, grad_outputs: dict[int, Tensor], leaves: list[Tensor]
    ) -> None:
        grad_outputs = {
            i: grad_output
            for i, grad_output in grad_outputs.items()
            if ran.outputs[i].requires_grad
        }
        outputs = [ran.outputs[index] for index in grad_outputs]
        ran.outputs.clear()  # the others may be large, and the backward does not need them
        positions = [i for i, x in enumerate(ran.inputs) if getattr(x, "requires_grad", False)]
        inputs = [ran.inputs[index] for index in positions]
        self.prepare(leaves)
        found = self.backward(outputs, [*grad_outputs.values()], inputs + self._small, self._large)
        self._add_small(found[len(inputs) :])
        for index, gradient in zip(positions, found, strict=False):
            if gradient is not None:
                if index not in self.sums:
                    self.sums[index] = torch.zeros_like(subclasses.bare(self._job.inputs[index]))
                batching.add_to(
                    self.sums[index], self._job.dims[index], chunk, subclasses.bare(gradient)
                )

    def _add_small(self, gradients: Sequence[Tensor | None]) -> None:
        sums, terms, first = [], [], {}
        for leaf, gradient in zip(self._small, gradients, strict=True):
            if gradient is None:
                continue
            known = self.sums.get(id(leaf))
            if type(gradient) is not Tensor or gradient.layout is not torch.strided:
                _add_to_leaf(self.sums, leaf, gradient)
            elif known is None:
                first[id(leaf)] = gradient
            elif known.is_sparse:
                _add_to_leaf(self.sums, leaf, gradient)
            else:
                sums.append(known)
                terms.append(gradient)
        # Copies, since autograd may hand one tensor to several leaves.
        self.sums.update(zip(first, internals.foreach("mul", [*first.values()], 1), strict=True))
        internals.foreach("add_", sums, terms)


def scaled(sums: dict[int, Tensor], factor: Tensor, fragile: bool) -> dict[int, Tensor] | None:
    """The gradients for a multiple of their grad_output, or None if a replay has to make them."""
    figures = [factor.to(torch.promote_types(factor.dtype, torch.float32))]
    if fragile:
        dense = [g.coalesce().values() if g.is_sparse else g for g in sums.values() if g.numel()]
        figures.append(torch.nn.utils.get_total_norm(dense, math.inf).to(figures[0]))
    size, *largest = torch.stack(figures).tolist()
    # A mean over no labels has an infinite grad_output. The real backward drops that with the
    # ignored labels, where scaling would turn every zero into NaN.
    if not math.isfinite(size):
        return None
    # A new loss scale, or an overflow, has to show as it would in the plain cell.
    if fragile and not (0.51 < size < 1.96 and math.isfinite(largest[0])):
        return None
    if size != 1:
        internals.foreach("mul_", list(sums.values()), size)
    return sums


def _add_to_leaf(sums: dict[int, Tensor], leaf: Tensor, gradient: Tensor) -> None:
    known = sums.get(id(leaf))
    if known is None:
        sparse = gradient.layout is not torch.strided
        sums[id(leaf)] = gradient.clone() if sparse else torch.empty_like(leaf).copy_(gradient)
    elif known.layout is torch.strided:
        known.add_(gradient)
    else:
        sums[id(leaf)] = gradient + known
