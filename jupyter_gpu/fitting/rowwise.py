"""Operations between a model's output and its loss that can be done on any cut of the rows."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from jupyter_gpu.fitting import losses, tree
from jupyter_gpu.fitting.rows import Cut


def _functions(names: str) -> frozenset[Any]:
    found = (getattr(home, name, None) for name in names.split() for home in (Tensor, torch, F))
    return frozenset(function for function in found if callable(function))


_RESHAPING = _functions("view reshape flatten unflatten squeeze unsqueeze")
_MOVING = _functions("transpose permute swapaxes movedim t __getitem__") | {
    Tensor.T.__get__, Tensor.mT.__get__,  # type: ignore[attr-defined]
}  # fmt: skip
_POINTWISE = _functions(
    """contiguous float double to detach clone sigmoid logsigmoid tanh exp log abs neg square
    sqrt clamp pow mul div add sub true_divide masked_fill __pow__ __rsub__ __neg__ __mul__
    __rmul__ __truediv__ __add__ __radd__ __sub__"""
)
_ALONG_AN_AXIS = _functions("softmax log_softmax argmax argmin")
_REDUCING = _functions("sum mean")
_MEAN = _functions("mean")
KNOWN = _RESHAPING | _MOVING | _POINTWISE | _ALONG_AN_AXIS | _REDUCING | set(losses.STOCK)
KEEP_DTYPE = _RESHAPING | _MOVING | _functions("contiguous float double to detach clone")
DETACHING = _functions("detach")


class Spread(NamedTuple):
    """Along `axis` the batch comes `repeats` times, and row i starts at `starts[i]` in each."""

    axis: int
    starts: tuple[int, ...]
    repeats: int = 1

    def size(self, cut: Cut) -> int:
        return self.repeats * (self.starts[cut.stop] - self.starts[cut.start])

    def take(self, tensor: Tensor, axis: int, cut: Cut) -> Tensor:
        start, length = self.starts[cut.start], self.size(cut) // self.repeats
        if self.repeats == 1:
            return tensor.narrow(axis, start, length)
        part = tensor.unflatten(axis, (self.repeats, -1)).narrow(axis + 1, start, length)
        return torch.flatten(part, axis, axis + 1)

    def place(self, whole: Tensor, part: Tensor, cut: Cut) -> None:
        axis, repeats = self.axis, self.repeats
        start, length = self.starts[cut.start], self.size(cut) // repeats
        target = whole.unflatten(axis, (repeats, -1)).narrow(axis + 1, start, length)
        target.copy_(part.unflatten(axis, (repeats, length)))


@dataclass(frozen=True, eq=False)
class Symbol:
    """A tensor that is known by its shape, and by how to compute any cut of it."""

    like: Tensor  # on the meta device
    spread: Spread
    device: torch.device
    piece: Callable[[Callable[[int], Tensor], Cut], Tensor]  # from the cut's outputs, by position


class Step(NamedTuple):
    """An operation on symbols. `bind` gives its arguments for a cut."""

    function: Callable[..., Any]
    bind: Callable[[Callable[[int], Tensor], Cut], tuple[Any, Any]]
    like: Tensor | None = None
    spread: Spread | None = None

    def piece(self, outputs: Callable[[int], Tensor], cut: Cut) -> Any:
        args, kwargs = self.bind(outputs, cut)
        return self.function(*args, **kwargs)


def follow(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Step | None:
    """The operation as a Step, if it keeps rows apart. One without a spread ends in a Term."""
    others = list(tree.tensors_in((args, kwargs)))
    if function not in KNOWN or any(tensor.requires_grad for tensor in others) or "out" in kwargs:
        return None
    try:
        if function in losses.STOCK:
            return _loss(function, args, kwargs)
        if function in _POINTWISE:
            return _pointwise(function, args, kwargs)
        if isinstance(args[0], Symbol):
            return _unary(function, args[0], args[1:], kwargs, others)
    except (RuntimeError, TypeError, ValueError, IndexError):
        pass  # the real operation will raise the real error
    return None


def _on_meta(function: Any, args: Any, kwargs: Any) -> Tensor:
    args, kwargs = tree.swap((args, kwargs), Tensor, lambda tensor: tensor.to("meta"))
    args, kwargs = tree.swap((args, kwargs), Symbol, lambda symbol: symbol.like)
    result: Tensor = function(*args, **kwargs)
    return result


def _broadcasting(first: Symbol, args: Any, kwargs: Any) -> Any:
    """Cuts each operand that lines up with the symbol's rows."""
    back = first.spread.axis - first.like.dim()

    def bind(outputs: Callable[[int], Tensor], cut: Cut) -> tuple[Any, Any]:
        def part(tensor: Tensor) -> Tensor:
            if tensor.dim() < -back or tensor.shape[back] == 1:
                return tensor
            return first.spread.take(tensor, tensor.dim() + back, cut)

        cut_up = tree.swap((args, kwargs), Tensor, part)
        return tree.swap(cut_up, Symbol, lambda symbol: symbol.piece(outputs, cut))  # type: ignore[no-any-return]

    return bind


def _pointwise(function: Any, args: Any, kwargs: Any) -> Step | None:
    symbols: list[Symbol] = []
    tree.swap((args, kwargs), Symbol, symbols.append)
    first = symbols[0]
    if function is Tensor.to:
        if any(isinstance(arg, Tensor | Symbol) for arg in (*args[1:], *kwargs.values())):
            return None
        trial = function(
            torch.empty(0, dtype=first.like.dtype, device=first.device), *args[1:], **kwargs
        )
        like = first.like.to(trial.dtype) if trial.device == first.device else None
    else:
        like = _on_meta(function, args, kwargs)
    alike = all(s.spread == first.spread and s.like.shape == first.like.shape for s in symbols)
    if like is None or not alike or like.shape != first.like.shape:
        return None
    return Step(function, _broadcasting(first, args, kwargs), like, first.spread)


