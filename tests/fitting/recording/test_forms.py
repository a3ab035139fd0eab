"""A form that is derived from one of other sizes is the one that would have been worked out."""

import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from jupyter_gpu.fitting.operators import operator_of
from jupyter_gpu.fitting.recording.forms import Forms
from tests.fitting.harness import DEVICE

pytestmark = pytest.mark.card_too


class Comparing(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.forms, self.derived = Forms(), 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        operator, kwargs = operator_of(func), kwargs or {}
        if not (operator.is_view or operator.is_seeded):
            got, expected = (f.of(func, operator, args, kwargs) for f in (self.forms, Forms()))
            assert described(got) == described(expected), func
            self.derived += bool(got and getattr(got.returned, "is_meta", False))
        return func(*args, **kwargs)


def described(form):
    if form is None:
        return None
    # The stride of a dimension with one entry means nothing.
    layouts = [
        (x.size, x.dtype, [step for n, step in zip(x.size, x.stride, strict=True) if n > 1])
        for x in form.layouts
    ]
    return layouts, form.devices, form.axes, form.is_linear, form.workspace


def uses(x, y):
    image = x[:, :, None].repeat(1, 1, 3, 1).contiguous(memory_format=torch.channels_last)
    yield from (x + y, x.mT * y.mT, x[:, :1] * y, x @ y.mT, torch.where(x > 0, x, y[0]))
    yield from (x.sum(1), x.mean(-1, keepdim=True), x.softmax(1), torch.cat([x, y], 1), x.cumsum(0))
    yield from (
        x.float().mT.exp(),
        x.gather(2, y.long() * 0),
        F.pad(x, (1, 0)),
        x[y[:, 0, 0].long() * 0],
    )
    yield from (image.relu(), F.conv2d(image, y.new_ones(2, x.shape[1], 1, 1)), x.flip(0), x.tril())


def test_for_sizes_that_differ_and_that_happen_to_be_equal():
    with Comparing() as mode:
        for size in (3, 4, 5), (3, 6, 5), (4, 4, 4), (2, 1, 7), (5, 1, 2), (7, 3, 2), (2, 2, 2):
            x, y = (torch.ones(size, dtype=torch.float64, device=DEVICE) for _ in range(2))
            results = list(uses(x.requires_grad_(), y))
            torch.autograd.backward(results, [result.detach() for result in results])
    assert mode.derived > 100
