"""Rules for operators that work along the dimensions that their arguments name."""

from __future__ import annotations

from collections.abc import Iterator

from jupyter_gpu.fitting.operators.table import (
    SUMMED,
    Axis,
    Use,
    axis_of,
    leading,
    named_dims,
    other_than,
    pointwise,
    rank_of,
    rule,
)


@rule(
    """_softmax _log_softmax _safe_softmax _softmax_backward_data _log_softmax_backward_data cumsum
    cumprod logcumsumexp cummax cummin sort topk flip roll cat glu glu_backward scatter scatter_add
    scatter_reduce slice_backward slice_scatter _fft_r2c _fft_c2c _fft_c2r"""
)
def _along_a_dim(use: Use) -> Iterator[Axis]:
    return other_than(use, named_dims(use, len(use.results[0].shape)))


@rule("tril triu")
def _matrices(use: Use) -> Iterator[Axis]:
    return leading(use, 2)


@rule("constant_pad_nd")
def _padded(use: Use) -> Iterator[Axis]:
    last = rank_of(use, "self") - 1
    return other_than(use, {last - i // 2 for i, amount in enumerate(use.given["pad"]) if amount})


@rule("repeat")
def _repeated(use: Use) -> Iterator[Axis]:
    whole = use.results[0].shape
    added = len(whole) - rank_of(use, "self")
    for dim in range(len(whole)):
        if dim < added or use.given["self"].shape[dim - added] == 1:
            yield axis_of(use, dim)
        elif use.given["repeats"][dim] == 1:
            yield axis_of(use, dim, self=dim - added)


@rule("stack")
def _stacked(use: Use) -> Iterator[Axis]:
    rank = len(use.results[0].shape)
    new = use.given["dim"] % rank
    return (axis_of(use, dim + (dim >= new), tensors=dim) for dim in range(rank - 1))


@rule(
    """sum nansum mean prod amax amin aminmax max min argmax argmin any all var std var_mean
    std_mean norm linalg_vector_norm logsumexp median kthvalue count_nonzero"""
)
def _reduced(use: Use) -> Iterator[Axis]:
    if "other" in use.given:
        yield from pointwise(use)
        return
    rank = rank_of(use, "self")
    gone, kept = named_dims(use, rank), len(use.results[0].shape) == rank
    for dim in range(rank):
        if dim not in gone:
            yield axis_of(use, dim if kept else dim - sum(other < dim for other in gone), self=dim)
        elif use.name == "sum":
            yield axis_of(use, SUMMED, self=dim)


@rule("select_backward")
def _select_backward(use: Use) -> Iterator[Axis]:
    new = use.given["dim"] % len(use.results[0].shape)
    for dim in range(rank_of(use, "grad_output")):
        yield axis_of(use, dim + (dim >= new), grad_output=dim)


@rule("diagonal_backward")
def _diagonal_backward(use: Use) -> Iterator[Axis]:
    rank = len(use.results[0].shape)
    kept = set(range(rank)) - {use.given["dim1"] % rank, use.given["dim2"] % rank}
    return (axis_of(use, dim, grad_output=own) for own, dim in enumerate(sorted(kept)))
