"""Operations between a model's output and its loss that can be done one chunk at a time."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from jupyter_gpu.fitting.batching import losses
from jupyter_gpu.fitting.batching.chunk import Chunk
from jupyter_gpu.fitting.utils import pytree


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
_ALONG_A_DIM = _functions("softmax log_softmax argmax argmin")
_REDUCING = _functions("sum mean")
_MEAN = _functions("mean")
KNOWN = _RESHAPING | _MOVING | _POINTWISE | _ALONG_A_DIM | _REDUCING | set(losses.BUILTIN_LOSSES)
KEEP_DTYPE = _RESHAPING | _MOVING | _functions("contiguous float double to detach clone")
DETACHING = _functions("detach")


class Spread(NamedTuple):
    """Along `dim` the batch comes `repeats` times, and sample i starts at `starts[i]` in each."""

    dim: int
    starts: tuple[int, ...]
    repeats: int = 1

    def size(self, chunk: Chunk) -> int:
        return self.repeats * (self.starts[chunk.stop] - self.starts[chunk.start])

    def take(self, tensor: Tensor, dim: int, chunk: Chunk) -> Tensor:
        start, length = self.starts[chunk.start], self.size(chunk) // self.repeats
        if self.repeats == 1:
            return tensor.narrow(dim, start, length)
        part = tensor.unflatten(dim, (self.repeats, -1)).narrow(dim + 1, start, length)
        return torch.flatten(part, dim, dim + 1)

    def place(self, whole: Tensor, part: Tensor, chunk: Chunk) -> None:
        dim, repeats = self.dim, self.repeats
        start, length = self.starts[chunk.start], self.size(chunk) // repeats
        target = whole.unflatten(dim, (repeats, -1)).narrow(dim + 1, start, length)
        target.copy_(part.unflatten(dim, (repeats, length)))


@dataclass(frozen=True, eq=False)
class Symbol:
    """A tensor that is known by its shape, and by how to compute any micro-batch of it."""

    like: Tensor  # on the meta device
    spread: Spread
    device: torch.device
    on_chunk: Callable[
        [Callable[[int], Tensor], Chunk], Tensor
    ]  # from the micro-batch's outputs, by position


class Step(NamedTuple):
    """An operation on symbols. `bind` gives its arguments for a micro-batch."""

    function: Callable[..., Any]
    bind: Callable[[Callable[[int], Tensor], Chunk], tuple[Any, Any]]
    like: Tensor | None = None
    spread: Spread | None = None

    def on_chunk(self, outputs: Callable[[int], Tensor], chunk: Chunk) -> Any:
        args, kwargs = self.bind(outputs, chunk)
        return self.function(*args, **kwargs)


def follow(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Step | None:
    """The operation as a Step, if it keeps samples apart. One without a spread ends in a Term."""
    others = list(pytree.tensors_in((args, kwargs)))
    if function not in KNOWN or any(tensor.requires_grad for tensor in others) or "out" in kwargs:
        return None
    try:
        if function in losses.BUILTIN_LOSSES:
            return _loss(function, args, kwargs)
        if function in _POINTWISE:
            return _pointwise(function, args, kwargs)
        if isinstance(args[0], Symbol):
            return _unary(function, args[0], args[1:], kwargs, others)
    except (RuntimeError, TypeError, ValueError, IndexError):
        pass  # the real operation will raise the real error
    return None


def _on_meta(function: Any, args: Any, kwargs: Any) -> Tensor:
    args, kwargs = pytree.swap((args, kwargs), Tensor, lambda tensor: tensor.to("meta"))
    args, kwargs = pytree.swap((args, kwargs), Symbol, lambda symbol: symbol.like)
    result: Tensor = function(*args, **kwargs)
    return result


def _broadcasting(first: Symbol, args: Any, kwargs: Any) -> Any:
    """Slices each operand that lines up with the symbol's samples."""
    back = first.spread.dim - first.like.dim()

    def bind(outputs: Callable[[int], Tensor], chunk: Chunk) -> tuple[Any, Any]:
        def part(tensor: Tensor) -> Tensor:
            if tensor.dim() < -back or tensor.shape[back] == 1:
                return tensor
            return first.spread.take(tensor, tensor.dim() + back, chunk)

        chunk_up = pytree.swap((args, kwargs), Tensor, part)
        return pytree.swap(chunk_up, Symbol, lambda symbol: symbol.on_chunk(outputs, chunk))  # type: ignore[no-any-return]

    return bind


