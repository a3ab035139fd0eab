"""`--batch-size`: the cell runs again, from the state at its start, with a smaller divisor."""

import random

import numpy as np
import pytest
import torch

import jupyter_gpu
from tests.fitting import harness
from tests.fitting.harness import CANNOT, ROUNDING, Job, apart
from tests.fitting.processes import notebook

pytestmark = pytest.mark.card_too


class Training:
    """Has taken a step already, so that each kind of state is there to be put back."""

    def __init__(self):
        job = Job(rows=24)
        self.model, self.x, self.y = job.model, job.x, job.y
        self.optimizer = torch.optim.Adam(self.model.parameters(), lr=0.01)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(self.optimizer, 0.7)
        self.scaler = torch.amp.GradScaler("cpu", init_scale=4.0, growth_interval=1)
        random.seed(0)
        np.random.seed(0)
        self.step(24, 1, 4)

    def step(self, size, count, length):
        noise = torch.rand(()).item() + random.random() + np.random.rand()
        self.optimizer.zero_grad()
        for start in range(0, size * count, size):
            x, y = self.x[start : start + size, :length], self.y[start : start + size]
            loss = torch.nn.functional.cross_entropy(self.model(x) * noise, y) / count
            self.scaler.scale(loss).backward()
        self.scaler.step(self.optimizer)
        self.scaler.update()
        self.scheduler.step()

    def run(self, size, count):
        for length in (4, 4, 64, 4):  # the OOM comes after the weights have moved
            self.step(size, count, length)

    def state(self):
        rest = [self.scaler.get_scale(), *self.scheduler.get_last_lr(), random.random()]
        return [*harness.flat(self.model.parameters()), *rest]


def expected_state():
    training = Training()
    training.run(24, 1)
    return training.state()


def test_the_loop_form_ends_as_if_the_last_size_had_been_the_first(capped, capsys):
    expected, training, tried = expected_state(), Training(), []
    with harness.room(capped, 600_000):
        for attempt in jupyter_gpu.fitbatch(batch_size=24):
            with attempt:
                tried.append((attempt.micro_batch_size, attempt.accumulation_steps))
                training.run(*tried[-1])
    assert tried == [(24, 1), (12, 2), (8, 3), (6, 4)]
    assert apart(training.state(), expected) < ROUNDING
    assert len(attempt.report.ooms) == 3 and not attempt.report.refusal
    assert attempt.report.sizes[-1].micro_batch == 6
    assert len(harness.notices(capsys.readouterr().err)) == 3


def test_it_runs_once_when_the_batch_fits_and_starts_from_micro_batch():
    tried = []
    for attempt in jupyter_gpu.fitbatch(batch_size=24, micro_batch=10):
        with attempt:
            tried.append((attempt.micro_batch_size, attempt.accumulation_steps))
    assert tried == [(8, 3)]


def test_it_gives_up_after_a_size_of_one(capped):
    tried = []
    with pytest.raises(torch.OutOfMemoryError), harness.room(capped, 100_000):
        for attempt in jupyter_gpu.fitbatch(batch_size=6):
            with attempt:
                tried.append(attempt.micro_batch_size)
                torch.ones(2**20, device=harness.DEVICE)
    assert tried == [6, 3, 2, 1]
    assert attempt.report.refusal.startswith(CANNOT)
    assert "micro_batch_size of 1" in attempt.report.refusal


def test_a_bare_with_block_says_to_write_the_loop(capped):
    with (
        pytest.raises(torch.OutOfMemoryError),
        harness.room(capped, 100_000),
        jupyter_gpu.fitbatch(batch_size=6) as fit,
    ):
        torch.ones(2**20, device=harness.DEVICE)
    assert "for attempt in" in fit.report.refusal


def test_there_are_no_sizes_without_a_batch_size():
    with pytest.raises(AttributeError, match="batch_size"):
        _ = jupyter_gpu.fitbatch().micro_batch_size


SETUP = f"""
from {__name__} import Training, expected_state
expected, training, steps = expected_state(), Training(), 0
capped.cap(capped.live() + 600_000)
"""
CELL = """%%fitbatch --batch-size 24
steps += 1
print(micro_batch_size, accumulation_steps)
training.run(micro_batch_size, accumulation_steps)
steps, apart(training.state(), expected)
"""


def test_the_magic_runs_the_cell_again():
    _, cell, report = notebook(SETUP, CELL, "%fitbatch")
    assert not cell.error
    assert cell.stdout.splitlines()[:4] == ["24 1", "12 2", "8 3", "6 4"]
    assert "Traceback" not in cell.stdout + cell.stderr
    assert cell.value == (1, pytest.approx(0, abs=ROUNDING))
    assert "batch 24 as 4 × 6" in report.stdout


def test_a_model_that_the_cell_builds_is_freed_between_tries():
    cell = """%%fitbatch --batch-size 32
job = Job()
ballast = torch.ones(2**17, dtype=torch.float64, device=DEVICE)
job.loss(job.model(job.x[:micro_batch_size]), job.y[:micro_batch_size]).backward()
micro_batch_size
"""
    assert notebook("capped.cap(capped.live() + 2**21)", cell)[1].value == 8
