"""Every axis that the table claims for an operator is tried on real values."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.fitting.harness import DEVICE
from tests.fitting.operators.checking import Checking

pytestmark = pytest.mark.card_too


def weight(*shape):
    return torch.randn(shape, dtype=torch.float64).to(DEVICE).requires_grad_()


def ids(*shape):
    return torch.randint(4, shape).to(DEVICE)


def layer(module):
    return module.to(DEVICE, torch.float64)


# Every dimension of x has length 4, so that a wrong axis cannot be told by its shape.
USES = {
    "add": lambda x: x + x[0] + x[:, :1],
    "where": lambda x: torch.where(x > 0, x, x[0, 0]).masked_fill(x[:1] > 1, 0),
    "_softmax": lambda x: x.softmax(1) + x.log_softmax(-1),
    "cumsum": lambda x: x.cumsum(2) + x.cumprod(0) + x.logcumsumexp(1) + x.cummax(3).values,
    "sort": lambda x: x.sort(1).values + x.topk(4, 0).values,
    "roll": lambda x: x.roll(1, 2) + x.roll(3) + x.flip(0, 3),
    "cat": lambda x: torch.cat([x, x.sin()], 2).sum() + torch.stack([x, x.cos()], 1).sum(),
    "glu": lambda x: F.glu(x, 1),
    "gather": lambda x: x.gather(1, ids(4, 4, 4, 4)) + x.index_select(2, ids(4)),
    "scatter_add": lambda x: x.scatter_add(1, ids(4, 4, 4, 4), x.sin()),
    "index_add": lambda x: x.index_add(1, ids(4), x.sin()).index_fill(2, ids(4), 1),
    "index": lambda x: x[:, ids(4)] + x[ids(4, 4), :, ids(4)] + x[:, ids(4, 1), ids(4)],
    "sum": lambda x: x.sum(1) + x.mean((0, 2), keepdim=True)[0] + x.amax(-1) + x.var(0),
    "max": lambda x: x.max(1).values + x.logsumexp(2) + x.norm(dim=0) + x.median(3).values,
    "bmm": lambda x: x[0] @ x[1] + x[0, 0] @ x[1, 1] + x[0, 0] @ x[0, 0, 0],
    "addmm": lambda x: F.linear(x, weight(4, 4), weight(4)) + torch.baddbmm(x[0], x[1], x[2]),
    "_cdist_forward": lambda x: torch.cdist(x, x[:1].sin(), p=1),
    "convolution": lambda x: F.conv2d(x, weight(4, 2, 3, 3), weight(4), padding=1, groups=2),
    "convolution_backward": lambda x: F.conv_transpose2d(x, weight(4, 4, 2, 2)),
    "max_pool2d_with_indices": lambda x: F.max_pool2d(x, 2) + F.avg_pool2d(x, 2),
    "upsample_bilinear2d": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "constant_pad_nd": lambda x: F.pad(x, (1, 1, 0, 0, 2, 0)).sum() + F.pad(x, (1,) * 4, "reflect"),
    "tril": lambda x: x.tril().sum() + F.pixel_shuffle(x, 2),
    "native_layer_norm": lambda x: layer(nn.LayerNorm((4, 4)))(x),
    "embedding": lambda x: F.embedding(ids(4, 4), x[0, 0]),
    "nll_loss_forward": lambda x: F.nll_loss(
        x[0, 0], ids(4), x[1, 1, 1].detach(), reduction="none"
    ),
    "mse_loss": lambda x: F.mse_loss(x, x.sin(), reduction="none") + F.mse_loss(x, x.cos()),
    "im2col": lambda x: F.unfold(x, 2),
    "grid_sampler_2d": lambda x: torch.grid_sampler_2d(x, x[..., :2].sin(), 0, 0, False),
}


@pytest.mark.parametrize("name", USES)
def test_the_pieces_make_up_the_whole(name):
    torch.manual_seed(0)
    x = weight(4, 4, 4, 4)
    with Checking() as mode:
        USES[name](x).square().sum().backward()
    assert name in mode.checked and not mode.faults


def fast_attention(x):
    block = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).double().eval()
    padding = torch.eye(4, dtype=torch.bool)
    return block(x[0], src_key_padding_mask=padding) + block.self_attn(*[x[0]] * 3)[0]


aten = torch.ops.aten
# Those that PyTorch's own samples do not reach. They are tried without a backward.
ON_THE_CPU = {
    "_addmm_activation": lambda x: aten._addmm_activation(x[0, 0, 0], x[0, 1], x[0, 2]),
    "_convolution": lambda x: aten._convolution(
        x, x[..., :2, :2], None, [1, 1], [0, 0], [1, 1], False, [0, 0], 1, *[False] * 4
    ),
    "_index_put_impl": lambda x: aten._index_put_impl_(x.clone(), [None, ids(4)], x.sin(), True),
    "_unsafe_index": lambda x: aten._unsafe_index(x, [None, ids(4)]),
    "_native_multi_head_attention": fast_attention,
    "_transformer_encoder_layer_fwd": fast_attention,
    "mkldnn_rnn_layer": lambda x: nn.LSTM(4, 4)(x[0].float()),
    "pixel_shuffle": lambda x: F.pixel_shuffle(x, 2),
    "pixel_unshuffle": lambda x: F.pixel_unshuffle(x, 2),
}


@pytest.mark.skipif(DEVICE != "cpu", reason="some of these kernels are the CPU's alone")
@pytest.mark.parametrize("name", ON_THE_CPU)
def test_so_they_do_in_operators_that_have_no_samples_of_pytorchs(name):
    torch.manual_seed(0)
    x = weight(4, 4, 4, 4).detach()
    with torch.no_grad(), Checking() as mode:
        ON_THE_CPU[name](x)
    assert name in mode.checked and not mode.faults
