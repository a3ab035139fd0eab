"""Forwards that are put together at random from layers that mix samples, keep state or branch.

Each is trained in micro-batches, under a cap, or with one allocation failing, and must give the
plain gradient and state every time.
"""

import math
import random
import threading

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import jupyter_gpu
from tests.fitting import harness
from tests.fitting.harness import CLASSES, FEATURES, ROUNDING, WIDTH, Job, apart, flat
from tests.fitting.session.test_failures import places, seeded

pytestmark = pytest.mark.card_too
STEPS = 4


def assigns_data(self, x):
    self.slow.data = 0.9 * self.slow.data + 0.1 * self.linear.bias.data
    return x + self.slow


def averages_into_a_buffer(self, x):
    self.average.lerp_(x.detach().mean((0, 1)), 0.1)
    return x - self.average.clone()


def counts_calls(self, x):
    self.calls += 1
    return x * (1 + self.calls / 10)


def counts_rows(self, x):
    self.calls += len(x)
    return x * (1 + self.calls / 100)


def clips_the_gradient(_, x):
    x.register_hook(lambda gradient: gradient / gradient.norm().clamp(min=0.01) * 0.01)
    return x


HARMLESS = {
    "gelu": lambda _, x: nn.functional.gelu(x),
    "softmax": lambda _, x: x.softmax(1),
    "attention": lambda _, x: (x @ x.transpose(1, 2)).softmax(-1) @ x,
    "flattened": lambda self, x: self.linear(x.flatten(0, 1)).view(len(x), -1, WIDTH),
    "time_major": lambda _, x: x.transpose(0, 1).cumsum(0).transpose(0, 1),
    "zeros_for_each": lambda _, x: x + x.new_zeros(len(x), 1, WIDTH),
    "last_by_index": lambda _, x: x + x[torch.arange(len(x), device=x.device), -1][:, None],
    "guard": lambda _, x: x.clamp(-1, 1) if (x.abs() > 1.8).any() else x,
    "counts_calls": counts_calls,
}
HARMFUL = {
    "centred": lambda _, x: x - x.mean(0),
    "weakly_centred": lambda _, x: x - 1e-4 * x.mean(0),
    "rolled": lambda _, x: x + x.roll(1, 0),
    "first_row": lambda _, x: x + x[:1],
    "row_number": lambda _, x: x + torch.arange(len(x), device=x.device)[:, None, None] / 10,
    "by_size": lambda _, x: x / math.sqrt(len(x)),
    "size_through_int": lambda _, x: x * 2 if int(x.shape[0]) > 9 else x,
    "size_through_a_tensor": lambda _, x: x * 2 if torch.tensor(len(x)) > 9 else x,
    "rare_rows": lambda _, x: x * 2 if (x[:, 0, 0] > 0).sum() > 4 else x,
    "through_a_list": lambda _, x: x * 2 if max(x[:, 0, 0].tolist()) > 0.8 else x,
    "random_branch": lambda _, x: x * 2 if random.random() < 0.5 else x,
    "random_branch_of_torch": lambda _, x: x * 2 if torch.rand(()) < 0.5 else x,
    "assigns_data": assigns_data,
    "averages_into_a_buffer": averages_into_a_buffer,
    "counts_rows": counts_rows,
    "clips_the_gradient": clips_the_gradient,
}


