"""An operator that has written to an operand by the time that it runs out of memory."""

import pytest
import torch
from torch import nn
from torch.ao.quantization import FusedMovingAvgObsFakeQuantize

import jupyter_gpu
from tests.fitting import harness
from tests.fitting.harness import DEVICE, flat

pytestmark = pytest.mark.card_too


@torch.library.custom_op("tests::add_and_double", mutates_args=("total",))
def add_and_double(x: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
    total.add_(x[: len(total)])
    return x * 2


class Adding(nn.Module):
    def __init__(self, size):
        super().__init__()
        self.register_buffer("total", torch.zeros(size))

    def forward(self, x):
        return add_and_double(x, self.total)


LAYERS = {
    "custom": lambda: Adding(2**16),
    "custom_on_a_small_operand": lambda: Adding(2**8),
    "observer": FusedMovingAvgObsFakeQuantize,
}


@pytest.mark.parametrize("name", LAYERS)
def test_it_writes_once(capped, name):
    def make():
        model = nn.Sequential(nn.PReLU(), LAYERS[name]()).to(DEVICE, torch.float32)
        return model, torch.arange(2**16, dtype=torch.float32, device=DEVICE)

    @torch.no_grad()
    def run(model, x):
        model[0](x[:1])  # the first model call turns the pager on
        return [model[1](x.mul_(1.1)) for _ in range(24)]  # so only that layer allocates

    plain, x = make()
    need = harness.peak_of(capped, lambda: run(plain, x))
    model, x = make()
    with harness.room(capped, 0.5 * need), harness.only_paged(), jupyter_gpu.fitbatch() as fit:
        run(model, x)
    assert fit.report.ooms and (flat(model.buffers()) == flat(plain.buffers())).all()
