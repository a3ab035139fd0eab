"""Rules for the normalization layers."""

from __future__ import annotations

from collections.abc import Iterator

from jupyter_gpu.fitting.operators.table import (
    SUMMED,
    Axis,
    Use,
    axis_of,
    leading,
    rank_of,
    rule,
)

BATCHNORM = frozenset(
    ["native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "_native_batch_norm_legit"]
)


@rule("native_layer_norm _fused_rms_norm")
def _normalized(use: Use) -> Iterator[Axis]:
    return leading(use, len(use.given["normalized_shape"]), "input")


@rule("native_layer_norm_backward _fused_rms_norm_backward")
def _normalized_backward(use: Use) -> Iterator[Axis]:
    for dim in range(rank_of(use, "input") - len(use.given["normalized_shape"])):
        yield axis_of(
            use, _input_then_weights(use, dim), grad_out=dim, input=dim, mean=dim, rstd=dim
        )


@rule("native_group_norm_backward")
def _group_norm_backward(use: Use) -> Iterator[Axis]:
    yield axis_of(use, _input_then_weights(use, 0), grad_out=0, input=0, mean=0, rstd=0)


def _input_then_weights(use: Use, dim: int) -> list[int]:
    """For a backward's results, of which those that its mask leaves out are missing."""
    return [dim] * use.given["output_mask"][0] + [SUMMED, SUMMED]


@rule(" ".join(BATCHNORM))
def _batch_norm(use: Use) -> Iterator[Axis]:
    """In training this is no true axis. Its private results keep it from being run in tiles."""
    rank = 1 if use.given["training"] else rank_of(use, "input")
    return (axis_of(use, [dim], input=dim) for dim in range(rank) if dim != 1)


@rule("native_batch_norm_backward cudnn_batch_norm_backward")
def _batch_norm_backward(use: Use) -> Iterator[Axis]:
    """By channel. cuDNN's reserve, which has a layout of its own, is empty in the usual one."""
    if use.given.get("train") is False:  # with the running statistics, samples are apart too
        yield axis_of(use, _input_then_weights(use, 0), grad_out=0, input=0)
    reserve = use.given.get("reserveSpace")
    if reserve is None or 0 in reserve.shape:
        channels = (use.given["input"].shape[1],)
        ins = (
            1 if len(t.shape) > 1 else 0 if t.shape == channels else None for _, t in use.operands
        )
        yield Axis(tuple(ins), tuple(int(len(result.shape) > 1) for result in use.results))
