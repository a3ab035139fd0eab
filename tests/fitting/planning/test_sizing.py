"""How sizes are found."""

import math

import pytest
import torch

import jupyter_gpu
from tests.fitting import harness
from tests.fitting.harness import ROUNDING, Job, apart, forwards_of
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
    need, job, plain = harness.peak_of(capped, Job().run), Job(), Job()
    lengths = (8, 64, 8, 64, 32, 8)
    with harness.room(capped, 0.3 * need), jupyter_gpu.fitbatch() as fit:
        forwards = [forwards_of(job, length=length) for length in lengths]
    for length in lengths:
        plain.step(length)
    assert job.distance(plain) < ROUNDING
    assert forwards[0] == forwards[2] == forwards[5] == [32]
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


def test_the_size_grows_back_when_memory_returns_and_then_the_mode_goes_off(capped):
    if harness.DEVICE == "cpu":
        pytest.skip("the CPU does not tell its room")
    need, job = harness.peak_of(capped, Job().run), Job()
    with jupyter_gpu.fitbatch() as fit:
        with harness.room(capped, 0.3 * need):
            job.run(2)
        assert forwards_of(job) == [32]
        job.run(20)
        assert torch._C._len_torch_dispatch_stack() == 0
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


def test_an_oom_with_the_mode_off_is_refused_and_the_next_run_stays_on():
    cell = """%%fitbatch
job = Job().run(4)
job.step(before_backward=lambda: capped.fail_after(8))
job.distance(Job().run(5))"""
    first, again = notebook(cell, cell)
    assert first.error == "OutOfMemoryError" and "Run the cell again" in first.stderr
    assert again.value < ROUNDING


@torch.no_grad()
def test_a_loop_over_one_model_is_split_after_a_single_call_of_another(capped):
    """As where a prompt is encoded once, and an image is then refined many times."""
    once, job = Job(rows=2), Job()
    need = harness.peak_of(capped, lambda: job.model(job.x))
    with harness.room(capped, 0.4 * need), jupyter_gpu.fitbatch() as fit:
        once.model(once.x)
        for _ in range(4):
            job.model(job.x).sum().item()
    assert fit.report.sizes[-1].method == "split"
