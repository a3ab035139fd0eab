"""`%gpu scale` on a whole training step changes nothing, and it counts every optimizer."""

from __future__ import annotations

import gc
import threading
import weakref
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from jupyter_gpu.advice.scale import speed
from jupyter_gpu.advice.scale.expression import ScaleError
from jupyter_gpu.advice.scale.measure import measure
from tests.support import card

pytestmark = pytest.mark.card_too

DEVICE = "cuda" if card.inherited() else "cpu"
SETUP = """
import copy, torch
from torch import nn
from torch.utils.checkpoint import checkpoint
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4)).to(device)
critic = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1)).to(device)
average, weights = copy.deepcopy(model), list(model.parameters())
prompt = torch.zeros(8, device=device, requires_grad=True)
opt = torch.optim.Adam(model.parameters(), 0.01)
other = torch.optim.SGD(critic.parameters(), 0.01, momentum=0.9)
lbfgs = torch.optim.LBFGS(model.parameters(), max_iter=2)
schedule = torch.optim.lr_scheduler.StepLR(opt, 1, 0.5)
scaler = torch.GradScaler(device, init_scale=4.0, growth_interval=1)
x, count = torch.randn(6, 8, device=device), 0

class Warmup:
    def __init__(self, optimizer):
        self.optimizer, self.steps = optimizer, 0

    def step(self):
        self.steps += 1
        self.optimizer.param_groups[0]["lr"] = 0.001 * self.steps

warmup = Warmup(opt)
"""
# Each is the body of `def step(model, x)`.
STEPS = {
    "stock": """
        opt.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        opt.step()
        schedule.step()
        return loss.item()""",
    "gradients_zeroed_in_place": """
        model(x).square().mean().backward()
        opt.step()
        opt.zero_grad(set_to_none=False)
        model.zero_grad()
        critic.zero_grad(set_to_none=False)""",
    "scaler": """
        scaler.scale(model(x).square().mean()).backward()
        scaler.unscale_(opt)
        nn.utils.clip_grad_norm_(weights, 0.01)
        scaler.step(opt)
        scaler.update()""",
    "closure": """
        def closure():
            lbfgs.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            return loss
        return lbfgs.step(closure)""",
    "by_hand": """
        global count
        count += 1
        model(x).square().mean().backward()
        with torch.no_grad():
            for weight, mean in zip(model.parameters(), average.parameters()):
                weight -= 0.01 / count * weight.grad
                mean.data = 0.9 * mean.data + 0.1 * weight
        for weight in weights:
            weight.grad = None""",
    "update_in_every_fifth_step": """
        global count
        count += 1
        model(x).square().mean().backward()
        for weight in model.parameters() if count % 5 == 0 else ():
            weight.data -= 0.01 * weight.grad""",
    "own_scheduler": """
        model(x).square().mean().backward()
        warmup.step()
        opt.step()""",
    "second_model": """
        critic.zero_grad()
        critic(model(x).detach()).square().mean().backward()
        other.step()
        critic(model(x + prompt)).square().mean().backward()
        opt.step()""",
    "reentrant_checkpoint": """
        checkpoint(model, x + prompt, use_reentrant=True).square().mean().backward()
        opt.step()""",
}


@pytest.fixture(autouse=True)
def short_timing(monkeypatch):
    monkeypatch.setattr(speed, "_SECONDS_PER_SIZE", 0)


def notebook(body):
    """In the middle of training: there is state, and every weight has a gradient."""
    names = {"device": DEVICE}
    exec(f"{SETUP}\ndef step(model, x):{body}", names)
    exec("step(model, x); critic(model(x + prompt)).square().sum().backward()", names)
    return names


