"""A refusal raises the original error, names the cause and the next thing to try, and cleans up."""

import gc
import re

import pytest
import torch
from torch import nn

import jupyter_gpu
from tests.fitting import harness
from tests.fitting.harness import CANNOT, ROUNDING, Job, Net
from tests.fitting.processes import ROOT, in_a_process

pytestmark = pytest.mark.card_too

FIGURE = r"\d[\d.]* (B|[KMG]iB)"
SLACK = 64 * 1024


def refused(capped, size, run):
    """The refusal's text, and the bytes left while the error and its traceback are still held."""
    gc.collect()
    base, failures = capped.live(), capped.failures()
    with (
        pytest.raises(torch.OutOfMemoryError, match=r"^CUDA out of memory") as caught,
        harness.room(capped, size),
        jupyter_gpu.fitbatch() as fit,
    ):
        run()
    left = capped.live() - base
    assert caught.value.__traceback__
    assert fit.report.refusal.startswith(CANNOT)
    assert str(fit.report).endswith(fit.report.refusal)
    assert fit.report.ooms
    assert capped.failures() - failures <= 40
    return fit.report.refusal, left


def wide():
    return nn.Sequential(nn.Flatten(), nn.Linear(256, 1024), nn.ReLU(), nn.Linear(1024, 5))


def adam_job():
    job = Job(wide, rows=4)
    job.optimizer = torch.optim.AdamW(job.model.parameters())
    return job, job.weights().nbytes


def weights_too_large(share):
    capped = harness.allocator()
    job, size = adam_job()
    return refused(capped, share * size, job.run)[0]


@pytest.mark.parametrize("share", [0.5, 2.0], ids=["gradients", "state"])
def test_weights_and_optimizer_state_alone_do_not_fit(share):
    text = in_a_process(weights_too_large, share)  # the cap must count no other test's tensors
    assert "weights and optimizer state alone do not fit" in text
    assert "weights take 2.0 MiB" in text and "state 4.1 MiB" in text
    assert "LoRA" in text


def test_an_oom_in_the_optimizer_is_never_retried(capped, capsys):
    (job, size), steps = adam_job(), []
    job.optimizer.register_step_pre_hook(lambda *_: steps.append(1))
    text, _ = refused(capped, 3.7 * size, job.run)
    assert "optimizer.step()" in text and "fused=True" in text and re.search(FIGURE, text)
    assert len(steps) == 1
    assert capsys.readouterr().err.splitlines() == [text]


def test_an_oom_in_moving_data(capped):
    job, data = Job(), torch.zeros(1).expand(2**20)

    def run():
        job.step()
        data.to(harness.DEVICE, torch.float64)

    text, left = refused(capped, 6 * 2**20, run)
    assert "moving data" in text and "8.0 MiB" in text
    assert left < SLACK


def test_memory_that_grows_because_a_graph_is_kept(capped):
    job = Job(rows=8)

    def run():
        total = 0
        for _ in range(300):
            job.optimizer.zero_grad()
            out = job.model(job.x.clone())
            job.loss(out, job.y).backward()
            total += (out.repeat(1, 400) ** 2).mean()  # no backward frees what this saves

    text, left = refused(capped, 2**20, run)
    assert "a graph is kept" in text and ".item()" in text and re.search(r"\d+ forwards", text)
    assert left < SLACK


def test_evaluation_without_no_grad(capped):
    job = Job(rows=8)
    job.model.eval()

    def run():
        kept = []
        for _ in range(300):
            kept.append(job.model(job.x.clone()))

    text, left = refused(capped, 2**20, run)
    assert "evaluation runs without no_grad" in text and "torch.no_grad()" in text
    assert left < SLACK


def test_another_process_holds_the_memory(capped):
    class Crowded(Net):
        def forward(self, x):
            raise torch.OutOfMemoryError(
                "CUDA out of memory. Tried to allocate 20.00 MiB. GPU 0 has a total capacity of "
                "16.00 GiB of which 10.00 MiB is free. Process 7 has 15.00 GiB memory in use. "
                "Including non-PyTorch memory, this process has 1014.00 MiB memory in use."
            )

    text, _ = refused(capped, 2**30, Job(Crowded).run)
    assert "another process holds 15.0 GiB" in text and "16.0 GiB" in text and "%gpu ps" in text


def test_no_model_was_called(capped):
    def run():
        points = torch.randn(1024, 64, device=harness.DEVICE)
        return points @ points.T

    text, left = refused(capped, 2**20, run)
    assert "no PyTorch model" in text and "--batch-size" in text
    assert left < SLACK


def test_a_single_row_that_does_not_fit_leaves_the_job_usable(capped):
    job = Job(rows=4, length=2048)
    weights = job.weights()
    text, left = refused(capped, 200_000, job.run)
    assert "Net" in text and "smaller" in text
    assert left < SLACK
    assert (job.weights() == weights).all()
    assert job.run().distance(Job(rows=4, length=2048).run()) < ROUNDING


def test_a_loss_that_does_not_fit_frees_the_graph_that_the_user_still_holds(capped):
    job, held = Job(), []

    def run():
        held.append(job.model(job.x))
        held[0].repeat(1000, 100).exp().sum().backward()

    text, left = refused(capped, 4 * 2**20, run)
    assert re.search(FIGURE, text) and "batch size" in text
    assert left < SLACK


@pytest.mark.kernel
def test_a_refusal_in_a_kernel_needs_no_restart(start_kernel):
    kernel = start_kernel()
    kernel.run(
        f"import sys\nsys.path.insert(0, {str(ROOT)!r})\nfrom tests.fitting.harness import *\n"
        "capped, job, plain = allocator(), Job(), Job().run()\n"
        "def train():\n"
        "    scratch = job.x.new_ones(2**17)\n"
        "    out = job.model(job.x)\n"
        "    out.repeat(1000, 100).exp().sum().backward()\n"
        "base = capped.live()\ncapped.cap(base + 5 * 2**20)"
    )
    run = kernel.run("%%fitbatch\ntrain()", check=False)
    assert run.reply["ename"] == "OutOfMemoryError"
    assert "out.repeat(1000, 100)" in run.traceback
    assert run.stderr.count(CANNOT) == 1
    assert kernel.value("capped.live() - base") < SLACK
    assert CANNOT in kernel.run("%fitbatch").stdout
    run = kernel.run("%%fitbatch\ncapped.cap(base + 2**20)\njob.run().distance(plain)")
    assert float(run.result) < ROUNDING
    assert "batch 32 does not fit" in run.stderr
