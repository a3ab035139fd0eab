"""Wherever a failure or an interrupt strikes, the result is the plain one or a clean stop."""

import functools
import gc
import linecache
import math
import os
import re
import sys
from collections import defaultdict
from contextlib import nullcontext, suppress
from dataclasses import dataclass

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import jupyter_gpu
from tests.fitting import harness
from tests.fitting.harness import CANNOT, CLASSES, FEATURES, ROUNDING, WIDTH, Job, Net, apart

STEPS = 3


@pytest.fixture(autouse=True)
def watched():
    with harness.always_watched():
        yield


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn, self.head = nn.RNN(FEATURES, WIDTH, batch_first=True), nn.Linear(WIDTH, CLASSES)

    def forward(self, x):
        return self.head(self.rnn(x[:, :4])[0][:, -1])


class Tied(nn.Module):
    """One weight gets its gradient from several places."""

    def __init__(self):
        super().__init__()
        self.layer, self.head = nn.Linear(FEATURES, FEATURES), nn.Linear(FEATURES, CLASSES)

    def forward(self, x):
        for _ in range(3):
            x = x + self.layer(x).tanh()
        return self.head(x.mean(1))


class Mixing(Net):
    def forward(self, x):
        out = super().forward(x)
        return out - 0.5 * out.mean(0)


def convolutional():
    norm = nn.BatchNorm1d(6).eval()
    layers = nn.Conv1d(FEATURES, 6, 3), norm, nn.ReLU(inplace=True), nn.AdaptiveAvgPool1d(1)
    rows = nn.Flatten(), nn.Unflatten(1, (FEATURES, -1))
    return nn.Sequential(*rows, *layers, nn.Flatten(), nn.Linear(6, CLASSES))


def attention():
    layer = nn.TransformerEncoderLayer(FEATURES, 2, 8, dropout=0.0, batch_first=True)
    return nn.Sequential(layer, nn.Flatten(), nn.AdaptiveAvgPool1d(CLASSES))


MODELS = {
    "mlp": functools.partial(Net, depth=2),
    "convolutional": convolutional,
    "recurrent": Recurrent,
    "attention": attention,
    "tied": Tied,
    "mixing": functools.partial(Mixing, depth=2),
}
_CLASS_WEIGHTS = torch.linspace(0.2, 2, CLASSES, dtype=torch.float64)
LOSSES = {
    "mean": F.cross_entropy,
    "sum": lambda out, y: F.cross_entropy(out, y, reduction="sum") / 10,
    "weighted": lambda out, y: F.cross_entropy(
        out, y, _CLASS_WEIGHTS.to(y.device, Job.precision.dtype), label_smoothing=0.1
    ),
    "masked": lambda out, y: F.cross_entropy(out, y.masked_fill(y != y[0], -100)),
    "mse": lambda out, y: F.mse_loss(out, F.one_hot(y, CLASSES).to(out.dtype)),
    "ratio": lambda out, y: (out.sigmoid() * F.one_hot(y, CLASSES)).sum() / out.sigmoid().sum(),
    "contrastive": harness.contrastive,
}


@dataclass(frozen=True)
class Recipe:
    model: str = "mlp"
    loss: str = "mean"
    rows: int = 6
    micro_batch: int | None = None
    keeps_gradients: bool = False  # zero_grad() leaves tensors that the backward adds to

    def job(self):
        job = Job(MODELS[self.model], LOSSES[self.loss], rows=self.rows, length=8)
        if self.keeps_gradients:
            job.optimizer.zero_grad = functools.partial(job.optimizer.zero_grad, False)
        return job

    def fit(self):
        return jupyter_gpu.fitbatch(micro_batch=self.micro_batch)


recipes = st.builds(
    Recipe,
    st.sampled_from(list(MODELS)),
    st.sampled_from(list(LOSSES)),
    st.integers(1, 13),
    st.sampled_from([None, 3, 5]),
    st.booleans(),
)
seeded = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=40,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
# A seed gives an even spread over the run, which hypothesis's own numbers would not.
places = st.randoms(use_true_random=True).map(lambda source: source.random())


def plain_history(recipe):
    """The plain job, and its weights before the first step and after each one."""
    job = recipe.job()
    history = [job.weights()]
    for _ in range(STEPS):
        job.step()
        history.append(job.weights())
    return job, history


def assert_plain_so_far(job, plain):
    for got, expected in zip(job.gradients, plain.gradients, strict=False):
        assert apart(got, expected) < job.precision.rounding
    assert apart(job.losses, plain.losses[: len(job.losses)]) < job.precision.rounding


def allocations(capped, recipe):
    job = recipe.job()
    with recipe.fit():
        start = capped.requests()
        job.run(STEPS)
        return capped.requests() - start


