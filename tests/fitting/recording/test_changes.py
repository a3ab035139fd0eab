"""A plan is made once, and whatever changes after that still gives the plain result."""

from argparse import Namespace
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

from jupyter_gpu import fitbatch
from jupyter_gpu.fitting.session import computing
from tests.fitting import harness
from tests.fitting.harness import ROUNDING, WIDTH, Job, Net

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
def test_a_settled_step_is_not_planned_again(build):
    job = Job(build)
    with fitbatch(micro_batch=8) as fit:
        job.run(3)
        with counting(computing, "plan") as plans:
            job.run(2)
    assert plans.call_count == 0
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
def test_a_switch_in_the_forward_is_obeyed(name):
    switch = [False]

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
    assert fit.report.sizes[0].calls >= 4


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
    "forward",
    [
        counts,
        counts_and_compares,
        mixes_large_batches_later,
        scales_by_the_count,
        loops_by_the_count,
    ],
)
def test_a_counter_advances_once_in_each_step(forward):
    plain, job = Job(with_layer(forward)).run(10), Job(with_layer(forward))
    with fitbatch(micro_batch=8) as fit:
        job.run(10)
    assert job.distance(plain) < ROUNDING and job.model.blocks[0][1].calls == 10
    assert sum(size.calls for size in fit.report.sizes if size.method == "split") >= 6


def changed_at_step_4(build, change, **options):
    """The job under fitbatch, and the plain one. `change` is called before each step."""

    def train(job):
        torch.manual_seed(1)
        for step in range(7):
            change(job.model, step >= 4)
            job.step()
        return job

    plain, job = train(Job(build)), Job(build)
    with fitbatch(micro_batch=8, **options) as fit:
        train(job)
    assert fit.report.sizes[0].method == "split"
    assert job.distance(plain) < ROUNDING
    return job, plain


# How a flag is wrapped, and how it is read.
SETTINGS = {
    "numpy_scalar": (np.float32, bool),
    "array": (lambda on: np.array([on]), np.any),
    "list": (lambda on: [on], any),
    "tuple": (lambda on: (0, on), any),
    "dict": (lambda on: {"on": on}, lambda x: x["on"]),
    "namespace": (lambda on: Namespace(on=on), lambda x: x.on),
    "none_at_first": (lambda on: [1] if on else None, bool),
}


@pytest.mark.parametrize("home", ["attribute", "variable"])
@pytest.mark.parametrize("kind", SETTINGS)
def test_a_setting_that_only_the_whole_batch_obeys_is_noticed(kind, home):
    (wrap, read), setting = SETTINGS[kind], None

    def forward(self, x):
        is_on = read(self.setting if home == "attribute" else setting)
        return mixed(x) if is_on and len(x) == 32 else x

    def change(model, on):
        nonlocal setting
        if home == "variable":
            setting = wrap(on)
        for block in model.blocks if home == "attribute" else ():
            block[1].setting = wrap(on)

    changed_at_step_4(with_layer(forward), change)


def test_a_container_that_the_loop_replaces_counts_each_call_once():
    state, counts = None, []

    def forward(_, x):
        state["calls"] += 1
        return x * state["calls"]

    def change(*_):
        nonlocal state
        counts.append(state and state["calls"])
        state = {"calls": 0}

    changed_at_step_4(with_layer(forward), change)
    assert counts[1:] == [2] * 13


def only_layers():
    layers = nn.Linear(harness.FEATURES, WIDTH), nn.Dropout(0.0), nn.Softmax(1), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(64 * WIDTH, harness.CLASSES))


def add_spectral_norm(model, on):
    if on and not hasattr(model[0], "weight_u"):
        nn.utils.spectral_norm(model[0])


def add_parametrization(model, on):
    if on and not hasattr(model[0], "parametrizations"):
        nn.utils.parametrizations.spectral_norm(model[0])


LAYER_CHANGES = {
    "dropout": lambda model, on: setattr(model[1], "p", 0.3 * on),
    "dimension": lambda model, on: setattr(model[2], "dim", 1 - on),
    "forward": lambda model, on: on and setattr(model[1], "forward", mixed),
    "hook_and_buffers": add_spectral_norm,
    "parametrization": add_parametrization,
}


@pytest.mark.parametrize("name", LAYER_CHANGES)
def test_a_change_to_one_of_pytorchs_layers_is_noticed(name):
    job, plain = changed_at_step_4(only_layers, LAYER_CHANGES[name], exact=True)
    for pair in zip(job.model.buffers(), plain.model.buffers(), strict=True):
        assert torch.allclose(*pair)


def test_pooling_in_channels_last_is_split():
    class Pooled(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(harness.FEATURES, harness.CLASSES, 3)

        def forward(self, x):
            images = x.unflatten(1, (8, 8)).permute(0, 3, 1, 2)
            features = self.conv(images).contiguous(memory_format=torch.channels_last)
            return nn.functional.adaptive_avg_pool2d(features, 1).flatten(1)

    changed_at_step_4(Pooled, lambda *_: None)
