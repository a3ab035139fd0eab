"""What an axis is, how an operator's rule is found, and what the rules are written with."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

SUMMED = -1  # in place of a result's dimension: the pieces' results add up
PRIVATE = -2  # the result only serves the operator's own backward, in a layout of its own


class Use(NamedTuple):
    """One call of an operator. Of its tensors only `shape` and `dtype` are read."""

    name: str  # without a namespace for aten, and without the underscore of an in-place form
    pointwise: bool  # by PyTorch's own tag
    given: dict[str, Any]  # the arguments by name, with defaults
    operands: list[tuple[str, Any]]  # each tensor among them, with its argument's name
    results: list[Any]


class Axis(NamedTuple):
    """For each operand its dimension, or None if it stays whole, and for each result its own."""

    ins: tuple[int | None, ...]
    outs: tuple[int, ...]
    counter: int | None = None  # an operand that must hold 0, 1, 2, ... along the axis
    granule: int = 1  # it may be cut only at multiples of this


Rule = Callable[[Use], Iterator[Axis]]
_RULES: dict[str, Rule] = {}
_PATTERNS: dict[re.Pattern[str], Rule] = {}


def axes(use: Use) -> list[Axis] | None:
    """None if the operator has no rule."""
    found = _RULES.get(use.name)
    if found is None and use.pointwise:
        found = pointwise
    if found is None:
        found = next((each for p, each in _PATTERNS.items() if p.fullmatch(use.name)), None)
    return None if found is None or not use.results else list(found(use))


def is_foreign(name: str) -> bool:
    """Whether it is an extension's that we know nothing of. Its schema need not tell the truth."""
    return "::" in name and name not in _RULES


def rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def rule_by_pattern(pattern: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        _PATTERNS[re.compile(pattern)] = function
        return function

    return register


def axis_of(use: Use, outs: int | Sequence[int], **dims: int | None) -> Axis:
    """Operands that are not named stay whole, and results beyond `outs` are private."""
    outs = [outs] * len(use.results) if isinstance(outs, int) else list(outs)
    outs += [PRIVATE] * (len(use.results) - len(outs))
    return Axis(tuple(dims.get(name) for name, _ in use.operands), tuple(outs[: len(use.results)]))


def broadcast(shape: Sequence[int], whole: Sequence[int], dim: int) -> int | None:
    """The dimension of `shape` that is `dim` once it has been broadcast to `whole`."""
    own = dim - len(whole) + len(shape)
    return own if own >= 0 and shape[own] == whole[dim] else None


def named_dims(use: Use, rank: int) -> set[int]:
    """Those that the arguments name. None at all stands for every one."""
    named = use.given.get("dim", use.given.get("dims"))
    named = [named] if isinstance(named, int) else named or range(rank)
    return {dim % max(rank, 1) for dim in named}


def rank_of(use: Use, name: str) -> int:
    return len(use.given[name].shape)


@rule(
    """_to_copy copy clone fill zero empty_like zeros_like ones_like full_like rand_like randn_like
    randint_like bernoulli normal uniform exponential random native_dropout native_dropout_backward
    masked_fill where _prelu_kernel hardswish hardsigmoid hardtanh hardshrink softshrink softplus
    elu celu mish leaky_relu threshold gelu silu log_sigmoid_forward floor_divide complex polar
    hardswish_backward hardsigmoid_backward hardtanh_backward softplus_backward elu_backward
    mish_backward leaky_relu_backward eq ne lt le gt ge rsub"""
)
def pointwise(use: Use) -> Iterator[Axis]:
    whole = use.results[0].shape
    for dim in range(len(whole)):
        yield Axis(
            tuple(broadcast(tensor.shape, whole, dim) for _, tensor in use.operands),
            tuple(dim if result.shape == whole else PRIVATE for result in use.results),
        )


def other_than(use: Use, mixed: set[int], *names: str) -> Iterator[Axis]:
    """For operators that keep the rank. Without `names`, all operands of that rank take part."""
    whole = use.results[0].shape
    taking = [
        len(tensor.shape) == len(whole) and (not names or name in names)
        for name, tensor in use.operands
    ]
    shapes = [t.shape for (_, t), takes in zip(use.operands, taking, strict=True) if takes]
    for dim in sorted(set(range(len(whole))) - mixed):
        if all(shape[dim] == whole[dim] for shape in shapes):
            yield Axis(
                tuple(dim if takes else None for takes in taking),
                tuple(dim if len(r.shape) == len(whole) else PRIVATE for r in use.results),
            )


def leading(use: Use, trailing: int, *names: str) -> Iterator[Axis]:
    rank = len(use.results[0].shape)
    return other_than(use, set(range(rank - trailing, rank)), *names)
