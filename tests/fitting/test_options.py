"""The options, the report and the notices, from Python and as a magic."""

import warnings
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import jupyter_gpu
from jupyter_gpu.fitting.utils import internals, self_test
from tests.fitting import harness
from tests.fitting.harness import CANNOT, ROUNDING, Job, apart, notices
from tests.fitting.processes import notebook


def fitted(capped, share, *args, **options):
    """The plain job, the same under a share of its memory, and the report."""
    plain, job = Job(*args), Job(*args)
    need = harness.peak_of(capped, plain.run)
    with harness.room(capped, share * need), jupyter_gpu.fitbatch(**options) as fit:
        job.run()
    return plain, job, fit.report


@pytest.mark.card_too
def test_while_memory_suffices_nothing_differs_and_nothing_is_said(capped, capsys):
    plain, before = Job(harness.with_dropout), harness.torch_state()
    need = harness.peak_of(capped, plain.run)
    job = Job(harness.with_dropout)
    with jupyter_gpu.fitbatch() as fit:
        assert harness.peak_of(capped, job.run) <= need + 16 * 1024  # a generator's state
    assert job.distance(plain) == 0
    assert (fit.report.steps, fit.report.ooms, fit.report.sizes) == (3, (), ())
    assert fit.report.exact and "nothing was split" in str(fit.report)
    assert capsys.readouterr() == ("", "")
    assert not harness.changes(before, harness.torch_state())


@pytest.mark.card_too
def test_the_report_tells_each_oom_and_where_it_struck(capped):
    job = Job()
    with jupyter_gpu.fitbatch() as fit:
        capped.fail_after(0)
        job.step()
        job.step(before_backward=lambda: capped.fail_after(30))
        assert fit.report.steps == 2, "it can be read meanwhile"
        job.step()
    assert job.distance(Job().run()) < ROUNDING
    ooms = [(oom.step, oom.where, oom.model) for oom in fit.report.ooms]
    assert ooms == [(1, "forward", "Net"), (2, "backward", "Net")]
    assert "3 steps, 2 out-of-memory errors. Result: exact." in str(fit.report)
    assert "OOM at step 2, in the backward of Net" in str(fit.report)


@pytest.mark.card_too
def test_a_split_is_announced_once_with_the_size_that_is_used(capped, capsys):
    plain, job, report = fitted(capped, 0.35)
    size = report.sizes[-1]
    (line,) = notices(capsys.readouterr().err)
    assert line.startswith("%%fitbatch: A batch of 32 does not fit in ")
    assert ("GPU memory" in line) == (harness.DEVICE == "cuda")
    assert f"{size.micro_batches} micro-batches of " in line
    assert line.endswith(f" {size.micro_batch}. You get the same gradient as with enough memory.")
    assert sum(size.calls for size in report.sizes) == 3
    assert job.distance(plain) < ROUNDING


@pytest.mark.parametrize(
    ("build", "options", "topic", "words"),
    [
        (harness.with_batchnorm, {"micro_batch": 8}, "BatchNorm", "Drop --micro-batch"),
        (harness.with_other_draws, {}, "random draws", "distribution"),
    ],
)
@pytest.mark.card_too
def test_a_difference_gets_one_notice(capped, capsys, build, options, topic, words):
    *_, report = fitted(capped, 0.35, build, **options)
    lines = notices(capsys.readouterr().err)
    assert sum(topic in line and words in line for line in lines) == 1
    assert not any(line.endswith("as with enough memory.") for line in lines)
    assert len(lines) == len(set(lines)) == 2
    assert not report.exact and report.differences == (topic,)
    assert f"not exact ({topic})" in str(report)


def test_micro_batch_starts_split_without_an_oom(capsys):
    job = Job(rows=30)
    with jupyter_gpu.fitbatch(micro_batch=8) as fit:
        job.run()
    assert job.distance(Job(rows=30).run()) < ROUNDING
    assert not fit.report.ooms
    assert [(s.batch, s.micro_batches, s.micro_batch) for s in fit.report.sizes] == [(30, 4, 8)]
    (line,) = notices(capsys.readouterr().err)
    assert "does not fit" not in line


def test_a_micro_batch_above_the_batch_changes_nothing():
    job = Job()
    with jupyter_gpu.fitbatch(micro_batch=64) as fit:
        job.run()
    assert job.distance(Job().run()) == 0 and not fit.report.sizes


