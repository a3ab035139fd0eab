"""How sizes are found, and how many forwards a split step takes."""

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import jupyter_gpu
from tests.fitting import harness
from tests.fitting.harness import CLASSES, ROUNDING, Job, Net, apart
from tests.fitting.processes import notebook

pytestmark = pytest.mark.card_too


class Counted(Net):
    """Notes the rows of each forward, in a place that the engine does not put back."""

    def __init__(self):
        super().__init__()
        seen = []
        self.note, self.seen = (lambda rows: seen.append(rows)), (lambda: seen)

    def forward(self, x):
        self.note(len(x))
        return super().forward(x)


def forwards_of(job, **options):
    job.model.seen().clear()
    job.step(**options)
    return list(job.model.seen())


def fewest_that_fit(capped, size):
    job = Job()
    for count in range(1, 33):
        rows = math.ceil(32 / count)

        def step(rows=rows):
            job.forward(job.x[:rows], job.y[:rows]).backward()

        if harness.peak_of(capped, step) + job.weights().nbytes <= size:
            return count
    raise AssertionError("nothing fits")


@pytest.mark.parametrize("share", [0.15, 0.35, 0.7])
def test_the_size_is_found_in_few_ooms_and_is_nearly_the_largest(capped, share):
    size, job = share * harness.peak_of(capped, Job().run), Job()
    with harness.room(capped, size), jupyter_gpu.fitbatch() as fit:
        job.run(6)
    fewest = fewest_that_fit(capped, size)
    assert len(fit.report.ooms) <= 3
    assert fit.report.sizes[-1].micro_batches <= max(fewest + 1, 1.25 * fewest)


def test_one_long_batch_does_not_slow_the_short_ones(capped):
    need, job, plain = harness.peak_of(capped, Job().run), Job(Counted), Job(Counted)
    lengths = (8, 64, 8, 32, 8)
    with harness.room(capped, 0.3 * need), jupyter_gpu.fitbatch() as fit:
        forwards = [forwards_of(job, length=length) for length in lengths]
    for length in lengths:
        plain.step(length)
    assert job.distance(plain) < ROUNDING
    assert forwards[0] == forwards[4] == [32] and forwards[2][-1] == 32
    long, medium = fit.report.sizes[-2:]
    assert long.micro_batch < medium.micro_batch
    assert {oom.step for oom in fit.report.ooms} == {2}


def test_evaluation_has_a_size_of_its_own(capped):
    need, job = harness.peak_of(capped, Job().run), Job()
    with harness.room(capped, 0.15 * need), jupyter_gpu.fitbatch() as fit:
        job.step()
        with torch.no_grad():
            got = harness.flat([job.model.eval()(job.x)])
    assert apart(got, harness.flat([job.model(job.x)])) < ROUNDING
    sizes = {size.training: size.micro_batch for size in fit.report.sizes}
    assert sizes[False] > sizes[True]


def test_the_size_grows_back_when_memory_returns(capped):
    need, job = harness.peak_of(capped, Job().run), Job(Counted)
    with jupyter_gpu.fitbatch() as fit:
        with harness.room(capped, 0.3 * need):
            job.run(2)
        job.run(20)
        assert forwards_of(job) == [32]
    assert fit.report.sizes
    assert job.distance(Job().run(23)) < ROUNDING


def test_looking_for_more_memory_backs_off(capped):
    need, job = harness.peak_of(capped, Job(rows=8).run), Job(rows=8)
    with harness.room(capped, 0.6 * need), jupyter_gpu.fitbatch() as fit:
        job.run(2)
        settled = capped.failures()
        job.run(100)
    assert capped.failures() - settled <= 4
    assert max(oom.step for oom in fit.report.ooms) <= 2


def test_a_second_run_of_the_cell_starts_from_what_the_first_learnt():
    cell = "%%fitbatch\nJob().run().distance(plain)"
    setup = "plain = Job().run()\ncapped.cap(capped.live() + 2**20)"
    _, _, first, again, second = notebook(setup, cell, "%fitbatch", cell, "%fitbatch")
    assert "OOM at step 1" in first.stdout
    assert again.value < ROUNDING
    assert " 0 out-of-memory errors" in second.stdout and "batch 32 as" in second.stdout
    assert harness.notices(again.stderr), "the user is told in each run"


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
    """The forwards of a step after the first few, at which the probe does not run."""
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
            capped.fail_after(0)
            if strikes == "loss":
                job.x.new_ones(9).add(1)

        job.step(before_backward=crowd)
        assert [oom.where for oom in fit.report.ooms] == [strikes]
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
