"""Runs a block so that it keeps only its inputs, and is computed again in the backward.

torch.utils.checkpoint does that too, but what it keeps cannot be freed after an OOM.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.autograd.graph import saved_tensors_hooks

from jupyter_gpu.fitting.capture import Call, anatomy_of, inside_checkpoint
from jupyter_gpu.fitting.checkpointing.attention import attention_in_tiles
from jupyter_gpu.fitting.checkpointing.selection import (
    RunModule,
    block_size,
    has_stateful_forward,
    is_block,
    layers,
    overriding,
    works_in_place,
)
from jupyter_gpu.fitting.utils import (
    graph,
    host,
    internals,
    modes,
    placeholder,
    pytree,
    subclasses,
    tolerances,
)
from jupyter_gpu.fitting.utils.errors import mark_unrecoverable
from jupyter_gpu.fitting.utils.logs import log
from jupyter_gpu.oom import clear_frames
from jupyter_gpu.patching import Replaced

_NOTHING = torch.empty(0, device="meta")
Verdict = Callable[[bool], object]  # is told whether a block gave the same result again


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

    def __init__(self, call: Call, on_trial: Verdict | None, context: Callable[[], Any]) -> None:
        self._context = context
        self.call, self.number, self._on_trial = call, call.since, on_trial
        self._trained = [
            (x.requires_grad, subclasses.dressed_like(_NOTHING, x)) for x in call.tensors
        ]
        self._others = [None if isinstance(leaf, Tensor) else leaf for leaf in call.leaves]
        anchor = torch.empty(0, device="cpu", requires_grad=True)
        self._kept: Tensor | None = _Keep.apply(anchor, list(map(subclasses.bare, call.tensors)))
        self._count = 0
        self._values: dict[int, Tensor] = {}
        self.marks: list[Tensor] = []

    def pack(self, tensor: Tensor) -> tuple[_Block, int, Tensor | None]:
        self._count += 1
        return self, self._count - 1, tensor.detach() if self._on_trial else None

    def excuse(self) -> None:
        self._on_trial = self._kept = None

    def _try(self) -> None:
        verdict, self._on_trial = self._on_trial, None
        if verdict:
            try:
                self._recompute(keeps=False)
            except Exception as error:
                log.debug("%s cannot be recomputed: %s", self.call.name, error)
                clear_frames(error)
                verdict(False)
            else:
                verdict(True)
            self._kept = None

    def value(self, position: int, real: Tensor | None) -> Tensor:
        if real is not None:
            self._try()
            return real
        if position not in self._values:
            self._values.clear()
            self._values = dict(enumerate(self._recompute()))
        return self._values.pop(position)

    def _recompute(self, keeps: bool = True) -> list[Tensor]:
        if self._kept is None:
            raise graph.Dropped
        node: internals.Node = self._kept.grad_fn
        pairs = zip(node.saved_tensors, self._trained, strict=True)
        tensors = (
            subclasses.dressed_like(tensor.detach(), dress).requires_grad_(trained)
            for tensor, (trained, dress) in pairs
        )
        leaves = [next(tensors) if leaf is None else leaf for leaf in self._others]
        call, saved = self.call, []
        args, kwargs = pytree.build(call.spec, leaves)

        def pack(tensor: Tensor) -> Tensor:
            saved.append(tensor.detach() if keeps else _NOTHING)
            return saved[-1]

        with (
            call.aside(),
            self._context(),
            internals.with_subclasses(),
            call.settings.applied(),
            modes.uncompiled(),
            modes.without_reentry(),
            saved_tensors_hooks(pack, lambda kept: kept),
        ):
            marks = _fingerprints(call.function(*args, **kwargs))
        _verify(call, self.marks, marks if len(saved) == self._count else None)
        return saved

    def drop(self, freed: graph.Freed) -> None:
        for tensor in self._values.values():
            freed.note(tensor)
        if self._kept is not None:
            internals.replace_saved(self._kept.grad_fn, freed.note, lambda _: None)
        self._values, self._kept = {}, None


class Choice(NamedTuple):
    """Which of a model's blocks are recomputed."""

    allows: Callable[[nn.Module], bool]
    kept: float = 0  # a share of all layers that may be left out with the last block
    on_trial: Verdict | None = None
    split: RunModule | None = None  # is offered each large part, and returns its result in a list


