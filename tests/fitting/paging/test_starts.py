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


@torch.library.custom_op("tests::count_into", mutates_args=("out",))
def count_into(out: torch.Tensor, size: int) -> None:
    CALLS.append(size)
    out.resize_(4).fill_(1)
    made_before = torch.ones(size // 8, device=out.device)
    out += torch.ones(size, device=out.device).sum() * made_before.mean()


CALLS = []


def test_a_kernel_that_writes_is_never_run_twice(capped):
    out = torch.empty(0, device=DEVICE)
    CALLS.clear()
    with harness.room(capped, 5 * 2**20), jupyter_gpu.fitbatch() as fit:
        nn.PReLU().to(DEVICE)(out)
        in_the_way = [torch.ones(2**18, device=DEVICE) for _ in range(3)]
        count_into(out, 2**20)
    assert fit.report.ooms and CALLS == [2**20]
    assert out.tolist() == [2**20 + 1] * 4 and all(x.all() for x in in_the_way)


@torch.library.custom_op("tests::scale", mutates_args=("x",))
def scale(x: torch.Tensor, draws: bool) -> None:
    x.mul_(2)
    if draws:
        x.mul_(torch.rand((), device=x.device))


@pytest.mark.card
def test_one_that_is_larger_than_the_card_runs_on_the_host_unless_it_draws(card):
    with harness.room(card, 2**22), jupyter_gpu.fitbatch():
        nn.PReLU().cuda()(torch.ones(1).cuda())
        x = torch.ones(2**21, device="cuda")
        scale(x, draws=False)
        with pytest.raises(torch.OutOfMemoryError):
            scale(x, draws=True)
        assert x.cpu().eq(2).all()


def test_a_kernel_that_has_written_and_finds_no_room_ends_the_cell(capped):
    model, x = Adding(2**20).to(DEVICE), torch.ones(2**21, device=DEVICE)
    with pytest.raises(torch.OutOfMemoryError), harness.room(capped, 6 * 2**20):  # noqa: SIM117
        with harness.full_host(), jupyter_gpu.fitbatch() as fit:
            nn.PReLU().to(DEVICE)(x[:1])
            model(x)
    assert "add_and_double may be half done" in fit.report.refusal
