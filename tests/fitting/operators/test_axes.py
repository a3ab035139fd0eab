"""Every axis that the table claims for an operator is tried on real values."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from jupyter_gpu.fitting import operators
from jupyter_gpu.fitting.operators import PRIVATE, SUMMED
from tests.fitting.harness import DEVICE, apart, flat

pytestmark = pytest.mark.card_too
# Their arguments repeat the length of the axis, which a cut would have to change.
SIZES = {"size", "input_sizes", "input_size", "N", "repeats"}


def cut(tensor, dim, half):
    return tensor.clone() if dim is None else tensor.chunk(2, dim)[half].clone()


class Checking(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.checked = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        operator = operators.operator_of(func)
        given = operator.bind(args, kwargs or {})
        unfit = operator.is_view or operator.draws(given) or SIZES & given.keys()
        if not (unfit or "empty" in operator.name or "new_" in operator.name):
            self.check(func, operator, given)
        return func(*args, **(kwargs or {}))

    def check(self, func, operator, given):
        operands = operators.named_tensors(given)
        whole = operators.results_in(operators.call_with(func, given, torch.clone))
        use = operators.Use(operator.name, operator.is_pointwise, given, operands, whole)
        for axis in operators.axes(use) or ():
            lengths = {
                x.shape[d] for (_, x), d in zip(operands, axis.ins, strict=True) if d is not None
            }
            assert len(lengths) <= 1, (operator.name, axis)
            if lengths and min(lengths) > 1 and axis.counter is None:
                halves = [self.half(func, given, axis, half) for half in (0, 1)]
                for expected, dim, *parts in zip(whole, axis.outs, *halves, strict=True):
                    if dim != PRIVATE:
                        got = sum(parts) if dim == SUMMED else torch.cat(parts, dim)
                        assert got.shape == expected.shape, (operator.name, axis)
                        assert apart(flat([got]), flat([expected])) < 1e-9, (operator.name, axis)
                self.checked.add(operator.name)

    def half(self, func, given, axis, half):
        dims = iter(axis.ins)
        result = operators.call_with(func, given, lambda x: cut(x, next(dims), half))
        return operators.results_in(result)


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
    assert name in mode.checked