def _pointwise(function: Any, args: Any, kwargs: Any) -> Step | None:
    symbols: list[Symbol] = []
    pytree.swap((args, kwargs), Symbol, symbols.append)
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
    step = Step(function, lambda outputs, chunk: ((source.on_chunk(outputs, chunk), *rest), kwargs))
    if function is Tensor.__getitem__ and isinstance(rest[0], Tensor):
        return _masked(source, rest[0])
    if others:
        return None
    if function in _REDUCING and not rest and not kwargs:
        return step._replace(function=lambda part: losses.reduced(part, function in _MEAN))
    like = _on_meta(function, (source, *rest), kwargs)
    if function in _RESHAPING:
        return _reshaped(source, like)
    if function in _ALONG_A_DIM or function in _REDUCING:
        dims = kwargs.get("dim", rest[0] if rest else None)
        dims = dims if isinstance(dims, tuple | list) else [dims]
        if not dims or any(dim is None or dim % len(shape) == spread.dim for dim in dims):
            return None
    elif function is Tensor.__getitem__:
        index = rest[0] if isinstance(rest[0], tuple) else rest
        if not all(i is None or i is ... or type(i) in (int, slice) for i in index):
            return None
    # The samples are wherever the result grows when they do.
    size = shape[spread.dim]
    longer = source.like.new_empty([2 * n if i == spread.dim else n for i, n in enumerate(shape)])
    grown = function(longer, *rest, **kwargs).shape
    moved = [i for i, (a, b) in enumerate(zip(like.shape, grown, strict=True)) if a != b]
    if len(moved) != 1 or like.shape[moved[0]] != size or grown[moved[0]] != 2 * size:
        return None
    return step._replace(like=like, spread=spread._replace(dim=moved[0]))


def _reshaped(source: Symbol, like: Tensor) -> Step | None:
    old, count = source.spread, len(source.spread.starts) - 1
    before = math.prod(source.like.shape[: old.dim]) * old.repeats
    after = math.prod(source.like.shape[old.dim + 1 :])
    for dim, size in enumerate(like.shape):
        prefix, suffix = math.prod(like.shape[:dim]), math.prod(like.shape[dim + 1 :])
        starts = [start * after for start in old.starts]
        if like.dtype != source.like.dtype or before % prefix or any(s % suffix for s in starts):
            continue
        spread = Spread(dim, tuple(start // suffix for start in starts), before // prefix)
        if spread.size(Chunk(0, count, count)) != size:
            continue

        def bind(outputs: Callable[[int], Tensor], chunk: Chunk, spread: Spread = spread) -> Any:
            shape = [spread.size(chunk) if i == spread.dim else n for i, n in enumerate(like.shape)]
            return (source.on_chunk(outputs, chunk), shape), {}

        return Step(torch.reshape, bind, like, spread)
    return None


def _masked(source: Symbol, mask: Tensor) -> Step | None:
    old, shape = source.spread, source.like.shape
    if mask.dtype != torch.bool or old.dim or old.repeats > 1 or mask.shape != shape[: mask.dim()]:
        return None
    before = [0, *accumulate(mask.reshape(len(mask), -1).sum(1).tolist())]
    spread = Spread(0, tuple(before[start] for start in old.starts))
    if before[-1] < 2:
        return None
    return Step(
        Tensor.__getitem__,
        lambda outputs, chunk: ((source.on_chunk(outputs, chunk), old.take(mask, 0, chunk)), {}),
        source.like.new_empty((before[-1], *shape[mask.dim() :])),
        spread,
    )


def _loss(loss: Any, args: Any, kwargs: Any) -> Step | None:
    scores = args[0] if args else kwargs["input"]
    if not isinstance(scores, Symbol):
        return None
    options = losses.options_of(loss, *pytree.swap((args, kwargs), Symbol, lambda s: s.like))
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
            or spread.dim == 1
            or target.shape != (without_classes if by_index else shape)
        ):
            return None
        dim = max(0, spread.dim - 1)

        def bind(outputs: Callable[[int], Tensor], chunk: Chunk) -> Any:
            part = spread.take(target, dim if by_index else spread.dim, chunk)
            return (), options | {"input": scores.on_chunk(outputs, chunk), "target": part}

        step = Step(loss, bind, scores.like.new_empty(without_classes), spread._replace(dim=dim))
    elif target.shape == shape:
        step = Step(loss, _broadcasting(scores, (), options), torch.empty_like(scores.like), spread)
    else:
        return None
    if options["reduction"] != "none":
        return Step(lambda **named: losses.term_of(loss, named), step.bind)
    return step
