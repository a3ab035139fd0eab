"""What is proven once is not proven again, and what changes after that is still seen."""

from collections import UserList
from unittest import mock

import pytest
import torch
from torch import nn

from jupyter_gpu import fitbatch
from jupyter_gpu.fitting import Engine, Options, Remembered
from jupyter_gpu.fitting.planning import planner
from jupyter_gpu.fitting.verify.trace import Trace
from tests.fitting import harness
from tests.fitting.harness import ROUNDING, WIDTH, Job, Net, peak_of, room

pytestmark = pytest.mark.card_too


def counting(owner, name):
    return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def with_layer(forward):
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.calls, self.weight = 0, nn.Parameter(torch.randn(WIDTH, WIDTH) / 4)

        def forward(self, x):
            return forward(self, x)

    return lambda: Net(Layer, depth=2)


def mixed(x):
    return x - x.mean(0)


class Squared(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient


@pytest.mark.parametrize(
    "build",
    [
        Net,
        harness.with_batchnorm,
        harness.with_dropout,
        with_layer(lambda self, x: x[..., None, :].squeeze(-2) @ self.weight.T),
        with_layer(lambda _, x: x.clamp(-1, 1) if (x.abs() > 0.1).any() else x),
        with_layer(lambda _, x: Squared.apply(x)),
    ],
    ids=["plain", "batchnorm", "dropout", "views", "branch", "function"],
)
def test_a_settled_step_is_not_traced(build):
    job = Job(build)
    with fitbatch(micro_batch=8) as fit:
        job.run(3)
        with counting(Trace, "__init__") as traces:
            job.run(2)
    assert traces.call_count == 0
    assert [(size.micro_batches, size.calls) for size in fit.report.sizes] == [(4, 5)]


def catches_everything(_, x, on):
    try:
        return mixed(x) if on else x
    except Exception:
        return x


def writes_a_weight(self, x, on):
    if on:
        self.weight.data.mul_(0.9)
    return x @ self.weight


def wires_otherwise(_, x, on):
    across = x.transpose(0, 1)
    return ((across if on else x).softmax(1)).reshape(x.shape)


def in_place_out_of_sight(_, x, on):
    x = x.clone()
    with torch._C.DisableTorchFunction():
        if on:
            x -= x.mean(0)
    return x.sin()


SWITCHED = {
    "another_function": lambda _, x, on: mixed(x) if on else x,
    "another_number": lambda _, x, on: x.softmax(0 if on else 1),
    "another_keyword": lambda _, x, on: x.softmax(dim=0 if on else 1),
    "the_size": lambda _, x, on: x * (1 + on * len(x) / 100),
    "another_slice": lambda _, x, on: x + x[slice(1) if on else slice(None)],
    "another_array": lambda _, x, on: x * x.new_tensor(torch.full([1], 1 + on * len(x)).numpy()),
    **{
        forward.__name__: forward
        for forward in (catches_everything, writes_a_weight, wires_otherwise, in_place_out_of_sight)
    },
}


@pytest.mark.parametrize("name", SWITCHED)
def test_a_switch_that_the_engine_cannot_see_is_noticed(name):
    switch = UserList([False])

    def train(job):
        for step in range(6):
            switch[0] = step >= 4
            job.step()
        return job

    build = with_layer(lambda self, x: SWITCHED[name](self, x, switch[0]))
    plain, job = train(Job(build)), Job(build)
    with fitbatch(micro_batch=8) as fit:
        train(job)
    assert job.distance(plain) < ROUNDING
    assert [size.calls for size in fit.report.sizes if size.method == "split"] == [4]


def counts(self, x):
    self.calls += 1
    return x


def counts_and_compares(self, x):
    self.calls += 1
    return x.sin() if isinstance(self.calls, int) and self.calls % 100 < 50 else x


def mixes_large_batches_later(self, x):
    self.calls += 1
    return mixed(x) if self.calls > 6 and len(x) > 8 else x


def scales_by_the_count(self, x):
    self.calls += 1
    return x * (1 + self.calls / 10)


def loops_by_the_count(self, x):
    self.calls += 1
    return mixed(x) if len(x) > 8 and len(range(self.calls)) > 6 else x


@pytest.mark.parametrize(
    ("forward", "split", "proofs"),
    [
        (counts, 10, 3),
        (counts_and_compares, 10, 3),
        (mixes_large_batches_later, 6, None),
        (scales_by_the_count, 10, 10),
        (loops_by_the_count, 6, None),
    ],
)
def test_a_counter_is_proven_again_only_if_it_matters(forward, split, proofs):
    plain, job = Job(with_layer(forward)).run(10), Job(with_layer(forward))
    with counting(planner, "prove") as prove, fitbatch(micro_batch=8) as fit:
        job.run(10)
    assert job.distance(plain) < ROUNDING
    assert repr(job.model.blocks[0][1].calls) == "10"
    assert sum(size.calls for size in fit.report.sizes if size.method == "split") == split
    assert proofs in (None, prove.call_count)


def run_twice(capped, build, between):
    """The proofs of the second run."""
    plain, job, cell = Job(build), Job(build), Remembered({}, "cell")
    peak = peak_of(capped, lambda: plain.run(3))
    with room(capped, 0.5 * peak), Engine(Options(), cell):
        job.run(3)
    between(job, plain)
    plain.run(3)
    with (
        counting(planner, "prove") as prove,
        room(capped, 0.5 * peak),
        Engine(Options(), cell),
    ):
        job.run(3)
    assert job.distance(plain) < ROUNDING
    return prove.call_count


def test_a_second_run_of_the_cell_needs_no_proof(capped):
    assert run_twice(capped, Net, lambda *_: None) == 0


def test_a_second_run_with_other_code_is_proven(capped):
    class Edited(Net):
        def forward(self, x):
            return super().forward(x)

    def edit(*_):
        Edited.forward = lambda self, x: Net.forward(self, mixed(x) if len(x) == 32 else x)

    assert run_twice(capped, Edited, edit) > 0


def test_a_second_run_with_another_setting_of_a_library_is_proven(capped):
    def build():
        layers = nn.Linear(harness.FEATURES, WIDTH), *(nn.Softmax(1) for _ in range(8))
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(64 * WIDTH, harness.CLASSES))

    def edit(*jobs):
        for job in jobs:
            job.model[1].dim = 0

    assert run_twice(capped, build, edit) > 0
