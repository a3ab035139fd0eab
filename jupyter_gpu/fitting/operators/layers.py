"""Rules for convolutions, pooling, attention and recurrent layers."""

from __future__ import annotations

import re
from collections.abc import Iterator

from jupyter_gpu.fitting.operators.table import (
    PRIVATE,
    SUMMED,
    Axis,
    Use,
    axis_of,
    leading,
    rank_of,
    rule,
    rule_by_pattern,
)


@rule_by_pattern(
    r"_?(adaptive_)?(avg|max)_(un)?pool(\d)d(_with_indices)?(_backward)?"
    r"|_?upsample_[a-z_]+(\d)d(_aa)?(_backward)?|re(flection|plication)_pad(\d)d(_backward)?"
)
def _spatial(use: Use) -> Iterator[Axis]:
    return leading(use, int(re.findall(r"(\d)d", use.name)[0]))


@rule("pixel_shuffle pixel_unshuffle")
def _images(use: Use) -> Iterator[Axis]:
    return leading(use, 3)


@rule("convolution _convolution")
def _convolution(use: Use) -> Iterator[Axis]:
    yield axis_of(use, 0, input=0)


@rule("convolution_backward")
def _convolution_backward(use: Use) -> Iterator[Axis]:
    outs = [0] if use.given["output_mask"][0] else []
    yield axis_of(use, [*outs, SUMMED, SUMMED], grad_output=0, input=0)


@rule("native_group_norm grid_sampler_2d grid_sampler_3d cudnn_grid_sampler")
def _by_sample(use: Use) -> Iterator[Axis]:
    yield axis_of(use, 0, input=0, self=0, grid=0)


@rule("grid_sampler_2d_backward grid_sampler_3d_backward cudnn_grid_sampler_backward")
def _sampler_backward(use: Use) -> Iterator[Axis]:
    yield axis_of(use, 0, grad_output=0, input=0, self=0, grid=0)


@rule("im2col col2im")
def _patches(use: Use) -> Iterator[Axis]:
    if max(rank_of(use, "self"), len(use.results[0].shape)) == 4:
        yield axis_of(use, 0, self=0)


@rule_by_pattern(r"_scaled_dot_product_\w+_attention(_for_cpu)?")
def _attention(use: Use) -> Iterator[Axis]:
    for dim, ins in _samples_and_heads(use):
        yield axis_of(use, [dim])._replace(ins=ins)


def _samples_and_heads(use: Use) -> Iterator[tuple[int, tuple[int | None, ...]]]:
    """Some models fold the samples into the heads. Grouped queries share their keys' heads."""
    query, key = use.given["query"].shape, use.given["key"].shape
    for dim in (0, 1) if query[1] == key[1] == use.given["value"].shape[1] else (0,):
        ins = []
        for name, tensor in use.operands:
            # A mask is broadcast from the last dimension. Seeds and offsets have too few.
            own = dim - (4 - len(tensor.shape)) * (name in ("attn_mask", "attn_bias"))
            is_along = len(tensor.shape) > 2 and own >= 0 and tensor.shape[own] == query[dim]
            ins.append(own if is_along else None)
        yield dim, tuple(ins)


@rule_by_pattern(r"_scaled_dot_product_\w+_attention(_for_cpu)?_backward")
def _attention_backward(use: Use) -> Iterator[Axis]:
    """With dropout, the kernel draws the forward's mask again, by each entry's place."""
    query = use.given["query"].shape
    for dim, ins in () if use.given["dropout_p"] else _samples_and_heads(use):
        if all(
            len(result.shape) == 4 and result.shape[dim] == query[dim] for result in use.results
        ):
            yield Axis(ins, (dim,) * len(use.results))


@rule("_native_multi_head_attention _transformer_encoder_layer_fwd")
def _fast_attention(use: Use) -> Iterator[Axis]:
    shared = use.given["mask_type"] == 0  # one mask of positions for all samples
    yield axis_of(use, 0, query=0, key=0, value=0, src=0, mask=None if shared else 0)


@rule("_thnn_fused_lstm_cell _thnn_fused_gru_cell")
def _cell(use: Use) -> Iterator[Axis]:
    yield axis_of(use, 0, input_gates=0, hidden_gates=0, cx=0, hx=0)


@rule("_cudnn_rnn")
def _rnn(use: Use) -> Iterator[Axis]:
    if not use.given["batch_sizes"]:
        dim = int(not use.given["batch_first"])
        yield axis_of(
            use, [dim, 1, PRIVATE if use.given["cx"] is None else 1], input=dim, hx=1, cx=1
        )


@rule("mkldnn_rnn_layer")
def _rnn_layer(use: Use) -> Iterator[Axis]:
    if not use.given["batch_sizes"]:
        yield axis_of(use, [1, 0, 0], input=1, hx_=0, cx_=0)