def _unary(
    function: Any, source: Symbol, rest: Any, kwargs: Any, others: list[Tensor]
) -> Step | None:
    spread, shape = source.spread, source.like.shape
    step = Step(function, lambda outputs, cut: ((source.piece(outputs, cut), *rest), kwargs))
    if function is Tensor.__getitem__ and isinstance(rest[0], Tensor):
        return _masked(source, rest[0])
    if others:
        return None
    if function in _REDUCING and not rest and not kwargs:
        return step._replace(function=lambda part: _reduced(part, function in _MEAN))
    like = _on_meta(function, (source, *rest), kwargs)
    if function in _RESHAPING:
        return _reshaped(source, like)
    if function in _ALONG_AN_AXIS or function in _REDUCING:
        axes = kwargs.get("dim", rest[0] if rest else None)
        axes = axes if isinstance(axes, tuple | list) else [axes]
        if not axes or any(axis is None or axis % len(shape) == spread.axis for axis in axes):
            return None
    elif function is Tensor.__getitem__:
        index = rest[0] if isinstance(rest[0], tuple) else rest
        if not all(i is None or i is ... or type(i) in (int, slice) for i in index):
            return None
    # The rows are wherever the result grows when they do.
    size = shape[spread.axis]
    longer = source.like.new_empty([2 * n if i == spread.axis else n for i, n in enumerate(shape)])
    grown = function(longer, *rest, **kwargs).shape
    moved = [i for i, (a, b) in enumerate(zip(like.shape, grown, strict=True)) if a != b]
    if len(moved) != 1 or like.shape[moved[0]] != size or grown[moved[0]] != 2 * size:
        return None
    return step._replace(like=like, spread=spread._replace(axis=moved[0]))


def _reduced(part: Tensor, mean: bool) -> losses.Term:
    total = part.sum(dtype=torch.float32 if part.dtype.itemsize == 2 else None)
    sample = part.new_ones(1)
    dtype = (sample.mean() if mean else sample.sum()).dtype  # autocast has a say
    return losses.Term(total, total.new_full((), part.numel()), mean, dtype)


def _reshaped(source: Symbol, like: Tensor) -> Step | None:
    old, count = source.spread, len(source.spread.starts) - 1
    before = math.prod(source.like.shape[: old.axis]) * old.repeats
    after = math.prod(source.like.shape[old.axis + 1 :])
    for axis, size in enumerate(like.shape):
        prefix, suffix = math.prod(like.shape[:axis]), math.prod(like.shape[axis + 1 :])
        starts = [start * after for start in old.starts]
        if like.dtype != source.like.dtype or before % prefix or any(s % suffix for s in starts):
            continue
        spread = Spread(axis, tuple(start // suffix for start in starts), before // prefix)
        if spread.size(Cut(0, count, count)) != size:
            continue

        def bind(outputs: Callable[[int], Tensor], cut: Cut, spread: Spread = spread) -> Any:
            shape = [spread.size(cut) if i == spread.axis else n for i, n in enumerate(like.shape)]
            return (source.piece(outputs, cut), shape), {}

        return Step(torch.reshape, bind, like, spread)
    return None


def _masked(source: Symbol, mask: Tensor) -> Step | None:
    old, shape = source.spread, source.like.shape
    if mask.dtype != torch.bool or old.axis or old.repeats > 1 or mask.shape != shape[: mask.dim()]:
        return None
    before = [0, *accumulate(mask.reshape(len(mask), -1).sum(1).tolist())]
    spread = Spread(0, tuple(before[start] for start in old.starts))
    if before[-1] < 2:
        return None
    return Step(
        Tensor.__getitem__,
        lambda outputs, cut: ((source.piece(outputs, cut), old.take(mask, 0, cut)), {}),
        source.like.new_empty((before[-1], *shape[mask.dim() :])),
        spread,
    )


def _loss(loss: Any, args: Any, kwargs: Any) -> Step | None:
    scores = args[0] if args else kwargs["input"]
    if not isinstance(scores, Symbol):
        return None
    options = losses.options_of(loss, *tree.swap((args, kwargs), Symbol, lambda s: s.like))
    if options is None or any(
        t.is_meta for k, t in options.items() if k != "input" and torch.is_tensor(t)
    ):
        return None
    spread, shape, target = scores.spread, scores.like.shape, options["target"]
    options["input"] = scores
    if loss in losses.BY_CLASS:
        without_classes = (*shape[:1], *shape[2:])
        by_index = not target.is_floating_point()
        if (
            len(shape) < 2
            or spread.axis == 1
            or target.shape != (without_classes if by_index else shape)
        ):
            return None
        axis = max(0, spread.axis - 1)

        def bind(outputs: Callable[[int], Tensor], cut: Cut) -> Any:
            part = spread.take(target, axis if by_index else spread.axis, cut)
            return (), options | {"input": scores.piece(outputs, cut), "target": part}

        step = Step(loss, bind, scores.like.new_empty(without_classes), spread._replace(axis=axis))
    elif target.shape == shape:
        step = Step(loss, _broadcasting(scores, (), options), torch.empty_like(scores.like), spread)
    else:
        return None
    if options["reduction"] != "none":
        return Step(lambda **named: losses.term_of(loss, named), step.bind)
    return step
