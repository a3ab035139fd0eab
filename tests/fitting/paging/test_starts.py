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
    total.add_(x[: len(total)] + torch.rand((), device=x.device))  # it does not say that it draws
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
def test_it_writes_and_draws_once(capped, name):
    def make():
        torch.manual_seed(0)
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


def test_a_large_operand_costs_a_cell_that_fits_no_copy(capped):
    model, x = Adding(2**20).to(DEVICE), torch.ones(2**20, device=DEVICE)
    with harness.full_host(), jupyter_gpu.fitbatch() as fit:
        nn.Sequential(nn.PReLU().to(DEVICE), model).requires_grad_(False)(x)
    assert not fit.report.ooms and 1 <= model.total.min() <= model.total.max() < 2


def test_an_operand_that_could_not_be_kept_ends_the_cell(capped):
    model, x = Adding(2**20).to(DEVICE), torch.ones(2**21, device=DEVICE)
    with pytest.raises(torch.OutOfMemoryError), harness.room(capped, 6 * 2**20):  # noqa: SIM117
        with harness.full_host(), jupyter_gpu.fitbatch() as fit:
            nn.PReLU().to(DEVICE)(x[:1])
            model(x)
    assert "add_and_double may be half done" in fit.report.refusal
