"""Unfused attention on one long sample, in tiles."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import jupyter_gpu
from tests.fitting import harness

pytestmark = pytest.mark.card_too

LENGTH = 200
SCORES = 4 * LENGTH * LENGTH * 8  # bytes


class Attention(torch.nn.Module):
    def __init__(self, options, checkpointed):
        super().__init__()
        torch.manual_seed(0)
        heads = 2 if options.get("enable_gqa") else 4
        inputs = [torch.randn(1, n, LENGTH, 4, dtype=torch.float64) for n in (4, heads, heads)]
        self.inputs = torch.nn.ParameterList(inputs).to(harness.DEVICE)
        if shape := options.get("attn_mask"):
            options = options | {"attn_mask": torch.rand(shape).to(harness.DEVICE) > 0.3}
        self.attend = functools.partial(F.scaled_dot_product_attention, **options)
        self.checkpointed = checkpointed

    def forward(self):
        if self.checkpointed:
            return checkpoint(self.attend, *self.inputs, use_reentrant=False)
        return self.attend(*self.inputs)

    def step(self):
        self.zero_grad()
        out = self()
        out.square().sum().backward()
        return harness.flat([out, *(x.grad for x in self.inputs)])


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "enable_gqa": True},
        {"attn_mask": (1, 1, 1, LENGTH), "scale": 0.3},
        {"attn_mask": (LENGTH, LENGTH)},
    ],
    ids=str,
)
def test_it_is_the_plain_attention_without_its_scores(capped, options, checkpointed):
    model = Attention(options, checkpointed)
    with sdpa_kernel(SDPBackend.MATH):
        plain = model.step()
        with harness.room(capped, SCORES), jupyter_gpu.fitbatch() as fit:
            model.step()
            paged = fit.report.paged_bytes
            tiled = model.step()
            assert fit.report.paged_bytes == paged
    assert harness.apart(tiled, plain) < harness.ROUNDING