def fail_one_allocation(capped, recipe, number, plain, history):
    """Returns the refusal, if there was one."""
    job, before = recipe.job(), harness.torch_state()
    try:
        with recipe.fit() as fit:
            capped.fail_after(number)
            try:
                job.run(STEPS)
            finally:
                capped.fail_after(None)
    except torch.OutOfMemoryError:
        assert (fit.report.refusal or "").startswith(CANNOT), f"allocation {number}"
        assert_plain_so_far(job, plain)
        if fit.report.ooms[-1].where != "optimizer":
            assert apart(job.weights(), history[len(job.gradients)]) < job.precision.rounding
    else:
        assert job.distance(plain) < job.precision.rounding, f"allocation {number}"
        assert fit.report.exact
        assert fit.report.steps == STEPS
    assert not harness.changes(before, harness.torch_state())
    return fit.report.refusal


def test_any_failed_allocation_gives_the_plain_gradient_or_a_refusal(capped, precision):
    refusals = []

    @seeded
    @given(recipes, places)
    def check(recipe, place):
        number = int(place * allocations(capped, recipe))
        refusals.append(fail_one_allocation(capped, recipe, number, *plain_history(recipe)))

    check()
    assert refusals.count(None) > len(refusals) / 2, "refusing everything is no way to pass"