class Layer(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.function, self.linear = (HARMLESS | HARMFUL)[name], nn.Linear(WIDTH, WIDTH)
        self.slow = nn.Parameter(torch.zeros(WIDTH), requires_grad=False)
        self.average, self.calls = nn.Buffer(torch.zeros(WIDTH)), 0

    def forward(self, x):
        return self.function(self, self.linear(x))


class Stack(nn.Sequential):
    def __init__(self, names):
        super().__init__(nn.Linear(FEATURES, WIDTH), *map(Layer, names), nn.Linear(WIDTH, CLASSES))

    def forward(self, x):
        return super().forward(x).mean(1)


def trained(names, loss, before=lambda: None):
    job = Job(lambda: Stack(names), loss, rows=12, length=32)
    job.optimizer.param_groups[0]["lr"] = 0.01  # some stacks would overflow
    random.seed(0)
    before()
    for _ in range(STEPS):
        job.step()
        job.x = job.x.roll(1, 1)
    return job


def assert_the_same(job, plain):
    assert job.distance(plain) < ROUNDING
    assert apart(*(flat(each.model.buffers()) for each in (job, plain))) < ROUNDING
    assert [layer.calls for layer in list(job.model)[1:-1]] == [
        layer.calls for layer in list(plain.model)[1:-1]
    ]


def methods(fit):
    return {size.method for size in fit.report.sizes}


@pytest.mark.parametrize("name", HARMLESS | HARMFUL)
def test_each_layer_by_itself(name):
    plain = trained([name], harness.contrastive)
    with jupyter_gpu.fitbatch(micro_batch=5) as fit:
        job = trained([name], harness.contrastive)
    assert_the_same(job, plain)
    assert name not in HARMLESS or methods(fit) == {"split"}


stacks = st.builds(
    lambda harmless, harmful, order: order.sample(harmless + harmful, len(harmless + harmful)),
    st.lists(st.sampled_from(list(HARMLESS)), min_size=1, max_size=3),
    st.lists(st.sampled_from(list(HARMFUL)), max_size=2),
    st.randoms(use_true_random=True),
)
losses = st.sampled_from([nn.functional.cross_entropy, harness.contrastive])


def test_any_forward_under_any_cap(capped):
    used = set()

    @settings(seeded, max_examples=30)
    @given(stacks, losses, places)
    def check(names, loss, place):
        found = []
        need = harness.peak_of(capped, lambda: found.append(trained(names, loss)))
        with harness.room(capped, need * (0.45 + 0.5 * place)), jupyter_gpu.fitbatch() as fit:
            job = trained(names, loss)
        assert_the_same(job, found[0])
        used.update(methods(fit))

    check()
    assert used >= {"split", "offload"}


def test_any_forward_whichever_allocation_fails(capped):
    failures = []

    @settings(seeded, max_examples=30)
    @given(stacks, losses, st.sampled_from([None, 5]), places)
    def check(names, loss, micro_batch, place):
        plain, start = trained(names, loss), []
        with harness.always_watched(), jupyter_gpu.fitbatch(micro_batch=micro_batch):
            trained(names, loss, lambda: start.append(capped.requests()))
            number = int(place * (capped.requests() - start[0]))
        with harness.always_watched(), jupyter_gpu.fitbatch(micro_batch=micro_batch) as fit:
            try:
                job = trained(names, loss, lambda: capped.fail_after(number))
            finally:
                capped.fail_after(None)
        assert_the_same(job, plain)
        failures.append(len(fit.report.ooms))

    check()
    assert sum(failures) > 0.8 * len(failures)


def test_a_forward_that_reads_its_callers_context_is_split(capped):
    context = threading.local()

    class Reading(harness.Net):
        def forward(self, x):
            return super().forward(x * getattr(context, "scale", 1))

    class Setting(Job):
        def forward(self, x, y):
            context.scale = 2
            out = self.model(x)
            del context.scale
            return self.loss(out, y)

    plain, job = Setting(Reading), Setting(Reading)
    need = harness.peak_of(capped, lambda: plain.run(4))
    with harness.room(capped, 0.5 * need), jupyter_gpu.fitbatch() as fit:
        job.run(4)
    assert job.distance(plain) < ROUNDING
    assert "split" in methods(fit)


def test_the_forward_sees_the_whole_batch_once():
    seen = []

    class Gathering(harness.Net):
        def forward(self, x, rows):
            seen.append((len(x), len(rows)))
            return super().forward(x)[rows] + x.mean()

    class WithRows(Job):
        def forward(self, x, y):
            return self.loss(self.model(x, torch.arange(32, device=x.device).flip(0)), y)

    with jupyter_gpu.fitbatch(micro_batch=8):
        WithRows(Gathering).run()
    assert seen == [(32, 32)] * 3


def test_attributes_of_an_output_are_not_lost():
    class Annotating(harness.Net):
        def forward(self, x):
            logits = super().forward(x)
            out = logits.softmax(1)
            out.logits = logits  # as Keras does
            return out

    def loss(out, y):
        return nn.functional.cross_entropy(out.logits, y)

    with jupyter_gpu.fitbatch(micro_batch=8):
        job = Job(Annotating, loss).run()
    assert job.distance(Job(Annotating, loss).run()) < ROUNDING


def test_what_is_made_from_a_tensor_without_room_has_none_either(capped):
    class Pooling(harness.Net):
        def forward(self, x):
            h = self.blocks(self.first(x))
            ones = x.new_ones(len(x), 64, WIDTH)
            return self.head((h + h.new_zeros(len(x), 64, WIDTH).add_(ones)).mean(1))

    plain, job = Job(Pooling), Job(Pooling)
    need = harness.peak_of(capped, plain.run)
    with harness.room(capped, 0.15 * need), jupyter_gpu.fitbatch() as fit:
        job.run()
    assert job.distance(plain) < ROUNDING and "split" in methods(fit)


def outside_state(kind):
    """A layer that reaches some state by name, and what changes that state before a step."""
    settings, generator = {"mixes": False}, np.random.default_rng(0)

    class Clock:
        ticks = 0

    def tick():
        Clock.ticks += 1
        return Clock.ticks

    class ByFlag(harness.Net):
        def forward(self, x):
            return super().forward(x - x.mean(0) if settings["mixes"] and len(x) > 16 else x)

    class ByGenerator(harness.Net):
        def forward(self, x):
            return super().forward(x.flip(1) * 2 if generator.random() < 0.5 else x)

    class ByHelper(harness.Net):
        def forward(self, x):
            return super().forward(x) * tick()

    return Job({"flag": ByFlag, "generator": ByGenerator, "helper": ByHelper}[kind]), settings


@pytest.mark.parametrize("kind", ["flag", "generator", "helper"])
def test_state_that_the_forward_reaches_by_name(kind):
    def train():
        job, settings = outside_state(kind)
        for step in range(6):
            settings["mixes"] = step > 3
            job.step()
        return job

    with jupyter_gpu.fitbatch(micro_batch=8):
        job = train()
    assert job.distance(train()) < ROUNDING


def test_an_enclosed_variable_counts_as_the_models_state():
    def train():
        calls, epoch = 0, 0

        class Late(harness.Net):
            def forward(self, x):
                nonlocal calls
                calls += 1
                return super().forward(x - x.mean(0) if epoch > 2 and len(x) > 16 else x) * calls

        job = Job(Late)
        for epoch in range(5):  # noqa: B007
            job.step()
        return job, calls

    with jupyter_gpu.fitbatch(micro_batch=8) as fit:
        job, calls = train()
    assert calls == 5 and job.distance(train()[0]) < ROUNDING
    assert methods(fit) == {"split"}
