"""Autograd's less usual ways, in steps that are short of memory."""

import pytest
import torch
from torch.func import functional_call, jvp
from torch.nn import functional as F

import jupyter_gpu
from tests.fitting import harness
from tests.fitting.harness import ROUNDING, Job

pytestmark = pytest.mark.card_too


def assert_right(capped, kind, share, steps=3):
    plain, job = kind(), kind()
    need = harness.peak_of(capped, lambda: plain.run(steps))
    with harness.room(capped, share * need), jupyter_gpu.fitbatch() as fit:
        job.run(steps)
    assert fit.report.ooms and job.distance(plain) < ROUNDING


@pytest.mark.parametrize("share", [0.3, 0.6])
def test_forward_mode_has_tensors_of_zeros_that_have_no_memory(capped, share):
    class Tangents(Job):
        def forward(self, x, y):
            weights = dict(self.model.named_parameters())
            out, slope = jvp(lambda x: functional_call(self.model, weights, x), (x,), (x.cos(),))
            return F.cross_entropy(out, y) + slope.square().mean()

    assert_right(capped, Tangents, share)


def test_a_gradient_penalty_that_only_a_late_step_has_is_foreseen(capped):
    class Lazy(Job):
        def forward(self, x, y):
            out = self.model(x := x.clone().requires_grad_())
            if len(self.losses) % 5 < 4:
                return F.cross_entropy(out, y)
            (slope,) = torch.autograd.grad(out.sum(), x, create_graph=True)
            return F.cross_entropy(out, y) + slope.square().sum()

    assert_right(capped, Lazy, 0.7, steps=10)


@pytest.mark.card
def test_a_forward_on_a_side_stream(card):
    side = torch.cuda.Stream()

    class Aside(Job):
        def forward(self, x, y):
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                out = self.model(x)
            torch.cuda.current_stream().wait_stream(side)
            return F.cross_entropy(out, y)

    assert_right(card, Aside, 0.5)