class Checkpoints:
    """Runs blocks under checkpoints, and knows those whose backward is still to come."""

    def __init__(self) -> None:
        self._alive: weakref.WeakSet[_Block] = weakref.WeakSet()
        self._is_inside = False  # a block or a part, within which no other one starts
        self._context: Callable[[], AbstractContextManager[Any]] = nullcontext

    @contextmanager
    def tiling_attention(self, budget: int | None) -> Iterator[None]:
        """Also in the second run of each block, and of each checkpoint of the user's."""
        context = functools.partial(attention_in_tiles, budget)
        with Replaced([(vars(self), "_context", context)]), modes.also_when_recomputed(context):
            yield

    @contextmanager
    def _again(self, context: Callable[[], AbstractContextManager[Any]]) -> Iterator[None]:
        with Replaced([(vars(self), "_is_inside", True)]), context():
            yield

    def run(
        self,
        module: nn.Module,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        on_trial: Verdict | None = None,
    ) -> Any:
        """The module's forward, as one checkpointed block."""
        if not torch.is_grad_enabled() or internals.in_transform() or inside_checkpoint():
            return forward(*args, **kwargs)
        args, kwargs = placeholder.materialize((args, kwargs))
        call = Call(module, anatomy_of(module), "forward", forward, args, kwargs)
        call.remember(call.anatomy.is_new(module))
        if call.has_cudnn_dropout():
            call.rng_state.restore()  # as the recomputation will, which makes cuDNN take a new seed
        block = _Block(call, on_trial, functools.partial(self._again, self._context))
        self._alive.add(block)
        with saved_tensors_hooks(block.pack, lambda place: place[0].value(*place[1:])):
            result = call.original()
        block.marks = _fingerprints(result)
        if call.finish()[1] and not on_trial:
            raise StartOver
        if on_trial and call.changed_inputs():  # which leaves it out from now on
            block.excuse()
        call.bind([])
        return result

    def on_blocks(self, root: nn.Module, choice: Choice) -> Replaced:
        """Within it, blocks are recomputed, but for the last: the backward starts there."""
        size = block_size(root)
        spare = 0 if choice.on_trial else max(size + 2, choice.kept * layers(root))
        return self._below(root, size, choice, spare)

    def _below(self, root: nn.Module, size: float, choice: Choice, spare: float = 0) -> Replaced:
        def is_large(module: nn.Module) -> bool:
            return layers(module) > size + 2 and not anatomy_of(module).has_users_code

        def is_chosen(module: nn.Module) -> bool:
            is_part = choice.split is not None and is_large(module) and not works_in_place(module)
            return (is_part or is_block(module, size + 2)) and choice.allows(module)

        def run(module: nn.Module, forward: Any, args: Any, kwargs: Any) -> Any:
            if self._is_inside:  # as where two parts share a module
                return forward(*args, **kwargs)
            with Replaced([(vars(self), "_is_inside", True)]):
                if not (choice.split and is_large(module)):
                    return self.run(module, forward, args, kwargs, choice.on_trial)
                if not has_stateful_forward(module, forward):
                    with self.tiling_attention(None):  # as in its replay
                        if found := choice.split(module, forward, args, kwargs):
                            return found[0]
            with self._below(module, size, choice):
                return forward(*args, **kwargs)

        return overriding(root, size, is_chosen, run, spare)

    def drop(self, since: int, until: int, freed: graph.Freed) -> None:
        """Frees what the blocks that ran between two sequence numbers have kept."""
        for block in list(self._alive):
            if since <= block.number < until:
                block.drop(freed)


def _fingerprints(result: Any) -> list[Tensor]:
    tensors = [
        subclasses.bare(t).detach()
        for t in pytree.Tree(result).leaves
        if isinstance(t, Tensor) and host.is_array(t) and t.requires_grad and t.numel()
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
