"""Dropout on an activation that the card could not hold twice."""

import pytest
import torch
from torch import nn

import jupyter_gpu
from jupyter_gpu.fitting.recording import masks
from tests.fitting.harness import apart, flat
from tests.support import cuda

pytestmark = [pytest.mark.gpu, pytest.mark.card_too]


def trained(dtype):
    torch.manual_seed(0)
    layers = nn.Linear(4, 1000), nn.ReLU(), nn.Dropout(0.3), nn.Linear(1000, 1)
    model = nn.Sequential(*layers).cuda()
    # No whole number of rounds, so that the last piece is short.
    rows = 32 * masks._granule(model[0].weight.device) // 64_000 + 1
    x = torch.randn(64, rows, 4).cuda()
    for _ in range(2):
        with torch.autocast("cuda", dtype, enabled=dtype is not torch.float32):
            loss = model(x).float().square().mean()
        (loss * 4096).backward()
    return flat(weight.grad.cpu() for weight in model.parameters()), torch.rand(4, device="cuda")


@pytest.mark.parametrize(("dtype", "rounding"), [(torch.float32, 1e-5), (torch.float16, 1e-3)])
def test_a_mask_that_is_drawn_in_pieces_is_the_plain_one(dtype, rounding):
    expected, next_draws = trained(dtype)
    activation = 32 * masks._granule(next_draws.device) * dtype.itemsize
    with cuda.room(1.5 * activation), jupyter_gpu.fitbatch(exact=True) as fit:
        gradients, draws = trained(dtype)
    assert apart(gradients, expected) < rounding and draws.equal(next_draws)
    assert fit.report.exact and masks._pieces_agree[draws.device, dtype]


def test_pieces_that_are_not_whole_rounds_are_found_out():
    like = torch.empty(0, device="cuda")
    granule, before = masks._granule(like.device), torch.cuda.get_rng_state()

    def now(func, /, *args, **kwargs):
        return func(*args, **kwargs)

    assert masks._try_pieces(now, like, granule)
    assert not masks._try_pieces(now, like, granule + 1024)
    assert torch.cuda.get_rng_state().equal(before)
