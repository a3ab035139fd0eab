"""Runs a block so that it keeps only its inputs, and is computed again in the backward.

torch.utils.checkpoint does that too, but what it keeps cannot be freed after an OOM.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from jupyter_gpu.fitting.capture import Call, anatomy_of
from jupyter_gpu.fitting.checkpointing.selection import block_size, is_block, layers, overriding
from jupyter_gpu.fitting.utils import graph, host, internals, modes, pytree, tolerances
from jupyter_gpu.fitting.utils.errors import mark_unrecoverable
from jupyter_gpu.patching import Replaced


class StartOver(Exception):
    """A block turned out to change its input. The next attempt leaves it alone."""


class _Keep(torch.autograd.Function):
    """Saves tensors as any operation does, so that offloading and the budget apply to them."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, tensors: list[Tensor]) -> Tensor:
        ctx.save_for_backward(*(tensor.detach() for tensor in tensors))
        return anchor.clone()


class _Block:
    """One checkpointed call. Its saved tensors are numbers, until the first is asked for."""

    def __init__(self, call: Call) -> None:
        self.call, self.number = call, call.since
        self._trained = [tensor.requires_grad for tensor in call.tensors]
        self._others = [None if isinstance(leaf, Tensor) else leaf for leaf in call.leaves]
        anchor = torch.empty(0, device="cpu", requires_grad=True)
        self._kept: Tensor | None = _Keep.apply(anchor, call.tensors)
        self._count = 0
        self._values: dict[int, Tensor] = {}
        self.marks: list[Tensor] = []

    def pack(self, _: Tensor) -> tuple[_Block, int]:
        self._count += 1
        return self, self._count - 1

    def value(self, position: int) -> Tensor:
        if position not in self._values:
            self._values.clear()
            self._values = dict(enumerate(self._recompute()))
        return self._values.pop(position)

    def _recompute(self) -> list[Tensor]:
        if self._kept is None:
            raise graph.Dropped
        node: internals.Node = self._kept.grad_fn
        pairs = zip(node.saved_tensors, self._trained, strict=True)
        tensors = (tensor.detach().requires_grad_(trained) for tensor, trained in pairs)
        leaves = [next(tensors) if leaf is None else leaf for leaf in self._others]
        call, saved = self.call, []
        args, kwargs = pytree.build(call.spec, leaves)

        def pack(tensor: Tensor) -> Tensor:
            saved.append(tensor.detach())
            return saved[-1]

        with call.aside(), call.settings.applied(), saved_tensors_hooks(pack, lambda kept: kept):
            marks = _fingerprints(call.function(*args, **kwargs))
        _verify(call, self.marks, marks if len(saved) == self._count else None)
        return saved

    def drop(self, freed: graph.Freed) -> None:
        for tensor in self._values.values():
            freed.note(tensor)
        if self._kept is not None:
            internals.replace_saved(self._kept.grad_fn, freed.note, lambda _: None)
        self._values, self._kept = {}, None


class Checkpoints:
    """Runs blocks under checkpoints, and knows those whose backward is still to come."""

    def __init__(self) -> None:
        self._alive: weakref.WeakSet[_Block] = weakref.WeakSet()

    def run(
        self,
        module: nn.Module,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """The module's forward, as one checkpointed block."""
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        call = Call(module, anatomy_of(module), "forward", forward, args, kwargs)
        call.remember(call.anatomy.is_new(module))
        if call.has_cudnn_dropout():
            call.rng_state.restore()  # as the recomputation will, which makes cuDNN take a new seed
        block = _Block(call)
        self._alive.add(block)
        with saved_tensors_hooks(block.pack, lambda place: place[0].value(place[1])):
            result = call.original()
        block.marks = _fingerprints(result)
        if call.finish()[1]:
            raise StartOver
        call.bind([])
        return result

    def on_blocks(self, root: nn.Module, kept: float = 0) -> Replaced:
        """Within it, the root's blocks are recomputed, but for the last: the backward starts there.

        `kept` is a share of all layers that may be left out with it.
        """
        size = block_size(root)
        spare = max(size + 2, kept * layers(root))
        return overriding(root, size, lambda module: is_block(module, size + 2), self.run, spare)

    def drop(self, since: int, until: int, freed: graph.Freed) -> None:
        """Frees what the blocks that ran between two sequence numbers have kept."""
        for block in list(self._alive):
            if since <= block.number < until:
                block.drop(freed)


def _fingerprints(result: Any) -> list[Tensor]:
    tensors = [
        t.detach() for t in pytree.tensors_in(result) if host.is_dense(t) and t.requires_grad
    ]
    with modes.grad(False):
        return [
            torch.cat([t.mean().reshape(1), t[(slice(-1, None),) * (t.dim() - 1)].flatten()[:64]])
            for t in tensors
        ]


def _verify(call: Call, then: list[Tensor], now: list[Tensor] | None) -> None:
    agree = functools.partial(tolerances.agree, eps=tolerances.coarsest(then))
    if now is None or len(then) != len(now) or not all(map(agree, now, then)):
        raise mark_unrecoverable(
            None,
            f"{call.name} gave another result when it was recomputed for the backward. Its forward "
            "draws from a generator of its own, or reads something that has changed since.",
        )
