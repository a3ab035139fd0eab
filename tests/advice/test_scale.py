from __future__ import annotations

import copy
import random
from collections import UserDict

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.advice import peaks
from benchmarks.workloads import WORKLOADS
from jupyter_gpu.advice.scale.expression import ScaleError
from jupyter_gpu.advice.scale.measure import measure
from jupyter_gpu.advice.scale.speed import break_even


@pytest.fixture(autouse=True)
def one_thread():
    """On small tensors more threads only wait for each other, and for long on a busy machine."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


def mlp():
    return nn.Sequential(nn.Linear(8, 64), nn.BatchNorm1d(64), nn.Dropout(), nn.Linear(64, 4))


def memory(expression, train=True, **namespace):
    return measure(expression, namespace, train, timed=False).memory


@pytest.mark.parametrize("train", [True, False], ids=["training", "inference"])
@pytest.mark.parametrize("name", WORKLOADS)
def test_predicted_peaks_are_within_15_percent_of_the_allocators(capped, name, train):
    for batch in (1, 24):
        predicted, actual = peaks(capped, name, batch, train)
        assert predicted == pytest.approx(actual, rel=0.15)


def test_the_largest_batch_fits_and_a_larger_one_does_not(capped):
    model = nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    x, y = torch.randn(4, 64), torch.randint(10, (4,))
    found = memory("F.cross_entropy(model(x), y)", model=model, x=x, y=y, F=F, opt=optimizer)
    largest = found.largest_batch(2**22)
    assert found.peak(largest) <= 2**22 < found.peak(largest + 1)
    assert found.largest_batch(1000) == 0

    def train(size):
        optimizer.zero_grad()
        x, y = torch.randn(size, 64), torch.randint(10, (size,))
        F.cross_entropy(model(x), y).backward()

    capped.cap(capped.live() - found.weights + 2**22)
    train(int(largest * 0.97))
    with pytest.raises(torch.OutOfMemoryError):
        train(int(largest * 1.05))


@pytest.mark.parametrize(
    ("build", "copies"),
    [
        (lambda p: torch.optim.SGD(p, lr=0.1), 0),
        (lambda p: torch.optim.SGD(p, lr=0.1, momentum=0.9), 1),
        (lambda p: torch.optim.AdamW(p), 2),
        (lambda p: torch.optim.AdamW(p, fused=True), 2),
        (lambda p: torch.optim.Adam(p, amsgrad=True), 3),
    ],
)
def test_optimizer_state_is_known_before_the_first_step(build, copies):
    model = nn.Linear(256, 256)
    optimizer = build(model.parameters())
    found = memory("model(x)", model=model, x=torch.randn(3, 256), opt=optimizer)
    assert found.weights == found.gradients == 257 * 256 * 4
    assert found.optimizer.state == pytest.approx(copies * found.weights, abs=16)
    assert not found.optimizer.assumed
    assert not optimizer.state


def test_adam_is_assumed_without_an_optimizer_and_frozen_weights_need_none():
    model = nn.Sequential(nn.Linear(256, 256).requires_grad_(False), nn.Linear(256, 8))
    other = torch.optim.SGD(nn.Linear(1, 1).parameters(), lr=0.1)
    found = memory("model(x)", model=model, x=torch.randn(3, 256), other=other)
    assert found.optimizer.assumed
    assert found.gradients == 257 * 8 * 4
    assert found.optimizer.state == pytest.approx(2 * found.gradients, abs=16)


def test_a_loss_over_all_pairs_is_not_called_linear():
    names = {"model": nn.Linear(8, 8), "x": torch.randn(4, 8)}
    assert memory("model(x)", **names).is_linear
    pairs = memory("(model(x) @ model(x).T).logsumexp(1).mean()", **names)
    assert not pairs.is_linear
    assert pairs.peak(4096) > 4096 * 4096 * 4


def test_a_loop_over_the_samples_is_measured():
    class Loop(nn.Linear):
        def forward(self, x):
            return torch.stack([F.linear(row, self.weight).tanh() for row in x])

    assert memory("model(x)", False, model=Loop(8, 1000), x=torch.randn(4, 8)).per_sample >= 8000


@pytest.mark.parametrize(
    "expression",
    [
        "model(x)",
        "model(input=x)",
        "model(**batch)",
        "model(*pair[:1])",
        "model(x[:1])",
        "model(torch.randn(5, 100))",
        "model.forward(x.to('cpu'))",
        "models['a'](x)",
        "run(model, x)",
    ],
)
def test_ways_to_write_the_call(expression):
    model, x = nn.Linear(100, 50), torch.randn(6, 100)
    names = {"batch": UserDict(input=x), "pair": (x, x), "models": {"a": model}, "torch": torch}
    found = memory(expression, False, model=model, x=x, run=lambda m, x: m(x), **names)
    assert found.per_sample == (100 + 50) * 4
    assert names["batch"]["input"] is x


def test_operands_are_evaluated_once():
    batches = iter(torch.randn(3, 4, 8))
    memory("model(next(batches))", model=mlp(), batches=batches)
    assert len(list(batches)) == 2


class Restless(nn.Module):
    """Changes everything that a forward can change."""

    def __init__(self):
        super().__init__()
        self.embed, self.body = nn.Embedding(10, 8, max_norm=0.1), mlp()
        self.rnn = nn.LSTM(4, 4)
        self.calls, self.seen, self.total, self.fail_at = 0, [], torch.zeros(()), None

    def forward(self, x):
        self.calls += 1
        self.seen.append(random.random() + np.random.rand())
        self.total += 1
        self.last = self.rnn(self.body(self.embed(x)))[0]
        if len(x) == self.fail_at:
            raise KeyboardInterrupt
        return self.last


@pytest.mark.parametrize("interrupted", [False, True])
@pytest.mark.parametrize("train", [True, False])
def test_the_model_and_the_generators_are_unchanged(train, interrupted):
    model, x = Restless().train(not train), torch.arange(6)
    model.fail_at = 8 if interrupted else None
    weights = list(model.parameters())
    weights[1].grad = torch.ones_like(weights[1])
    before = copy.deepcopy(model.state_dict())
    versions = [weight._version for weight in weights]
    states = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    if interrupted:
        with pytest.raises(KeyboardInterrupt):
            measure("model(x)", {"model": model, "x": x}, train)
    else:
        assert measure("model(x)", {"model": model, "x": x}, train).cpu[6] > 0

    after = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    assert after == states
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(a is b for a, b in zip(model.parameters(), weights, strict=True))
    assert [weight._version for weight in weights] == versions
    assert [weight.grad is not None for weight in weights[:3]] == [False, True, False]
    assert weights[1].grad.eq(1).all()
    assert (model.calls, model.seen, model.total.item()) == (0, [], 0)
    assert not hasattr(model, "last")
    assert all(module.training != train for module in model.modules())
    model.rnn(torch.randn(2, 4))[0].sum().backward()
    assert model.rnn.weight_ih_l0.grad is not None


SCRIPT = [torch.jit.script] if hasattr(torch.jit, "script") else []  # gone in torch 2.16


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("wrap", [*SCRIPT, torch.compile, nn.DataParallel])
def test_wrapped_models(wrap):
    model, x = mlp(), torch.randn(4, 8)
    plain = memory("model(x)", model=model, x=x)
    wrapped = memory("model(x)", model=wrap(model), x=x)
    assert wrapped.peak(512) == pytest.approx(plain.peak(512), rel=0.15)
    assert model[1].num_batches_tracked == 0
    assert model[0].weight.grad is None


def test_timing_stops_where_memory_ends_and_reports_progress(capped):
    model, x, said = nn.Linear(4096, 16), torch.randn(4, 4096), []
    capped.cap(capped.live() + 2**20)
    found = measure("model(x)", {"model": model, "x": x}, False, said.append)
    assert 4 <= max(found.cpu) < 64
    assert found.memory.peak(64) > 2**20
    assert {"memory at batch 2", "speed on cpu at batch 4"} <= set(said)


@pytest.mark.parametrize(("samples", "works"), [(2.7, True), (1.5, False)])
def test_when_hardly_anything_fits(capped, samples, works):
    model, x = nn.Linear(2**16, 1), torch.randn(2, 2**16)
    capped.cap(capped.live() + int(samples * 2**18))
    if works:
        found = memory("model(x)", False, model=model, x=x)
        assert found.per_sample == pytest.approx(2**18, rel=0.01)
    else:
        with pytest.raises(ScaleError, match="two samples do not fit"):
            memory("model(x)", False, model=model, x=x)


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("model(x", "'model(x' is not a Python expression: use a form such as model(xb)"),
        ("modle(x)", "'modle' failed with NameError"),
        ("model(xb)", "'xb' failed with NameError"),
        ("model", "'model' does not call a torch model"),
        ("model(3)", "passes no tensor"),
        ("model(x.T)", "failed on a smaller batch: RuntimeError"),
        ("model(x).detach()", "add --inference"),
        ("frozen(x)", "add --inference"),
        ("lazy(x)", "call the model once first"),
        ("[model(row) for row in x]", "calls the model indirectly"),
    ],
)
def test_bad_expressions_get_one_line(expression, message):
    names = {"frozen": mlp().requires_grad_(False), "lazy": nn.LazyLinear(2)}
    with pytest.raises(ScaleError) as caught:
        memory(expression, model=mlp(), x=torch.randn(4, 8), **names)
    assert message in str(caught.value)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("gpu", "expected"),
    [
        ({1: 5, 2: 10, 4: 20, 8: 40, 16: 80}, 4),
        ({1: 50, 2: 50, 4: 50, 8: 50}, 1),
        ({1: 20, 2: 5, 4: 20, 8: 40}, 4),
        ({1: 5, 2: 5, 4: 5, 8: 10.1}, None),
        ({}, None),
    ],
)
def test_break_even(gpu, expected):
    assert break_even({1: 10, 2: 10, 4: 10, 8: 10}, gpu) == expected


@pytest.mark.parametrize(
    "build",
    [
        lambda first: nn.LSTM(16, 32, batch_first=first),
        lambda first: nn.TransformerEncoderLayer(16, 2, 32, batch_first=first),
    ],
    ids=["lstm", "transformer"],
)
@pytest.mark.parametrize("batch", [1, 6, 40])
def test_the_batch_of_a_time_major_model_is_its_second_dimension(build, batch):
    def scaled(first):
        x = torch.randn(batch, 40, 16) if first else torch.randn(40, batch, 16)
        return measure("model(x)", {"model": build(first), "x": x}, timed=False)

    found, expected = scaled(False), scaled(True)
    assert (found.batch, found.batch_note) == (batch, "The batch is dimension 1 of `x`.")
    assert (expected.batch, expected.batch_note) == (batch, None)
    assert found.memory.peak(64) == pytest.approx(expected.memory.peak(64), rel=0.15)


def test_a_loss_that_mixes_samples_leaves_the_model_s_proof():
    names = {"model": nn.GRU(4, 8), "x": torch.randn(9, 5, 4), "cdist": torch.pdist}
    found = measure("cdist(model(x)[0][-1]).sum()", names, timed=False)
    assert (found.batch, found.batch_note) == (5, "The batch is dimension 1 of `x`.")


def test_class_weights_and_flattened_targets_are_told_from_the_batch():
    names = {"model": nn.Linear(8, 4), "F": F, "w": torch.rand(4), "y": torch.randint(4, (4, 6))}
    names["x"] = torch.randn(4, 6, 8)
    found = measure("F.cross_entropy(model(x).view(-1, 4), y.view(-1), w)", names, timed=False)
    assert (found.batch, found.batch_note) == (4, None)


def test_a_detector_s_batch_is_its_list_of_images():
    from torchvision.models import detection

    model = detection.fasterrcnn_mobilenet_v3_large_320_fpn(
        weights=None, weights_backbone=None, num_classes=2, min_size=64, max_size=64
    )
    target = {"boxes": torch.tensor([[2.0, 2, 30, 30]] * 3), "labels": torch.ones(3).long()}
    names = {"model": model, "images": [torch.rand(3, 64, 64)] * 2, "targets": [target] * 2}
    found = measure("model(images, targets)", names, timed=False)
    assert found.batch == 2 and "the items of `images`" in found.batch_note
    assert found.memory.per_sample > 0


def test_a_language_model_that_flattens_time_and_batch():
    class Words(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.lstm, self.out = nn.Embedding(9, 4), nn.LSTM(4, 4), nn.Linear(4, 9)

        def forward(self, x):
            return self.out(self.lstm(self.embed(x))[0]).view(-1, 9)

    names = {"m": Words(), "F": F, "x": torch.randint(9, (35, 20)), "y": torch.randint(9, (700,))}
    assert measure("F.cross_entropy(m(x), y)", names, timed=False).batch == 20
