"""A model that cannot be split has its blocks recomputed, once a paged step has shown it safe."""

from collections import UserList

import pytest

from jupyter_gpu import fitbatch
from tests.fitting.harness import ROUNDING, BatchNorm, Job, Net, peak_of, room

pytestmark = pytest.mark.card_too

STEPS = 6


def run(capped, build, step=Job.step):
    """The methods that were used, and the bytes that the last step paged."""
    plain, job = Job(build), Job(build)
    peak = max(peak_of(capped, lambda: step(plain)) for _ in range(STEPS))
    with room(capped, 0.6 * peak), fitbatch(exact=True) as fit:
        for _ in range(STEPS):
            before = fit.report.paged_bytes
            step(job)
        paged = fit.report.paged_bytes - before
    assert job.distance(plain) < ROUNDING and fit.report.exact
    return {size.method for size in fit.report.sizes}, paged


def test_blocks_that_give_the_same_again_are_recomputed(capped):
    assert run(capped, lambda: Net(BatchNorm, depth=16)) == ({"offload", "recompute"}, 0)


def test_blocks_that_read_what_changes_before_the_backward_stay_paged(capped):
    factor = UserList([1.0])  # which the engine cannot put back

    class Scaled(BatchNorm):
        def forward(self, x):
            return super().forward(x) * factor[0]

    def step(job):
        factor[0] = 1.0
        job.step(before_backward=lambda: factor.__setitem__(0, 2.0))

    assert run(capped, lambda: Net(Scaled, depth=16), step)[0] == {"offload"}


def test_a_block_that_cannot_run_in_the_backward_stays_paged(capped):
    is_open = UserList([True])

    class Guarded(BatchNorm):
        def forward(self, x):
            assert is_open[0]
            return super().forward(x)

    def step(job):
        is_open[0] = True
        job.step(before_backward=lambda: is_open.__setitem__(0, False))

    assert run(capped, lambda: Net(Guarded, depth=16), step)[0] == {"offload"}
