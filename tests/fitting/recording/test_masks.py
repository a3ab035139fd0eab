"""Dropout on an activation that the card could not hold twice."""

import pytest
import torch
from torch import nn

import jupyter_gpu
from jupyter_gpu.fitting.recording import masks
from tests.fitting.harness import apart, flat
from tests.support import cuda

pytestmark = [pytest.mark.gpu, pytest.mark.card_too]


class Transposed(nn.Dropout):
    def forward(self, x):
        return super().forward(x.mT).mT


def trained(dtype, dropout, batch, width):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, width), nn.ReLU(), dropout(0.3), nn.Linear(width, 1)).cuda()
    # No whole number of rounds, so that the last piece is short.
    rows = 32 * masks._granule(model[0].weight.device) // (batch * width) | 1
    x = torch.randn(batch, rows, 4).cuda()
    for _ in range(2):
        with torch.autocast("cuda", dtype, enabled=dtype is not torch.float32):
            loss = model(x).float().square().mean()
        (loss * 4096).backward()
    return flat(weight.grad.cpu() for weight in model.parameters()), torch.rand(4, device="cuda")


JOBS = {
    "float32": (torch.float32, nn.Dropout, 64, 1000),
    "float16": (torch.float16, nn.Dropout, 64, 1000),
    "transposed": (torch.float32, Transposed, 64, 1000),
    "odd": (torch.float32, nn.Dropout, 63, 999),
}


@pytest.mark.parametrize("name", JOBS)
def test_a_mask_that_is_drawn_in_pieces_is_the_plain_one(name):
    dtype, *_ = job = JOBS[name]
    expected, next_draws = trained(*job)
    activation = 32 * masks._granule(next_draws.device) * dtype.itemsize
    with cuda.room(1.5 * activation), jupyter_gpu.fitbatch(exact=True) as fit:
        gradients, draws = trained(*job)
    assert apart(gradients, expected) < (1e-3 if dtype is torch.float16 else 1e-5)
    assert fit.report.exact and draws.equal(next_draws)


def test_pieces_that_are_not_whole_rounds_are_found_out():
    like = torch.empty(0, device="cuda")
    granule, before = masks._granule(like.device), torch.cuda.get_rng_state()

    def now(func, /, *args, **kwargs):
        return func(*args, **kwargs)

    assert masks._try_pieces(now, like, granule)
    assert not masks._try_pieces(now, like, granule + 1024)
    assert torch.cuda.get_rng_state().equal(before)
