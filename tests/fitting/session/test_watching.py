"""While memory suffices nothing changes: not the peak, and not what the model looks like."""

import inspect
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import jupyter_gpu
from jupyter_gpu.fitting.utils import internals
from tests.fitting import harness
from tests.fitting.harness import ROUNDING, Job, Net
from tests.fitting.processes import notebook

pytestmark = pytest.mark.card_too

SLACK = 32 * 1024


class Tagged(torch.Tensor):
    """A subclass that only carries metadata, like MONAI's and fastai's."""


def wide(y):
    return F.one_hot(y, 4096).double()


# Each has a 1 MiB operand that the plain step frees before its peak.
LOSSES = {
    "never_saved": lambda out, y: (out[:, :1] + wide(y)).mean() ** 2,
    "saved": lambda out, y: (out[:, :1] * wide(y)).mean() ** 2,
    "a_view": lambda out, y: (out[:, :1] + wide(y)[:, ::64].T[None].mT).mean() ** 2,
    "a_subclass": lambda out, y: (out[:, :1] + wide(y).as_subclass(Tagged)).mean() ** 2,
}


@pytest.mark.parametrize("loss", LOSSES)
def test_the_peak_is_the_plain_one(capped, loss):
    plain, job = (Job(loss=LOSSES[loss], length=256) for _ in range(2))
    need = harness.peak_of(capped, plain.run)
    with harness.room(capped, need + SLACK), jupyter_gpu.fitbatch() as fit:
        job.run()
    assert not fit.report.ooms and job.distance(plain) == 0


@pytest.mark.parametrize("loss", LOSSES)
def test_an_oom_in_the_backward_needs_no_operand_that_was_let_go(capped, loss):
    job = Job(loss=LOSSES[loss])
    with jupyter_gpu.fitbatch() as fit:
        job.step(before_backward=lambda: capped.fail_after(12))
    assert [oom.where for oom in fit.report.ooms] == ["backward"]
    assert job.distance(Job(loss=LOSSES[loss]).run(1)) < ROUNDING


def test_an_operand_with_a_graph_of_its_own_is_let_go_and_keeps_its_gradient(capped):
    class Shifted(Job):
        def forward(self, x, y):
            shift = self.model.head.bias.sum() * wide(y)  # made before the model is called
            return (self.model(x)[:, :1] + shift).mean() ** 2

    plain, job = Shifted(length=256), Shifted(length=256)
    need = harness.peak_of(capped, plain.run)
    with (
        harness.room(capped, need + SLACK),
        harness.always_watched(),
        jupyter_gpu.fitbatch() as fit,
    ):
        job.run(2)
        assert not fit.report.ooms
        job.step(before_backward=lambda: capped.fail_after(12))
    assert fit.report.ooms and job.distance(plain) < ROUNDING


def test_many_small_buffers_add_nothing_to_the_peak(capped):
    def build():
        model = Net()
        model.statistics = nn.ModuleList(nn.BatchNorm1d(256) for _ in range(64))
        return model

    plain, job = Job(build), Job(build)
    need = harness.peak_of(capped, plain.run)
    with harness.room(capped, need + SLACK), jupyter_gpu.fitbatch() as fit:
        job.run()
    assert not fit.report.ooms and job.distance(plain) == 0


def test_a_forward_keeps_its_signature():
    class Masked(nn.Module):
        def forward(self, x, mask=None, *, scale: float = 2.0):
            return x

    model = Masked()
    plain = inspect.getfullargspec(model.forward), inspect.signature(model.forward)
    with jupyter_gpu.fitbatch():
        assert (inspect.getfullargspec(model.forward), inspect.signature(model.forward)) == plain


DEFINITION = """
class Doubling(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.tensor(2.0))

    def forward(self, x):
        return self.encode(x)

    def encode(self, x):
        return x * self.gain

model = Doubling()
"""
LOADING = """
import pickle, sys
sys.modules["jupyter_gpu"] = None
for path in sys.argv[1:]:
    print(pickle.load(open(path, "rb"))(3).item())
"""