@pytest.mark.parametrize("keeps_gradients", [False, True])
def test_each_allocation_of_a_plain_step_may_fail(capped, precision, keeps_gradients):
    recipe = Recipe(keeps_gradients=keeps_gradients)
    expected, count = plain_history(recipe), allocations(capped, recipe)
    second_step = range(count // STEPS, 2 * count // STEPS)
    refusals = {n: fail_one_allocation(capped, recipe, n, *expected) for n in second_step}
    assert len(refusals) > 10
    refused = [f"{n}: {text}" for n, text in refusals.items() if text]
    assert not refused, "\n".join(refused)


def test_any_cap_gives_the_plain_gradient_or_a_refusal(capped, precision):
    refusals = []

    @settings(seeded, max_examples=20)
    @given(st.sampled_from(list(MODELS)), st.sampled_from(list(LOSSES)), st.integers(2, 24), places)
    def check(model, loss, rows, place):
        plain, job = (Job(MODELS[model], LOSSES[loss], rows=rows) for _ in range(2))
        need, weights = harness.peak_of(capped, plain.run), job.weights()
        # CUDA rounds each tensor up to 512 bytes, which is all that the smallest jobs have.
        size = need * (0.2 + 0.8 * place) + 16 * 1024 * (harness.DEVICE == "cuda")
        try:
            with harness.room(capped, size), jupyter_gpu.fitbatch() as fit:
                job.run()
        except torch.OutOfMemoryError:
            assert (fit.report.refusal or "").startswith(CANNOT)
            assert_plain_so_far(job, plain)
            assert job.gradients or (job.weights() == weights).all()
        else:
            assert job.distance(plain) < job.precision.rounding
        refusals.append(fit.report.refusal)

    check()
    assert refusals.count(None) > len(refusals) / 2


class Interrupter:
    """Raises KeyboardInterrupt before the n-th line that runs in the package or in a model."""

    _FOLDERS = (os.path.dirname(jupyter_gpu.__file__), os.path.dirname(harness.__file__))

    def __init__(self, line=None):
        self.lines, self._line, self.place = 0, line, None
        self.visits = defaultdict(list)  # for each line of source, the counts at which it ran

    def _trace(self, frame, event, _):
        file = frame.f_code.co_filename
        # Unlike a signal, a tracer can strike just before the monitor's lock is let go.
        if not file.startswith(self._FOLDERS) or file.endswith("nvml.py"):
            return None
        if event == "call" and self._is_in_the_optimizer(frame):
            return None
        if event == "line":
            self.visits[frame.f_code.co_filename, frame.f_lineno].append(self.lines)
            self.lines += 1
            if self.lines - 1 == self._line:
                self.place = f"{frame.f_code.co_filename}:{frame.f_lineno}"
                raise KeyboardInterrupt
        return self._trace

    def _is_in_the_optimizer(self, frame):
        """An interrupt there leaves half an update in the plain cell too."""
        while frame and frame.f_code.co_name not in ("_use_grad", "forward", "backward"):
            frame = frame.f_back
        return frame is not None and frame.f_code.co_name == "_use_grad"

    def run(self, function):
        # An interrupt in a finalizer is dropped. Pytest's hook would keep its frames and tensors.
        before, hook, sys.unraisablehook = sys.gettrace(), sys.unraisablehook, lambda _: None
        sys.settrace(self._trace)
        try:
            function()
        finally:
            sys.settrace(before)
            sys.unraisablehook = hook


def model_state(model):
    state = {}
    for name, module in model.named_modules():
        state[f"attributes of {name!r}"] = set(vars(module))
        state[f"mode of {name!r}"] = module.training
        for key, hooks in vars(module).items():
            if key.endswith("_hooks"):
                state[f"{key} of {name!r}"] = dict(hooks)
    for name, tensor in [*model.named_parameters(), *model.named_buffers()]:
        hooks = dict(tensor._backward_hooks or {})
        state[name] = id(tensor), type(tensor), tensor.requires_grad, tensor.is_leaf, hooks
    return state | {"buffers": [buffer.tolist() for buffer in model.buffers()]}


def repair_torch():
    """So that one failure here does not fail every later test in the process."""
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()
    while torch._C._len_torch_dispatch_stack():
        torch._C._pop_torch_dispatch_stack(None)
    while harness.torch_state()["saved-tensor hooks"]:
        torch._C._autograd._pop_saved_tensors_default_hooks()
    torch.set_grad_enabled(True)
    torch.autograd.set_multithreading_enabled(True)


def interrupt(capped, recipe, failing, place):
    """`failing` is an allocation to fail, so that a rescue is interrupted too.

    `place` is a share of all lines that run, or a file, a line and which visit to it.
    """

    def attempt(job, interrupter):
        with recipe.fit():
            capped.fail_after(failing)
            try:
                interrupter.run(job.run)
            finally:
                capped.fail_after(None)

    plain, history = plain_history(recipe)
    counter = Interrupter()
    attempt(recipe.job(), counter)
    exact = isinstance(place, tuple)
    line = counter.visits[place[:2]][place[2]] if exact else int(place * counter.lines)
    job, interrupter = recipe.job(), Interrupter(line)
    before = harness.torch_state() | model_state(job.model)
    try:
        try:
            attempt(job, interrupter)
        except KeyboardInterrupt:
            stopped = True
        else:  # it struck in a finalizer, and Python drops what those raise
            stopped = False
            assert job.distance(plain) < ROUNDING, interrupter.place
        changed = harness.changes(before, harness.torch_state() | model_state(job.model))
        assert not changed, f"{changed} after an interrupt at {interrupter.place}"
    finally:
        gc.collect()
        repair_torch()
    assert_plain_so_far(job, plain)
    done = [n for n, weights in enumerate(history) if apart(job.weights(), weights) < 1e-13]
    assert done, f"the weights are those of no step after an interrupt at {interrupter.place}"
    if done[0] < STEPS:  # training goes on, with or without help
        with recipe.fit() if line < counter.lines / 2 else nullcontext():
            job.step()
        assert apart(job.gradients[-1], plain.gradients[done[0]]) < ROUNDING, interrupter.place
    return stopped


def test_an_interrupt_at_any_line_leaves_the_model_and_torch_intact(capped):
    stopped = []

    @settings(seeded, max_examples=25)
    @given(recipes, places)
    def check(recipe, place):
        stopped.append(interrupt(capped, recipe, None, place))

    check()
    assert sum(stopped) > 0.8 * len(stopped)


def test_an_interrupt_on_leaving_a_with_block_leaves_no_mode_switched(capped):
    recipe, counter = Recipe(loss="contrastive", micro_batch=3), Interrupter()
    with recipe.fit():
        counter.run(recipe.job().run)
    switching = re.compile(r"with .*(grad\(|thread|inference|plain_tensors)")
    lines = [line for line in counter.visits if switching.search(linecache.getline(*line))]
    assert len(lines) >= 3
    for line in lines:
        assert interrupt(capped, recipe, None, (*line, 1))


@pytest.mark.card
def test_an_interrupt_during_a_rescue_leaves_the_model_and_torch_intact(capped):
    recipe, stopped = Recipe(loss="contrastive"), []
    step = allocations(capped, recipe) // STEPS

    @settings(seeded, max_examples=20)
    @given(st.sampled_from([0.1, 0.45, 0.8]), places)
    def check(share, place):
        stopped.append(interrupt(capped, recipe, int(step * (2 + share)), place))

    check()
    assert sum(stopped) > 0.8 * len(stopped)


@pytest.mark.card
def test_an_interrupt_while_paging_leaves_every_tensor_with_its_data(capped):
    def attempt(interrupter):
        job = Job(MODELS["mixing"])
        job.optimizer = torch.optim.AdamW(job.model.parameters())

        def run():
            for _ in range(2):
                kept.append(job.x.exp())
                job.step()

        kept.clear()
        with harness.room(capped, 0.6 * need), jupyter_gpu.fitbatch() as fit:  # noqa: SIM117
            with suppress(KeyboardInterrupt):
                interrupter.run(run)
        return job, fit

    kept, counter = [], Interrupter()
    need = harness.peak_of(capped, Job(MODELS["mixing"]).run)
    assert attempt(counter)[1].report.paged_bytes
    moving = [
        place for place in counter.visits if re.search(r"paging.(store|mode|doors)", place[0])
    ]

    @settings(seeded, max_examples=30)
    @given(places, places)
    def check(line, visit):
        visits = counter.visits[moving[int(line * len(moving))]]
        before, interrupter = harness.torch_state(), Interrupter(visits[int(visit * len(visits))])
        try:
            job, _ = attempt(interrupter)
            assert not harness.changes(before, harness.torch_state()), interrupter.place
        finally:
            repair_torch()
        expected = harness.flat([job.x.exp()])
        assert all(apart(harness.flat([each]), expected) == 0 for each in kept), interrupter.place
        job.step()
        assert math.isfinite(job.weights().sum()), interrupter.place

    check()