def test_a_micro_batch_that_does_not_fit_shrinks(capped):
    plain, job, report = fitted(capped, 0.25, micro_batch=16)
    assert job.distance(plain) < ROUNDING
    assert report.sizes[-1].micro_batch < 16


@pytest.mark.parametrize("budget", ["600KB", 600 * 1024])
def test_max_memory_splits_on_a_cpu_and_really_saves_memory(capped, budget):
    plain, job = Job(), Job()
    need = harness.peak_of(capped, plain.run)
    with jupyter_gpu.fitbatch(max_memory=budget) as fit:
        peak = harness.peak_of(capped, job.run)
    assert job.distance(plain) < ROUNDING
    assert fit.report.sizes and 300 * 1024 < peak < 0.45 * need
    assert harness.peak_of(capped, job.run) > 0.9 * need, "the budget ends with the block"


def test_a_generous_max_memory_changes_nothing():
    job = Job()
    with jupyter_gpu.fitbatch(max_memory="80%") as fit:
        job.run()
    assert job.distance(Job().run()) == 0 and not fit.report.sizes


@pytest.mark.card_too
@pytest.mark.parametrize(
    ("build", "remedy"),
    [
        (harness.with_batchnorm, "recompute"),
        (lambda: harness.Net(lambda: nn.Dropout(0.2), depth=9), "split"),
    ],
    ids=["batchnorm", "dropout"],
)
@pytest.mark.parametrize("host", [harness.only_paged, nullcontext, harness.full_host])
def test_batchnorm_and_dropout_stay_as_they_are(capped, capsys, build, remedy, host):
    def run(job):
        torch.manual_seed(1)
        return job.run()

    plain, job = Job(build), Job(build)
    need = harness.peak_of(capped, lambda: run(plain))
    with harness.room(capped, 0.7 * need), host(), jupyter_gpu.fitbatch() as fit:
        run(job)
    assert job.distance(plain) < ROUNDING
    assert apart(*(harness.flat(j.model.buffers()) for j in (job, plain))) < ROUNDING
    remedy = "offload" if host is harness.only_paged else remedy
    assert fit.report.ooms and fit.report.exact and fit.report.sizes[-1].method == remedy
    assert ("since its BatchNorm needs" in capsys.readouterr().err) == (remedy == "recompute")
    assert bool(fit.report.paged_bytes) == (host is not harness.full_host)


@pytest.mark.card_too
@pytest.mark.parametrize("share", [0.6, 0.25])
def test_a_batch_that_is_sorted_by_class_learns_the_same(capped, precision, share):
    """Each micro-batch would hold one class, which BatchNorm would then take out."""
    plain, job = Job(harness.with_batchnorm), Job(harness.with_batchnorm)
    for each in (plain, job):
        each.y = each.y.sort().values
        each.x += each.y[:, None, None]
    need = harness.peak_of(capped, lambda: plain.run(5))
    with harness.room(capped, share * need), jupyter_gpu.fitbatch() as fit:
        job.run(5)
    assert fit.report.ooms and fit.report.exact
    assert job.distance(plain) < precision.rounding


@pytest.mark.card_too
@pytest.mark.parametrize("size", [16, 5])
@pytest.mark.parametrize("share", [2, 0.25])
def test_under_micro_batch_batchnorm_is_that_of_accumulation_by_hand(capped, size, share):
    """Whatever the room, and with statistics that advance once."""

    class ByHand(Job):
        def forward(self, x, y):
            return self.loss(torch.cat([self.model(part) for part in x.split(size)]), y)

    plain, job, whole = ByHand(harness.with_batchnorm), *(Job(harness.with_batchnorm) for _ in "ab")
    need = harness.peak_of(capped, plain.run)
    with harness.room(capped, share * need), jupyter_gpu.fitbatch(micro_batch=size) as fit:
        first = job.run(1).model.blocks[0][1]
        mean = harness.flat([first.running_mean])
        job.run(2)
    assert job.distance(plain) < ROUNDING and {s.micro_batch for s in fit.report.sizes} == {size}
    assert apart(mean, harness.flat([whole.run(1).model.blocks[0][1].running_mean])) < ROUNDING
    assert first.num_batches_tracked == 3


