"""Where the samples are not apart, operators run again in the backward, and Python does not."""

import pytest

from jupyter_gpu import fitbatch
from tests.fitting import harness
from tests.fitting.harness import ROUNDING, BatchNorm, Job, Net, peak_of, room

pytestmark = pytest.mark.card_too

STEPS = 6


def run(capped, build, step=Job.step):
    """The methods that were used, and the bytes that the last step paged."""
    plain, job = Job(build), Job(build)
    peak = max(peak_of(capped, lambda: step(plain)) for _ in range(STEPS))
    with room(capped, 0.6 * peak), fitbatch() as fit:
        for _ in range(STEPS):
            before = fit.report.paged_bytes
            step(job)
        paged = fit.report.paged_bytes - before
    assert job.distance(plain) < ROUNDING and fit.report.exact
    return {size.method for size in fit.report.sizes}, paged


def test_batchnorm_is_recomputed(capped):
    assert run(capped, lambda: Net(BatchNorm, depth=16)) == ({"offload", "recompute"}, 0)


def test_a_forward_may_read_what_changes_before_the_backward(capped):
    factor = [1.0]

    class Scaled(BatchNorm):
        def forward(self, x):
            return super().forward(x) * factor[0]

    def step(job):
        factor[0] = 1.0
        job.step(before_backward=lambda: factor.__setitem__(0, 2.0))

    assert run(capped, lambda: Net(Scaled, depth=16), step) == ({"offload", "recompute"}, 0)


def test_a_forward_need_not_be_able_to_run_in_the_backward(capped):
    is_open = [True]

    class Guarded(BatchNorm):
        def forward(self, x):
            assert is_open[0]
            return super().forward(x)

    def step(job):
        is_open[0] = True
        job.step(before_backward=lambda: is_open.__setitem__(0, False))

    assert run(capped, lambda: Net(Guarded, depth=16), step) == ({"offload", "recompute"}, 0)


def test_less_is_recomputed_where_there_is_room_and_the_host_has_none(capped):
    def make():
        job = Job(lambda: Net(BatchNorm, depth=64))
        job.optimizer.param_groups[0]["lr"] = 0  # at this depth, training would amplify rounding
        return job

    plain, counts = make(), []
    need = peak_of(capped, plain.run)
    for share in (0.8, 0.24):
        job = make()
        with room(capped, share * need), harness.full_host(), fitbatch() as fit:
            job.run(2)
            with harness.kernels("gelu") as rows:
                job.step()
        counts.append(len(rows))
        assert job.distance(plain) < ROUNDING
        assert {size.method for size in fit.report.sizes} == {"recompute"}
    assert 64 < counts[0] < counts[1] <= 128
