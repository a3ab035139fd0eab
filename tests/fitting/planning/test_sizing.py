"""How sizes are found."""

import math

import pytest
import torch

import jupyter_gpu
from tests.fitting import harness
from tests.fitting.harness import ROUNDING, Counted, Job, apart, forwards_of
from tests.fitting.processes import notebook

pytestmark = pytest.mark.card_too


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
    assert len(fit.report.ooms) <= 3 + (harness.DEVICE == "cpu")  # whose kernels take workspaces
    assert fit.report.sizes[-1].micro_batches <= max(fewest + 1, 1.25 * fewest)


def test_one_long_batch_does_not_slow_the_short_ones(capped):
    need, job, plain = harness.peak_of(capped, Job().run), Job(Counted), Job(Counted)
    lengths = (8, 64, 8, 64, 32, 8)
    with harness.room(capped, 0.3 * need), jupyter_gpu.fitbatch() as fit:
        forwards = [forwards_of(job, length=length) for length in lengths]
    for length in lengths:
        plain.step(length)
    assert job.distance(plain) < ROUNDING
    assert forwards[0] == forwards[5] == [32] and forwards[2][-1] == 32
    long, medium = fit.report.sizes[-2:]
    assert long.micro_batch < medium.micro_batch
    assert {oom.step for oom in fit.report.ooms} == {2}


def test_evaluation_has_a_size_of_its_own(capped):
    need, job = harness.peak_of(capped, Job().run), Job()
    with harness.room(capped, 0.15 * need), jupyter_gpu.fitbatch() as fit:
        job.run(2)
        with torch.no_grad():
            got = [harness.flat([job.model.eval()(job.x)]) for _ in range(2)][-1]
    assert apart(got, harness.flat([job.model(job.x)])) < ROUNDING
    sizes = {size.training: size.micro_batch for size in fit.report.sizes if size.micro_batch}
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
    assert "paged" not in second.stdout and "(3 calls)" in second.stdout
    assert harness.notices(again.stderr), "the user is told in each run"