@pytest.mark.card_too
def test_batchnorm_is_refused_where_only_a_split_would_fit(capped):
    job = Job(harness.with_batchnorm)
    weights = job.weights()
    with (
        pytest.raises(torch.OutOfMemoryError),
        harness.room(capped, 1_200_000),
        harness.full_host(),
        jupyter_gpu.fitbatch() as fit,
    ):
        job.run()
    assert fit.report.refusal.startswith(CANNOT) and "--micro-batch N" in fit.report.refusal
    assert (job.weights() == weights).all()
    fit = jupyter_gpu.fitbatch(micro_batch=4)
    with harness.room(capped, 1_200_000), harness.full_host(), fit:
        job.step()
    assert fit.report.differences == ("BatchNorm",)


@pytest.mark.parametrize(
    "options",
    [
        {"micro_batch": 0},
        {"micro_batch": 2.5},
        {"micro_batch": True},
        {"batch_size": -1},
        {"batch_size": "64"},
        {"max_memory": "lots"},
        {"max_memory": "120%"},
        {"max_memory": 0},
        {"max_memory": 0.8},
        {"max_temp": "hot"},
    ],
    ids=str,
)
def test_a_bad_option_is_named_at_once(options):
    with pytest.raises(ValueError) as caught:
        jupyter_gpu.fitbatch(**options)
    assert repr(*options.values()) in str(caught.value)


def test_a_mistyped_magic_gets_one_line_and_runs_nothing():
    lines = ["--micro-batch 0", "--micro-batch", "--max-memory 6", "--exakt", "--batch-size x", "8"]
    lines.append("--batch-size 1000000000039")
    *cells, last = notebook(*(f"%%fitbatch {line}\nran = True" for line in lines), "'ran' in dir()")
    for cell in cells:
        assert cell.error == "UsageError"
        assert len((cell.stdout + cell.stderr).strip().splitlines()) == 1
    assert last.value is False


def test_the_magic_takes_the_options_and_reports_on_the_last_cell():
    early, asked, report, budget, exact, _, last = notebook(
        "%fitbatch",
        "%%fitbatch --micro-batch 8\nJob().run().distance(Job().run())",
        "%fitbatch",
        "%%fitbatch --max-memory 600KB\n_ = Job().run()",
        "%%fitbatch --exact --micro-batch 8\n_ = Job(with_batchnorm).run()",
        "%%fitbatch\npass",
        "%fitbatch",
    )
    assert "No %%fitbatch cell" in early.stdout
    assert asked.value < ROUNDING
    assert "6 steps" in report.stdout and "batch 32 as 4 × 8" in report.stdout
    assert "does not fit" in budget.stderr
    assert "is not split" in exact.stderr and "differs" not in exact.stderr
    assert last.stdout.startswith("0 steps, 0 out-of-memory errors")


def test_a_torch_that_fails_the_self_test_runs_plain_with_a_warning(capped, monkeypatch):
    monkeypatch.setattr(internals, "next_sequence_number", lambda: -1)
    monkeypatch.setattr(self_test, "fault", self_test.fault.__wrapped__)
    job, before = Job(), harness.torch_state()
    with pytest.warns(RuntimeWarning, match="runs plain"), jupyter_gpu.fitbatch(micro_batch=4):
        assert not harness.changes(before, harness.torch_state())
        job.run()
    assert job.distance(Job().run()) == 0


def test_this_torch_passes_the_self_test():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert self_test.fault.__wrapped__() is None


def test_blocks_can_be_nested():
    job, before = Job(), harness.torch_state()
    with jupyter_gpu.fitbatch(micro_batch=16) as outer:
        job.step()
        with jupyter_gpu.fitbatch(micro_batch=4) as inner:
            job.step()
        job.step()
    assert job.distance(Job().run()) < ROUNDING
    assert [(size.micro_batch, size.calls) for size in outer.report.sizes] == [(16, 2)]
    assert [(size.micro_batch, size.calls) for size in inner.report.sizes] == [(4, 1)]
    assert not harness.changes(before, harness.torch_state())


def test_a_class_that_was_defined_in_the_block_is_left_unpatched():
    with jupyter_gpu.fitbatch():

        class Late(nn.Module):
            def forward(self, x):
                return x

    assert not hasattr(Late.forward, "__wrapped__")
