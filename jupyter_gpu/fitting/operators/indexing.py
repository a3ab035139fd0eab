"""Rules for operators that pick entries by indices."""

from __future__ import annotations

from collections.abc import Iterator

import torch

from jupyter_gpu.fitting.operators.table import (
    SUMMED,
    Axis,
    Use,
    axis_of,
    broadcast,
    named_dims,
    other_than,
    rank_of,
    rule,
)


@rule("gather index_select")
def _lookup(use: Use) -> Iterator[Axis]:
    yield from other_than(use, named_dims(use, len(use.results[0].shape)))
    if rank_of(use, "index") and (rank := rank_of(use, "self")):
        dim = use.given["dim"] % rank
        yield axis_of(use, dim, index=dim if use.name == "gather" else 0)


@rule("index_add index_copy index_fill")
def _into_a_dim(use: Use) -> Iterator[Axis]:
    return other_than(use, named_dims(use, rank_of(use, "self")), "self", "source")


@rule("embedding")
def _embedding(use: Use) -> Iterator[Axis]:
    if not use.given["scale_grad_by_freq"]:  # with which the backward counts over all indices
        yield from (axis_of(use, dim, indices=dim) for dim in range(rank_of(use, "indices")))


@rule("embedding_dense_backward")
def _embedding_backward(use: Use) -> Iterator[Axis]:
    if not use.given["scale_grad_by_freq"]:
        for dim in range(rank_of(use, "indices")):
            yield axis_of(use, SUMMED, grad_output=dim, indices=dim)


@rule("nll_loss_forward nll_loss2d_forward")
def _unreduced_nll(use: Use) -> Iterator[Axis]:
    """The labels have each dimension of the input but the second, which is the classes'."""
    for dim in range(len(use.results[0].shape)):
        yield axis_of(use, [dim], self=dim + (dim > 0), target=dim)


@rule("nll_loss_backward nll_loss2d_backward")
def _unreduced_nll_backward(use: Use) -> Iterator[Axis]:
    if not use.given["reduction"] and rank_of(use, "self") > 1:
        for dim in range(rank_of(use, "target")):
            own = dim + (dim > 0)
            yield axis_of(use, own, grad_output=dim, self=own, target=dim)


@rule("index _unsafe_index index_put _index_put_impl")
def _indexed(use: Use) -> Iterator[Axis]:
    """`picked` is the shape of `self[indices]`, which `values` is broadcast to."""
    shape, values = use.given["self"].shape, use.given.get("values")
    indices = {dim: x for dim, x in enumerate(use.given["indices"]) if x is not None}
    if any(x.dtype in (torch.bool, torch.uint8) for x in indices.values()):
        if values is not None and not values.shape and list(indices) == [0]:  # as masked_fill
            for dim in range(len(indices[0].shape)):
                yield axis_of(use, dim, self=dim, indices=dim)
        return
    block = torch.broadcast_shapes(*(x.shape for x in indices.values()))
    others = [dim for dim in range(len(shape)) if dim not in indices]
    start = min(indices) if max(indices) - min(indices) < len(indices) else 0
    picked = [shape[dim] for dim in others]
    picked[start:start] = block

    def axis(own: int | None, place: int, ins: list[int | None], counter: int | None) -> Axis:
        if values is None:
            return Axis((own, *ins), (place,), counter)
        assert own is not None
        return Axis((own, *ins, broadcast(values.shape, picked, place)), (own,), counter)

    for place, dim in enumerate(others):
        yield axis(dim, place + len(block) * (place >= start), [None] * len(indices), None)
    for place in range(len(block)):
        ins = [broadcast(x.shape, block, place) for x in indices.values()]
        if values is None:
            yield axis(None, start + place, ins, None)
        for position, dim in enumerate(indices):  # x[arange(len(x)), last]
            if ins[position] is not None and shape[dim] == block[place]:
                yield axis(dim, start + place, ins, 1 + position)


@rule("searchsorted")
def _searched(use: Use) -> Iterator[Axis]:
    """Each row of values has a sorted row of its own, or they all share one."""
    rank = len(use.results[0].shape)
    if rank_of(use, "sorted_sequence") > 1:
        yield from other_than(use, {rank - 1})
    else:
        yield from (axis_of(use, dim, self=dim) for dim in range(rank))


@rule("bucketize")
def _bucketized(use: Use) -> Iterator[Axis]:
    return (axis_of(use, dim, self=dim) for dim in range(len(use.results[0].shape)))