@pytest.mark.skipif(harness.DEVICE != "cpu", reason="no device is involved")
def test_a_notebooks_model_can_be_pickled_and_loads_without_this_package(tmp_path):
    paths = {library: str(tmp_path / library) for library in ("cloudpickle", "dill")}
    saving = [
        f"%%fitbatch\nimport {library}\nmodel(torch.ones(1))\n"
        f"_ = open({path!r}, 'wb', 0).write({library}.dumps(model))"
        for library, path in paths.items()
    ]
    assert not any(cell.error for cell in notebook(DEFINITION, *saving))
    loaded = subprocess.run(
        [sys.executable, "-c", LOADING, *paths.values()], capture_output=True, text=True
    )
    assert loaded.stdout.split() == ["6.0", "6.0"], loaded.stderr


def test_a_tensor_that_no_step_uses_comes_back_once_there_is_room(capped):
    plain, job = Job(), Job()
    need = harness.peak_of(capped, lambda: plain.run(6))
    idle = torch.arange(need // 16, dtype=torch.float64).to(harness.DEVICE)
    with harness.room(capped, 0.1 * need), jupyter_gpu.fitbatch():
        job.step()
        assert internals.storage_of(idle).nbytes() == 0
        job.run(5)
        assert internals.storage_of(idle).nbytes() > 0
    assert idle[-1] == len(idle) - 1 and job.distance(plain) < ROUNDING


@pytest.mark.parametrize(
    "pick",
    [
        lambda out, y: out[y > 3],
        lambda out, y: out.gather(1, y[:, None]),
        lambda out, y: out.max(1).values,
        lambda out, y: out.index_select(1, y),
    ],
    ids=["mask", "gather", "max", "index_select"],
)
def test_a_backward_that_writes_into_zeros_has_the_plain_peak(capped, pick):
    def build():
        return nn.Sequential(nn.Flatten(), nn.Linear(4, 2048))

    loss = lambda out, y: pick(out, y).square().mean()  # noqa: E731
    plain, job = (Job(build, loss, rows=128, length=1) for _ in range(2))
    need = harness.peak_of(capped, plain.run)
    with harness.room(capped, need + SLACK), jupyter_gpu.fitbatch() as fit:
        job.run()
    assert not fit.report.ooms and job.distance(plain) == 0


def test_a_bias_that_the_mode_adds_out_of_place_does_not_change_the_result(capped):
    class Strided(nn.Linear):
        def forward(self, x):
            return super().forward(x[:, ::2].transpose(0, 1)).sum(0)

    plain, job = (Job(lambda: Strided(4, 512), length=32) for _ in range(2))
    need = harness.peak_of(capped, plain.run)
    with harness.room(capped, need + SLACK), jupyter_gpu.fitbatch():
        job.run()
    assert job.distance(plain) == 0


def test_one_input_that_grows_is_foreseen_although_another_shrinks(capped):
    class Translating(Net):
        def forward(self, source, target):
            return super().forward(target) + source.mean()

    def run(job):
        for source, target in [(80, 4)] * 4 + [(8, 48)]:
            inputs = (job.x[:, :1].expand(-1, length, -1) for length in (source, target))
            F.cross_entropy(job.model(*inputs), job.y).backward()
            job.optimizer.step()
            job.optimizer.zero_grad()

    plain, job = Job(Translating), Job(Translating)
    need = harness.peak_of(capped, lambda: run(plain))
    with harness.room(capped, 0.6 * need), jupyter_gpu.fitbatch() as fit:
        run(job)
    assert fit.report.ooms[0].step == 5 and harness.apart(job.weights(), plain.weights()) < ROUNDING


def test_fewer_and_longer_samples_are_foreseen(capped):
    class Attending(Net):
        def forward(self, x):
            x = self.first(x)
            return self.head(((x @ x.mT).softmax(-1) @ x).mean(1))

    def run(job):
        job.run(4)
        job.x, job.y = job.x.view(2, -1, harness.FEATURES), job.y[:2]
        job.run(2)

    plain, job = Job(Attending, length=16), Job(Attending, length=16)
    need = harness.peak_of(capped, lambda: run(plain))
    with harness.room(capped, 0.6 * need), jupyter_gpu.fitbatch() as fit:
        run(job)
    assert fit.report.ooms[0].step == 5 and job.distance(plain) < ROUNDING
