"""The built-in losses of a recorded step: their values, and the errors of their kernels."""

import functools
from contextlib import nullcontext

import pytest
import torch
from torch.nn import functional as F

import jupyter_gpu
from tests.fitting import harness
from tests.fitting.harness import CLASSES, ROUNDING, Job, apart, flat

pytestmark = pytest.mark.card_too


def dense(out, y):
    return F.one_hot(y, CLASSES).to(out)


def weights(out):
    return torch.linspace(0.5, 2, CLASSES).to(out)


def per_pixel(out, y, **options):
    image = out[:, :, None, None] * torch.arange(6).view(2, 3).to(out)
    return F.cross_entropy(image, y[:, None, None].repeat(1, 2, 3), **options)


LOSSES = {
    "mse": lambda out, y, **how: F.mse_loss(out, dense(out, y), **how),
    "smooth_l1": lambda out, y, **how: F.smooth_l1_loss(out, dense(out, y), beta=0.5, **how),
    "huber": lambda out, y, **how: F.huber_loss(out, dense(out, y), delta=0.5, **how),
    "soft_margin": lambda out, y, **how: F.soft_margin_loss(out, dense(out, y), **how),
    "bce": lambda out, y, **how: F.binary_cross_entropy(
        out.sigmoid(), dense(out, y), weights(out), **how
    ),
    "bce_with_logits": lambda out, y, **how: F.binary_cross_entropy_with_logits(
        out, dense(out, y), pos_weight=weights(out), **how
    ),
    "weighted": lambda out, y, **how: F.cross_entropy(out, y, weights(out), ignore_index=2, **how),
    "uint8_labels": lambda out, y, **how: F.cross_entropy(out, y.byte(), **how),
    "per_pixel": lambda out, y, **how: per_pixel(out, y, weight=weights(out), **how),
}


@pytest.mark.parametrize("reduction", ["mean", "sum"])
@pytest.mark.parametrize("name", LOSSES)
def test_each_takes_one_pass(name, reduction):
    plain, job = (Job(loss=functools.partial(LOSSES[name], reduction=reduction)) for _ in range(2))
    with jupyter_gpu.fitbatch(micro_batch=8):
        assert harness.forwards_of(job) == [8] * 4
    assert job.distance(plain.run(1)) < ROUNDING


WRONG_CALLS = {
    "probabilities": lambda out, y: F.binary_cross_entropy(out + 5, dense(out, y)),
    "label": lambda out, y: F.cross_entropy(out, y + CLASSES, weights(out)),
    "label_dtype": lambda out, y: F.cross_entropy(out, y.int()),
    "target_dtype": lambda out, y: F.binary_cross_entropy(out.sigmoid(), F.one_hot(y, CLASSES)),
    "product": lambda out, y: (out @ weights(out).float()).sum(),
}


@pytest.mark.parametrize("name", WRONG_CALLS)
def test_a_wrong_call_raises_the_plain_error_and_leaves_no_gradient(name):
    with pytest.raises((RuntimeError, IndexError)) as plain:
        Job(loss=WRONG_CALLS[name]).step()
    job = Job(loss=WRONG_CALLS[name])
    with pytest.raises(plain.type) as raised, jupyter_gpu.fitbatch(micro_batch=8):
        job.step()
    assert str(raised.value) == str(plain.value)
    assert all(weight.grad is None for weight in job.model.parameters())
    lines = [entry.name for entry in raised.traceback] + getattr(raised.value, "__notes__", [])
    assert any("<lambda>" in line for line in lines)


@pytest.mark.parametrize("own_error", [None, KeyError("the cell's")])
def test_an_operator_that_fails_at_the_cells_end_costs_no_earlier_tensor(own_error):
    job = Job()
    expected = flat([job.model(job.x)])
    with pytest.raises(KeyError if own_error else IndexError), jupyter_gpu.fitbatch(micro_batch=8):
        out = job.model(job.x)
        other = out.tanh()
        loss = F.cross_entropy(out, job.y + CLASSES)
        if own_error:
            raise own_error
    assert apart(flat([out]), expected) < ROUNDING and other.abs().max() <= 1
    with pytest.raises(RuntimeError, match="has no data"):
        loss.item()


def test_a_cell_can_catch_a_late_error_and_go_on():
    plain, job = Job(), Job()
    with jupyter_gpu.fitbatch(micro_batch=8):
        with pytest.raises(IndexError):
            job.forward(job.x, job.y + CLASSES).backward()
        job.run(2)
    assert job.distance(plain.run(2)) < ROUNDING


@pytest.mark.card
def test_a_scaled_gradient_overflows_where_the_plain_one_does():
    """Each micro-batch's share is finite, and a GradScaler must skip the step all the same."""

    def gradient():
        layer = torch.nn.Linear(32, 32, bias=False).cuda()
        with torch.autocast("cuda", torch.float16):
            out = layer(torch.ones(64, 32, device="cuda"))
        (2000 * out.float()).sum().backward()
        return layer.weight.grad

    with jupyter_gpu.fitbatch(micro_batch=8) as fit:
        split = gradient()
    assert fit.report.sizes and gradient().isinf().all() and split.isinf().all()


def test_a_late_error_keeps_the_writes_that_came_before_it():
    def run(cell):
        job, total = Job(), torch.zeros((), dtype=torch.float64, device=harness.DEVICE)
        with pytest.raises(IndexError), cell, torch.no_grad():
            out = job.model(job.x)
            total += out.square().sum()
            total += F.cross_entropy(out, job.y + CLASSES)
        return total.item()

    assert run(jupyter_gpu.fitbatch(micro_batch=8)) == pytest.approx(run(nullcontext()))


REFUSED = {
    "overflow": lambda x: x.half().masked_fill(x > 0, -1e9),
    "bool_minus": lambda x: 1 - (x > 0),
    "int32_labels": lambda x: F.cross_entropy(x, x.argmax(1).int()),
    "expanded": lambda x: x[:, :1].clone().expand(-1, 3).add_(1),
    "index_put": lambda x: x.index_put((x.argmax(1),), x.float()),
    "integer_softmax": lambda x: x.long().softmax(1),
    "integer_gelu": lambda x: F.gelu(x.long()),
    "bool_argmax": lambda x: (x > 0).argmax(1),
    "product": lambda x: x @ x.float().T,
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_call_that_the_kernel_refuses_whatever_its_values_raises_at_once(name):
    job = Job()
    with pytest.raises(RuntimeError) as plain:
        REFUSED[name](job.model(job.x))
    with jupyter_gpu.fitbatch(micro_batch=8), pytest.raises(plain.type) as raised:
        REFUSED[name](job.model(job.x))
    assert str(raised.value) == str(plain.value)
