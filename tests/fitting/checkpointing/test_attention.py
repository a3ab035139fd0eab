"""Attention in tiles of queries."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from jupyter_gpu.fitting.checkpointing import Checkpoints
from tests.fitting import harness

pytestmark = pytest.mark.card_too

LENGTH = 200
SCORES = 2 * 4 * LENGTH * LENGTH * 8  # bytes


def step(options, budget, checkpointed=False):
    torch.manual_seed(0)
    heads = 2 if options.get("enable_gqa") else 4
    inputs = [torch.randn(2, n, LENGTH, 4, dtype=torch.float64) for n in (4, heads, heads)]
    inputs = [x.to(harness.DEVICE).requires_grad_() for x in inputs]
    if shape := options.get("attn_mask"):
        options = options | {"attn_mask": torch.rand(shape).to(harness.DEVICE) > 0.3}

    def attend(*inputs):
        return F.scaled_dot_product_attention(*inputs, **options)

    with Checkpoints().tiling_attention(budget):
        out = checkpoint(attend, *inputs, use_reentrant=False) if checkpointed else attend(*inputs)
    return harness.flat([out, *torch.autograd.grad(out.square().sum(), inputs)])


@pytest.mark.parametrize("checkpointed", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"is_causal": True, "enable_gqa": True},
        {"attn_mask": (2, 1, 1, LENGTH), "scale": 0.3},
        {"attn_mask": (LENGTH, LENGTH)},
    ],
    ids=str,
)
def test_it_is_the_plain_attention_without_its_scores(options, checkpointed):
    device, found = harness.allocator(), []
    with sdpa_kernel(SDPBackend.MATH):
        plain, tiled = (
            harness.peak_of(device, lambda b=budget: found.append(step(options, b, checkpointed)))
            for budget in (None, SCORES // 4)
        )
    assert harness.apart(*found) < harness.ROUNDING
    assert tiled < SCORES < plain / 2
