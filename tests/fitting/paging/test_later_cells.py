"""What a cell has had to leave on the host can still be stepped, added to and saved."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

import jupyter_gpu
from tests.fitting import harness
from tests.fitting.harness import ROUNDING, Job, apart, flat

pytestmark = pytest.mark.card


def heavy(kind=torch.optim.AdamW, **options):
    layers = (nn.Linear(256, 256) for _ in range(8))
    job = Job(lambda: nn.Sequential(nn.Flatten(), *layers), rows=2)
    job.optimizer = kind(job.model.parameters(), **options)
    return job


def state_of(job):
    found = job.optimizer.state_dict()["state"].items()
    return {f"{index}.{name}": value for index, each in found for name, value in each.items()}


@pytest.mark.parametrize("later", [nullcontext, jupyter_gpu.fitbatch], ids=["plain", "fitted"])
def test_a_fused_optimizer_steps_from_the_host(card, later):
    plain, job = heavy(fused=True).run(4), heavy(fused=True)
    with harness.room(card, 1.8 * job.weights().nbytes):
        with jupyter_gpu.fitbatch() as fit:
            job.run(2)
        with later():
            job.run(2)
    assert job.distance(plain) < ROUNDING
    assert {(oom.step, oom.where) for oom in fit.report.ooms} <= {
        (1, "optimizer"),
        (2, "optimizer"),
    }


def test_state_that_was_loaded_in_a_cell_of_its_own_can_step(card):
    plain, job = heavy().run(1), heavy()
    job.model.load_state_dict(plain.model.state_dict())
    saved = plain.optimizer.state_dict()
    saved["state"] = {
        index: {name: value.to("cpu", copy=True) for name, value in each.items()}
        for index, each in saved["state"].items()
    }
    expected = plain.run(2).weights()
    del plain
    with harness.room(card, 1.8 * job.weights().nbytes):
        with jupyter_gpu.fitbatch():
            job.optimizer.load_state_dict(saved)
        job.run(2)
    assert apart(job.weights(), expected) < ROUNDING


@pytest.mark.parametrize("later", ["backward", "step"])
def test_gradients_that_were_left_on_the_host_are_taken_back(card, later):
    def run(job, cell):
        with cell():
            job.forward(job.x, job.y).backward()
        on_the_host = [weight for weight in job.model.parameters() if weight.grad.is_cpu]
        if later == "backward":
            with cell():
                job.forward(job.x, job.y).backward()
        job.optimizer.step()
        return on_the_host

    plain, job = heavy(torch.optim.SGD), heavy(torch.optim.SGD)
    run(plain, nullcontext)
    with harness.room(card, 0.6 * job.weights().nbytes), harness.weights_stay():
        assert run(job, jupyter_gpu.fitbatch)
    assert apart(job.weights(), plain.weights()) < ROUNDING
    assert apart(*(flat(w.grad for w in j.model.parameters()) for j in (job, plain))) < ROUNDING


def test_safetensors_saves_state_that_is_paged(card, tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    plain, job = heavy().run(2), heavy()
    with harness.room(card, 1.8 * job.weights().nbytes), jupyter_gpu.fitbatch():
        safetensors.save_file(state_of(job.run(2)), tmp_path / "state")
        job.run(1)
    saved = safetensors.load_file(tmp_path / "state")
    for name, value in state_of(plain).items():
        assert apart(flat([saved[name]]), flat([value])) < ROUNDING
    assert job.distance(plain.run(1)) < ROUNDING