def state(names):
    """All that later training depends on, as plain values."""

    def plain(value):
        if isinstance(value, dict):
            return {key: plain(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [plain(item) for item in value]
        return value.tolist() if isinstance(value, torch.Tensor) else value

    owners = "model", "critic", "average", "opt", "other", "lbfgs", "schedule", "scaler"
    leaves = *names["weights"], *names["critic"].parameters(), names["prompt"]
    found = {name: names[name].state_dict() for name in owners}
    found["attributes"] = [sorted(vars(names[name])) for name in owners]
    found["gradients"] = [leaf.grad for leaf in leaves]
    found["counters"] = names["count"], names["warmup"].steps
    return plain(found)


@pytest.mark.parametrize("kind", STEPS)
def test_a_training_step_is_measured_and_leaves_no_trace(kind):
    names, untouched = notebook(STEPS[kind]), notebook(STEPS[kind])
    found = measure("step(model, x)", names)
    assert state(names) == state(untouched)
    assert found.batch == 6 and found.memory.per_sample > 0
    assert (found.gpu if DEVICE == "cuda" else found.cpu)[6] > 0
    assert found.memory.gradients == found.memory.weights

    for each in (names, untouched):
        exec("step(model, x)", each)
    assert state(names) == state(untouched) != state(notebook(STEPS[kind]))


def test_a_step_needs_what_its_forward_and_loss_need():
    names = notebook(STEPS["stock"])
    whole = measure("step(model, x)", names, timed=False)
    forward = measure("model(x).square().mean()", names, timed=False)
    assert whole.batch_note == forward.batch_note
    assert whole.memory.peak(512) == pytest.approx(forward.memory.peak(512), rel=0.01)


def test_an_operand_that_steps_is_held_back_too():
    names = notebook(STEPS["stock"])
    before = state(names)
    measure("(opt.step(), schedule.step(), model(x))", names, timed=False)
    assert state(names) == before


@pytest.mark.parametrize("ending", ["update()", "raise KeyboardInterrupt"])
def test_a_step_that_cannot_be_finished_leaves_no_trace(ending):
    names = notebook(f"{STEPS['own_scheduler']}\n        if 'update' in globals(): {ending}")
    names["update"] = names["opt"].step  # looked up before it could be switched off
    before = state(names)
    with pytest.raises((ScaleError, KeyboardInterrupt)) as caught:
        measure("step(model, x)", names)
    assert ending != "update()" or "it would take a real step of Adam" in str(caught.value)
    assert state(names) == before


def test_nothing_is_kept_alive_until_a_collection():
    names = {"model": nn.Linear(8, 8).to(DEVICE), "x": torch.randn(3, 8, device=DEVICE)}
    measure("model(x)", names, timed=False)  # its first imports leave garbage of their own
    gc.collect()
    gc.disable()
    try:
        measure("model(x)", names, timed=False)
        batch = weakref.ref(names.pop("x"))
        assert batch() is None
    finally:
        gc.enable()


def test_another_thread_goes_on_training_meanwhile():
    names = notebook(STEPS["stock"])
    taken = []

    def train_elsewhere(_):
        thread = threading.Thread(target=names["other"].step)
        thread.start()
        thread.join()
        taken.append(names["critic"][1].weight.tolist())

    measure("model(x)", names, progress=train_elsewhere, timed=False)
    assert taken[0] != taken[-1] == names["critic"][1].weight.tolist()


@pytest.mark.parametrize(
    "hold",
    [
        lambda first, second: {"first": first, "second": second, "again": first},
        lambda first, second: {"optimizers": [first, second]},
        lambda first, second: {"trainer": SimpleNamespace(parts={"a": first, "b": second})},
    ],
    ids=["variables", "list", "attribute"],
)
def test_every_optimizer_of_the_model_counts_once(hold):
    body, head = nn.Linear(256, 256).to(DEVICE), nn.Linear(256, 64).to(DEVICE)
    first = torch.optim.Adam(body.parameters())
    second = torch.optim.SGD(head.parameters(), 0.1, momentum=0.9)
    names = {"body": body, "head": head, "x": torch.randn(3, 256, device=DEVICE)}
    names["unrelated"] = torch.optim.Adam(nn.Linear(256, 256).parameters())
    names["_7"] = torch.optim.Adam(body.parameters())  # an old one, in IPython's output cache
    found = measure("head(body(x))", names | hold(first, second), timed=False).memory.optimizer
    assert found.state == pytest.approx(4 * 257 * (2 * 256 + 64), abs=16)
    assert (found.name, found.assumed) == ("Adam and SGD", False)


def test_an_optimizer_that_only_the_step_knows_counts():
    model = nn.Linear(256, 256).to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    def step(model, x):
        model(x).sum().backward()
        optimizer.step()

    names = {"model": model, "step": step, "x": torch.randn(3, 256, device=DEVICE)}
    found = measure("step(model, x)", names, timed=False).memory.optimizer
    assert (found.name, found.state) == ("SGD", 4 * 257 * 256)
    assert not optimizer.state


def test_an_accelerator_s_accumulation_and_a_metric_s_count_stay_as_they_were():
    accelerate, torchmetrics = map(pytest.importorskip, ("accelerate", "torchmetrics"))
    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=4)
    model, metric = nn.Linear(4, 3), torchmetrics.Accuracy("multiclass", num_classes=3)
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters()))
    x, y = torch.randn(8, 4), torch.randint(3, (8,))

    def step(model, x, y):
        with accelerator.accumulate(model):
            out = model(x)
            metric(out, y)
            accelerator.backward(nn.functional.cross_entropy(out, y))
            optimizer.step()

    try:
        step(model, x, y)
        measure("step(model, x, y)", dict(locals()))
    finally:
        accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    assert accelerator.step == 1 and (metric.tp + metric.fn).sum() == 8
