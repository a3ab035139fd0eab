"""The operators that lead from one kind of entries to another, in a batch that is ragged.

Along a ragged dimension each entry belongs to one sample, and no more is known: not how many a
sample has, nor their order. A boolean index makes new entries out of old ones, and so do `sort` and
packing. An index tensor that *points to* some entries holds positions among them, each within its
own sample. So what is looked up through it, or added up through it, stays within that sample.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import torch

from jupyter_gpu.fitting.batching import Span
from jupyter_gpu.fitting.operators import Use
from jupyter_gpu.fitting.verify.record import Root, Value
from jupyter_gpu.fitting.verify.shards import Kind, Shard, Sharding, Sizes, along

_MASKS = torch.bool, torch.uint8
_SORTED = "sorted"


class Moved(NamedTuple):
    """The results' shardings, and the dimension of each operand that varies with the chunk."""

    results: list[Sharding]
    dims: dict[str, int | None]


class Entries:
    """For one trace. `follow` gives None for an operator that moves no entries."""

    def __init__(self, sizes: Sizes) -> None:
        self._sizes = sizes
        self.writes: Counter[Root] = Counter()  # so far, after which a mask is another one

    def follow(self, use: Use, given: list[Sharding]) -> Moved | None:
        rule = _RULES.get(use.name)
        self._use, self._given = use, given
        self._named = dict(zip((name for name, _ in use.operands), given, strict=True))
        return rule(self) if rule and use.results else None

    def _new(self, key: str, dim: int) -> str:
        self._sizes.entries[key] = self._use.results[0].shape[dim]
        return key

    def _lies(self, name: str, dim: int, span: Span | None) -> bool:
        """Whether that operand has values for those entries along the dimension."""
        found = self._named[name]
        plain = found.kind in (Kind.SAMPLES, Kind.SHARED, Kind.NOISE)
        return plain and span is not None and Shard(dim, span) in found.shards

    def _index(self) -> tuple[int, Value, Sharding] | None:
        """The dimension that is indexed, and by what, if there is just one."""
        given = self._use.given
        if "indices" not in given:
            return (
                given["dim"] % max(len(given["self"].shape), 1),
                given["index"],
                self._named["index"],
            )
        found = [(dim, x) for dim, x in enumerate(given["indices"]) if x is not None]
        return (*found[0], self._named["indices"]) if len(found) == 1 else None

    def _selected(self, mask: Value) -> str:
        return f"selected {id(mask.root)} {self.writes[mask.root]} {mask.path}"

    def _lookup(self) -> Moved | None:
        if not (index := self._index()) or index[2].kind is not Kind.SAMPLES:
            return None
        (dim, value, found), points_to = index, self._named["self"].points_to
        (own,) = found.shards
        if value.dtype in _MASKS and self._lies("self", dim + own.dim, own.span):
            result = along(dim, self._new(self._selected(value), dim), points_to)
            return Moved([result], {"self": dim + own.dim, "indices": own.dim})
        is_gather = self._use.name == "gather"
        if not self._lies("self", dim, found.points_to) or (is_gather and own.dim != dim):
            return None
        result = along(dim if is_gather else dim + own.dim, own.span, points_to)
        return Moved([result], {"self": dim, "index": own.dim, "indices": own.dim})

    def _scatter(self) -> Moved | None:
        if not (index := self._index()) or index[2].kind is not Kind.SAMPLES:
            return None
        (dim, value, found), use = index, self._use
        (own,) = found.shards
        name = next((key for key in ("src", "source", "values") if key in self._named), None)
        if self._named["self"].points_to is not None:
            return None
        if value.dtype in _MASKS:
            return self._put_back(name, dim, value, own)
        is_flat = not use.name.startswith("scatter")
        if own.dim != (0 if is_flat else dim) or (is_flat and len(value.shape) > 1):
            return None
        source = self._named[name] if name else Sharding(Kind.SHARED)
        ranks = len(use.given[name].shape) if name else 0, len(use.given["self"].shape)
        inverts = source.kind is Kind.COUNTER and str(own.span).startswith(_SORTED)
        inverts = inverts and use.name == "scatter" and self._named["self"].kind is Kind.SHARED
        is_number = not ranks[0] and source.kind is Kind.SHARED
        has_entries = name and ranks[0] == ranks[1] and self._lies(name, dim, own.span)
        if not (inverts or is_number or (has_entries and source.points_to is None)):
            return None
        if found.points_to is None or not self._lies("self", dim, found.points_to):
            return None
        dims = {"self": dim, "index": own.dim, "indices": own.dim, name or "": dim}
        return Moved([along(dim, found.points_to, own.span if inverts else None)], dict(dims))

    def _put_back(self, name: str | None, dim: int, mask: Value, own: Shard) -> Moved | None:
        """The entries that a mask has selected, into their places in another tensor."""
        given = self._use.given
        if not name or dim or self._named[name].points_to:
            return None
        if not (self._lies(name, 0, self._selected(mask)) and self._lies("self", *own)):
            return None
        rest = given[name].shape[1:]
        leading = given["self"].shape[: len(given["self"].shape) - len(rest)]
        if leading + rest != given["self"].shape or mask.shape[: len(leading)] != leading:
            return None
        if torch.Size(mask.shape).numel() != torch.Size(leading).numel():
            return None
        return Moved([along(*own)], {"self": own.dim, "mask": own.dim, "indices": own.dim, name: 0})

    def _masked_scatter(self) -> Moved | None:
        if (mask := self._named["mask"]).kind is not Kind.SAMPLES or self._named["self"].points_to:
            return None
        return self._put_back("source", 0, self._use.given["mask"], *mask.shards)

    def _cat(self) -> Moved | None:
        """As in adding self-loops to the edges."""
        dim = self._use.given["dim"] % len(self._use.results[0].shape)
        spans = [
            sorted(s.span for s in found.shards if s.dim == dim and isinstance(s.span, str))
            for found in self._given
        ]
        if not all(spans) or not all(
            x.kind in (Kind.SAMPLES, Kind.SHARED, Kind.COUNTER) for x in self._given
        ):
            return None
        pairs = zip(self._given, spans, strict=True)
        targets = {own[0] if x.kind is Kind.COUNTER else x.points_to for x, own in pairs}
        if len(targets) > 1:
            return None
        key = self._new(f"joined {[own[0] for own in spans]}", dim)
        return Moved([along(dim, key, targets.pop())], {"tensors": dim})

    def _sort(self) -> Moved | None:
        found = self._given[0]
        if (
            found.kind is not Kind.SAMPLES
            or len(self._use.results[0].shape) != 1
            or found.points_to
        ):
            return None
        ((_, span),) = found.shards
        if isinstance(span, int) and self._use.results[0].shape != (self._sizes.samples,):
            return None
        key = self._new(f"{_SORTED} {id(self._use)}", 0)
        return Moved([along(0, key), along(0, key, span)], {"self": 0})

    def _like(self) -> Moved | None:
        """It has none of its operand's values, and may be meant for other entries of that size."""
        found = self._given[0]
        if found.kind is not Kind.SAMPLES or found.points_to is None:
            return None
        ((dim, span),) = found.shards
        shards = self._sizes.possible(dim, self._use.results[0].shape[dim]) | {Shard(dim, span)}
        return Moved([Sharding(Kind.SHARED, frozenset(shards))], {"self": dim})

    def _count(self) -> Moved | None:
        """`batch.max() + 1` is the number of graphs, as `len(x)` is that of other samples."""
        found, value = self._given[0], self._use.operands[0][1]
        if len(self._given) > 1 or self._use.results[0].shape or value.root.is_made:
            return None
        return (
            Moved([Sharding(Kind.LAST)], {"self": 0})
            if found[1:] == along(0, "nodes", 1)[1:]
            else None
        )

    def _pack(self) -> Moved | None:
        dim, lengths = int(not self._use.given["batch_first"]), self._named["lengths"]
        if lengths.kind is not Kind.SAMPLES or any(x.points_to for x in self._given):
            return None
        ((_, span),) = lengths.shards
        if not self._lies("input", dim, span):
            return None
        key = self._new(f"tokens {id(self._use)}", 0)
        sizes = along(0, key, span)._replace(kind=Kind.PACKING)
        return Moved([along(0, key), sizes], {"input": dim, "lengths": 0})

    def _packing(self) -> tuple[Span, Span] | None:
        """The tokens and the sequences, if the data goes with the batch sizes."""
        sizes = self._named["batch_sizes"]
        if sizes.kind is not Kind.PACKING or not sizes.shards or sizes.points_to is None:
            return None
        ((_, tokens),) = sizes.shards
        fits = self._lies("data", 0, tokens) and self._named["data"].points_to is None
        return (tokens, sizes.points_to) if fits else None

    def _pad(self) -> Moved | None:
        if not (packing := self._packing()):
            return None
        results = [along(int(not self._use.given["batch_first"]), packing[1]), along(0, packing[1])]
        return Moved(results, {"data": 0, "batch_sizes": 0})

    def _rnn(self) -> Moved | None:
        """Its results are the packed output's data, and the last states."""
        if not (packing := self._packing()):
            return None
        tokens, span = packing
        if order := self._named.get("sorted_indices"):
            if order.points_to is None or order != along(0, span, order.points_to):
                return None
            if self._named.get("unsorted_indices") != along(0, order.points_to, span):
                return None
            span = order.points_to
        for (name, _), found in zip(self._use.operands, self._given, strict=True):
            if name == "weights" and found.kind is not Kind.SHARED:
                return None
            if name == "hx" and (Shard(1, span) not in found.shards or found.points_to):
                return None
        results = [along(0, tokens), *[along(1, span)] * (len(self._use.results) - 1)]
        dims = dict.fromkeys(("data", "batch_sizes", "sorted_indices", "unsorted_indices"), 0)
        return Moved(results, {**dims, "hx": 1})


_RULES: dict[str, Callable[[Entries], Moved | None]] = {
    name: rule
    for names, rule in {
        "index index_select gather": Entries._lookup,
        "scatter scatter_add scatter_reduce index_add index_put _index_put_impl": Entries._scatter,
        "masked_scatter": Entries._masked_scatter,
        "cat": Entries._cat,
        "sort": Entries._sort,
        "empty_like zeros_like ones_like": Entries._like,
        "max": Entries._count,
        "_pack_padded_sequence": Entries._pack,
        "pad_packed": Entries._pad,
        "packed_rnn": Entries._rnn,
    }.items()
    for name in names.split()
}
