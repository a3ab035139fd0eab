"""How many forwards a split step takes."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import jupyter_gpu
from tests.fitting import harness
from tests.fitting.harness import CLASSES, ROUNDING, Job, Net, apart, forwards_of

pytestmark = pytest.mark.card_too


def one_hot(y):
    return F.one_hot(y, CLASSES).to(Job.precision.dtype)


_WEIGHTS = torch.linspace(0.2, 2, CLASSES, dtype=torch.float64)
_EARLY_ROWS = torch.arange(32) < 8  # a whole micro-batch
LOSSES = {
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
    "focal": lambda out, y: -((1 - out.softmax(1)) ** 2 * out.log_softmax(1) * one_hot(y)).mean(),
    "chosen": lambda out, y: F.cross_entropy(out, y, reduction="none")[y > 0].mean(),
    "picked": lambda out, y: -out.log_softmax(1)[torch.arange(len(out)), y].mean(),
}


def last_step(job):
    return forwards_of(job.run(1))


@pytest.mark.parametrize("loss", LOSSES)
def test_a_loss_of_each_sample_takes_one_forward_for_each_micro_batch(precision, loss):
    job = Job(Net, LOSSES[loss], length=8)
    with jupyter_gpu.fitbatch(micro_batch=8):
        assert last_step(job) == [8] * 4
    assert job.distance(Job(Net, LOSSES[loss], length=8).run(2)) < precision.rounding


@pytest.mark.parametrize("divided", ["by_the_loss", "by_hand"])
def test_a_batch_without_labels_has_a_zero_gradient(precision, divided):
    def loss(out, y):
        if divided == "by_the_loss":
            return F.cross_entropy(out, y)
        return F.cross_entropy(out, y, reduction="sum") / (y >= 0).sum()  # as Trainer does

    job = Job(Net, loss, length=8)
    with jupyter_gpu.fitbatch(micro_batch=8):
        assert last_step(job) == [8] * 4
        job.y.fill_(-100)
        job.step()
    assert math.isnan(job.losses[-1]) and not job.gradients[-1].any()


def test_a_loss_inside_the_model_takes_one_forward_for_each_micro_batch():
    class OwnLoss(Net):
        def forward(self, x, y):
            return F.cross_entropy(super().forward(x), y, ignore_index=0)

    class OwnLossJob(Job):
        def forward(self, x, y):
            return self.model(x, y)

    job = OwnLossJob(OwnLoss, length=8)
    with jupyter_gpu.fitbatch(micro_batch=8):
        assert last_step(job) == [8] * 4
    assert job.distance(OwnLossJob(OwnLoss, length=8).run(2)) < ROUNDING


def test_a_loss_across_the_samples_takes_two(precision):
    job = Job(Net, harness.contrastive)
    with jupyter_gpu.fitbatch(micro_batch=8):
        assert last_step(job) == [8] * 8
    assert job.distance(Job(Net, harness.contrastive).run(2)) < precision.rounding


def test_reads_before_the_backward_take_one_more_between_them(capped):
    class Logging(Job):
        def forward(self, x, y):
            out = self.model(x)
            loss = self.loss(out, y)
            self.read = loss.item(), out.argmax(1).tolist(), float(out.detach().std())
            return loss

    job, plain = Logging(), Logging()
    need = harness.peak_of(capped, lambda: plain.run(2))
    with harness.room(capped, 0.8 * need), jupyter_gpu.fitbatch(micro_batch=8):
        job.step()
        with harness.kernels("gelu") as rows:
            job.step()
    assert set(rows) == {8} and len(rows) <= 2 * 4 * len(job.model.blocks)
    assert job.distance(plain) < ROUNDING and job.read[1] == plain.read[1]


def test_a_shortcut_for_rare_rows_stays_split():
    class Guarded(Net):
        def forward(self, x):
            out, rare = super().forward(x), x[:, 0, 0] == 9
            return out + rare[:, None] * out.sin() if rare.any() else out

    job, plain = Job(Guarded, length=8), Job(Guarded, length=8)
    job.x[12, 0, 0] = plain.x[12, 0, 0] = 9
    with jupyter_gpu.fitbatch(micro_batch=8) as fit:
        assert last_step(job) == [8] * 4
    assert [size.method for size in fit.report.sizes] == ["split"]
    assert job.distance(plain.run(2)) < ROUNDING


def test_one_pass_does_not_underflow_under_fp16():
    def train(job, scaled=True):
        scaler = torch.amp.GradScaler(harness.DEVICE, 2.0**24, growth_interval=3, enabled=scaled)
        for _ in range(7):
            job.optimizer.zero_grad()
            with torch.autocast(harness.DEVICE, torch.float16):
                loss = job.forward(job.x, job.y) * 1e-5
            scaler.scale(loss).backward()
            scaler.unscale_(job.optimizer)
            job.gradients.append(harness.flat([job.model.first.weight.grad]))
            scaler.step(job.optimizer)
            scaler.update()
        return job

    plain, unscaled, job = (Job(Net, length=8, dtype=torch.float32) for _ in range(3))
    train(plain)
    assert apart(train(unscaled, False).gradients, plain.gradients) > 0.5, "this job does underflow"
    with harness.kernels("gelu") as rows, jupyter_gpu.fitbatch(micro_batch=8):
        train(job)
    for got, expected in zip(job.gradients, plain.gradients, strict=True):
        assert apart(got, expected) < 0.01
    assert rows == [8] * (7 * 4 * len(job.model.blocks))


@pytest.mark.parametrize("trains", [False, True])
def test_a_large_state_that_is_carried_on_is_not_computed_from_the_start_again(capped, trains):
    def run(job):
        state, counts = 0, []
        for _ in range(8):
            with torch.set_grad_enabled(trains), harness.kernels("gelu") as rows:
                state = job.model.blocks(job.model.first(job.x) + state)
                loss = state.square().mean()
                if trains:
                    loss.backward()
                job.losses.append(loss.item())
            state = state.detach()
            counts.append(sum(rows))
        return counts

    plain, job = Job(), Job()
    need = harness.peak_of(capped, lambda: run(plain))
    with harness.room(capped, 0.7 * need), jupyter_gpu.fitbatch(micro_batch=8):
        counts = run(job)
    assert max(counts) <= 3 * 32 * len(job.model.blocks)
    assert harness.apart(job.losses, plain.losses) < ROUNDING
