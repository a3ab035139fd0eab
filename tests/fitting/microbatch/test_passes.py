"""How many forwards a split step takes."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import jupyter_gpu
from tests.fitting import harness
from tests.fitting.harness import CLASSES, ROUNDING, Counted, Job, apart, forwards_of

pytestmark = pytest.mark.card_too


def one_hot(y):
    return F.one_hot(y, CLASSES).to(Job.precision.dtype)


_WEIGHTS = torch.linspace(0.2, 2, CLASSES, dtype=torch.float64)
_EARLY_ROWS = torch.arange(32) < 8  # a whole micro-batch
STOCK_LOSSES = {
    "cross_entropy": F.cross_entropy,
    "module": lambda out, y: nn.CrossEntropyLoss(
        _WEIGHTS.to(y.device, Job.precision.dtype), label_smoothing=0.1
    )(out, y),
    "masked": lambda out, y: F.cross_entropy(out, y.masked_fill(_EARLY_ROWS.to(y.device), -100)),
    "sum": lambda out, y: F.cross_entropy(out, y, reduction="sum") / 32,
    "nll": F.nll_loss,
    "mse": lambda out, y: F.mse_loss(out, one_hot(y)),
    "l1": lambda out, y: F.l1_loss(out, one_hot(y)),
    "huber": lambda out, y: F.huber_loss(out, one_hot(y)),
    "bce": lambda out, y: F.binary_cross_entropy_with_logits(out, one_hot(y)),
}


def quietest_step(job):
    """The forwards of a step after the first few, which have the rehearsals."""
    job.run(4)
    return min((forwards_of(job) for _ in range(2)), key=len)


@pytest.mark.parametrize("loss", STOCK_LOSSES)
def test_a_stock_loss_takes_one_forward_for_each_micro_batch(precision, loss):
    job = Job(Counted, STOCK_LOSSES[loss], length=8)
    with jupyter_gpu.fitbatch(micro_batch=8):
        assert quietest_step(job) == [8] * 4
    assert job.distance(Job(Counted, STOCK_LOSSES[loss], length=8).run(6)) < precision.rounding


@pytest.mark.parametrize("divided", ["by_the_loss", "by_hand"])
def test_a_batch_without_labels_has_a_zero_gradient(precision, divided):
    def loss(out, y):
        if divided == "by_the_loss":
            return F.cross_entropy(out, y)
        return F.cross_entropy(out, y, reduction="sum") / (y >= 0).sum()  # as Trainer does

    job = Job(Counted, loss, length=8)
    with jupyter_gpu.fitbatch(micro_batch=8):
        assert quietest_step(job) == [8] * 4
        job.y.fill_(-100)
        job.step()
    assert math.isnan(job.losses[-1]) and not job.gradients[-1].any()


def test_a_loss_inside_the_model_takes_one_forward_for_each_micro_batch():
    class OwnLoss(Counted):
        def forward(self, x, y):
            return F.cross_entropy(super().forward(x), y, ignore_index=0)

    class OwnLossJob(Job):
        def forward(self, x, y):
            return self.model(x, y)

    job = OwnLossJob(OwnLoss, length=8)
    with jupyter_gpu.fitbatch(micro_batch=8):
        assert quietest_step(job) == [8] * 4
    assert job.distance(OwnLossJob(OwnLoss, length=8).run(6)) < ROUNDING


def test_any_other_loss_repeats_all_cuts_but_the_last(precision):
    job = Job(Counted, harness.contrastive)
    with jupyter_gpu.fitbatch(micro_batch=8):
        forwards = quietest_step(job)
    assert set(forwards) == {8} and len(forwards) <= 7
    assert job.distance(Job(Counted, harness.contrastive).run(6)) < precision.rounding


@pytest.mark.parametrize("strikes", ["loss", "backward"])
def test_the_last_cut_is_given_up_when_its_room_is_needed(capped, strikes):
    job = Job(Counted, harness.contrastive)
    with jupyter_gpu.fitbatch(micro_batch=8) as fit:
        assert len(quietest_step(job)) == 7

        def crowd():
            if strikes == "backward":
                return capped.fail_after(0)
            with harness.room(capped, 1000):
                return job.x.new_ones(20_000).sum()

        job.step(before_backward=crowd)
        assert {oom.where for oom in fit.report.ooms} == {strikes}
        forwards = quietest_step(job)
    assert sum(forwards) == 64
    assert job.distance(Job(Counted, harness.contrastive).run(13)) < ROUNDING


def test_the_last_cut_is_not_kept_beside_a_large_loss():
    def large(out, y):
        return harness.contrastive(out, y) + out.repeat(1, 4096).sin().mean()

    with jupyter_gpu.fitbatch(micro_batch=8):
        assert quietest_step(Job(Counted, large, length=8)) == [8] * 8


def test_a_shortcut_for_rare_rows_stays_split_and_is_seldom_checked():
    class Guarded(Counted):
        def forward(self, x):
            out, rare = super().forward(x), x[:, 0, 0] == 9
            return out + rare[:, None] * out.sin() if rare.any() else out

    job, plain = Job(Guarded, length=8), Job(Guarded, length=8)
    job.x[12, 0, 0] = plain.x[12, 0, 0] = 9
    with jupyter_gpu.fitbatch(micro_batch=8) as fit:
        job.run(32)
        assert quietest_step(job) == [8] * 4
    assert [size.method for size in fit.report.sizes] == ["split"]
    assert job.distance(plain.run(38)) < ROUNDING


def test_one_pass_does_not_underflow_under_fp16():
    def train(job, scaled=True):
        scaler = torch.amp.GradScaler(harness.DEVICE, 2.0**24, growth_interval=3, enabled=scaled)
        for _ in range(7):
            job.model.seen().clear()
            job.optimizer.zero_grad()
            with torch.autocast(harness.DEVICE, torch.float16):
                loss = job.forward(job.x, job.y) * 1e-5
            scaler.scale(loss).backward()
            scaler.unscale_(job.optimizer)
            job.gradients.append(harness.flat([job.model.first.weight.grad]))
            scaler.step(job.optimizer)
            scaler.update()
            job.losses.append(len(job.model.seen()))
        return job

    plain, unscaled, job = (Job(Counted, length=8, dtype=torch.float32) for _ in range(3))
    train(plain)
    assert apart(train(unscaled, False).gradients, plain.gradients) > 0.5, "this job does underflow"
    with jupyter_gpu.fitbatch(micro_batch=8):
        train(job)
    for got, expected in zip(job.gradients, plain.gradients, strict=True):
        assert apart(got, expected) < 0.01
    assert min(job.losses) == 4, "some steps took one pass"
