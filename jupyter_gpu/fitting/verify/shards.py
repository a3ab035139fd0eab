"""Where the samples lie in a tensor, and where a view of it has them."""

from __future__ import annotations

import enum
import math
from typing import NamedTuple

from jupyter_gpu.fitting.batching import Span
from jupyter_gpu.fitting.verify.record import Value
from jupyter_gpu.fitting.verify.trace import RESHAPES

_KEEPING_STRIDES = frozenset(
    [
        "t",
        "transpose",
        "permute",
        "select",
        "slice",
        "expand",
        "unfold",
        "diagonal",
        "narrow",
        "unbind",
        "split",
        "split_with_sizes",
        "unsafe_split",
        "unsafe_split_with_sizes",
        "view_as_real",
        "view_as_complex",
        "_conj",
        "_neg_view",
    ]
)


class Kind(enum.Enum):
    """What a tensor holds."""

    SHARED = enum.auto()  # the same in each micro-batch
    SAMPLES = enum.auto()
    NOISE = enum.auto()  # random draws, and nothing of the samples yet
    COUNTER = enum.auto()  # 0, 1, 2, ... up to the number of samples, or of some entries
    LAST = enum.auto()  # the number of samples, less one
    PACKING = enum.auto()  # the batch sizes of a packed sequence
    SUM = enum.auto()  # the micro-batches' values add up to it
    ANY = enum.auto()  # true if it is for any micro-batch
    ALL = enum.auto()
    LOSS = enum.auto()  # computed from built-in losses
    PRIVATE = enum.auto()  # for an operator's own backward


class Shard(NamedTuple):
    """Along `dim`, each sample has `span` entries in a row. The batch may come several times.

    A span that is a name stands for ragged entries.
    """

    dim: int
    span: Span


class Sharding(NamedTuple):
    """Samples lie in one shard. Other tensors have one wherever a batch could be matched to them:
    where `zeros(len(x), 8)` is the same for every sample, or `randn` is drawn alike for each.
    """

    kind: Kind
    shards: frozenset[Shard] = frozenset()
    points_to: Span | None = None  # its values are positions among these entries

    @property
    def is_ragged(self) -> bool:
        return any(isinstance(shard.span, str) for shard in self.shards)


def along(dim: int, span: Span, points_to: Span | None = None) -> Sharding:
    return Sharding(Kind.SAMPLES, frozenset([Shard(dim, span)]), points_to)


class Sizes(NamedTuple):
    """Of the whole batch: its samples, and each kind of ragged entries that is known so far."""

    samples: int
    entries: dict[Span, int]

    def counted(self, dim: int, size: int) -> set[Shard]:
        """What there is just that many of."""
        sizes = self.entries | {1: self.samples}
        return {Shard(dim, span) for span, known in sizes.items() if known == size}

    def possible(self, dim: int, size: int) -> set[Shard]:
        regular = (1, size // self.samples) if size and not size % self.samples else ()
        return self.counted(dim, size) | {Shard(dim, span) for span in regular}

    def fits(self, size: int, span: Span) -> bool:
        return (
            size == self.entries[span]
            if isinstance(span, str)
            else not size % (span * self.samples)
        )


def through_view(parent: Sharding, view: Value, sizes: Sizes) -> Sharding | None:
    """None if the view has some of the samples only, or has them in no order."""
    assert view.parent
    moved = (_moved(shard, view.parent, view, sizes.samples) for shard in parent.shards)
    shards = {shard for shard in moved if shard}
    if parent.kind is Kind.SAMPLES:
        return parent._replace(shards=frozenset(shards)) if shards else None
    kind = Kind.SHARED if parent.kind is Kind.COUNTER and not shards else parent.kind
    if kind is Kind.SHARED and view.step == "expand":
        for dim, (size, stride) in enumerate(zip(view.shape, view.stride, strict=True)):
            shards |= set() if stride else sizes.possible(dim, size)
    return Sharding(kind, frozenset(shards), parent.points_to)


def _moved(shard: Shard, parent: Value, view: Value, samples: int) -> Shard | None:
    if view.step in RESHAPES and view.dtype == parent.dtype:
        after = math.prod(parent.shape[shard.dim + 1 :])
        for dim, size in enumerate(view.shape):
            behind = math.prod(view.shape[dim + 1 :])
            if isinstance(shard.span, str):
                if (size, behind) == (parent.shape[shard.dim], after):
                    return Shard(dim, shard.span)
                continue
            span, rest = divmod(shard.span * after, behind or 1)  # a sample's entries, in a row
            if span and not rest and not size % (span * samples):
                return Shard(dim, span)
    elif view.step in _KEEPING_STRIDES and parent.stride:
        size, stride = parent.shape[shard.dim], parent.stride[shard.dim]
        stride = {"view_as_real": 2 * stride, "view_as_complex": stride // 2}.get(view.step, stride)
        dims = [
            i
            for i, form in enumerate(zip(view.shape, view.stride, strict=True))
            if form == (size, stride)
        ]
        if len(dims) > 1 and view.step == "expand":
            dims = [shard.dim + len(view.shape) - len(parent.shape)]
        if len(dims) == 1:
            return Shard(dims[0], shard.span)
    return None
