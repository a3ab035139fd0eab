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


@rule("im2col col2im")
def _patches(use: Use) -> Iterator[Axis]:
    if max(rank_of(use, "self"), len(use.results[0].shape)) == 4:
        yield axis_of(use, 0, self=0)


@rule_by_pattern(r"_scaled_dot_product_\w+_attention(_for_cpu)?")
def _attention(use: Use) -> Iterator[Axis]:
    batch = use.given["query"].shape[0]
    ins = tuple(0 if len(t.shape) == 4 and t.shape[0] == batch else None for _, t in use.operands)
    yield axis_of(use, [0])._replace(ins=ins)


@rule_by_pattern(r"_scaled_dot_product_\w+_attention(_for_cpu)?_backward")
def _attention_backward(use: Use) -> Iterator[Axis]:
    """With dropout, the kernel draws the forward's mask again, by each entry's place."""
    batch = use.given["query"].shape[0]
    if not use.given["dropout_p"] and all(result.shape[0] == batch for result in use.results):
        ins = (0 if len(t.shape) > 2 and t.shape[0] == batch else None for _, t in use.operands)
        yield Axis(tuple(ins), (0,) * len(use.results))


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
