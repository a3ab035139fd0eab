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


@pytest.mark.card_too
@pytest.mark.parametrize("mask_shape", [(1, -1, 12, 12), (-1, 12, 12), (12, 12)], ids=str)
def test_samples_that_are_folded_into_the_heads_are_split(mask_shape):
    class Folded(harness.Net):
        def forward(self, x):
            heads = (
                self.blocks(self.first(x)).view(-1, 12, 2, 8).transpose(1, 2).reshape(1, -1, 12, 8)
            )
            bias = heads[..., :1] * heads[..., :1].mT
            bias = (
                bias.view(mask_shape)
                if len(mask_shape) > 2
                else self.first.weight[:12, :1].repeat(1, 12)
            )
            out = torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, bias)
            return self.head(out.reshape(len(x), 12, -1).mean(1))

    plain, job = (harness.Job(Folded, length=12, dtype=torch.float32) for _ in range(2))
    with jupyter_gpu.fitbatch(micro_batch=8):
        assert harness.forwards_of(job) == [8] * 4
    assert job.distance(plain.run(1)) < 1e-4
