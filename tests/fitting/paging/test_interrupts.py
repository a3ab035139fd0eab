"""A real signal in a paged `optimizer.step()` takes effect once the step is whole."""

import signal

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import jupyter_gpu
from jupyter_gpu.fitting.utils import interrupts
from tests.fitting import harness
from tests.fitting.harness import ROUNDING, Job, apart
from tests.fitting.processes import in_a_process

pytestmark = pytest.mark.card_too


class Interrupting(TorchDispatchMode):
    """Sends SIGINT as the third weight is updated."""

    def __init__(self, times):
        super().__init__()
        self.times, self.updates = times, 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.updates += "addcdiv" in func.__name__
        while self.updates == 3 and self.times:
            self.times -= 1
            signal.raise_signal(signal.SIGINT)
        return func(*args, **(kwargs or {}))


def heavy():
    job = Job(lambda: nn.Sequential(nn.Flatten(), *(nn.Linear(256, 256) for _ in range(8))), rows=2)
    job.optimizer = torch.optim.AdamW(job.model.parameters())
    return job


def interrupted(in_the_cell, times=1):
    """In a process of its own, since signals go to the main thread."""
    signal.signal(signal.SIGINT, signal.default_int_handler)
    capped, job, expected = harness.allocator(), heavy(), heavy().run(3).weights()
    if times > 1:
        interrupts._PATIENCE_S = 0.0

    def third_step():
        job.optimizer.zero_grad()
        job.forward(job.x, job.y).backward()
        with pytest.raises(KeyboardInterrupt), Interrupting(times):
            job.optimizer.step()

    said = []
    with harness.room(capped, 1.8 * job.weights().nbytes):
        with jupyter_gpu.fitbatch() as fit:
            fit._engine._journal.say = said.append
            job.run(2)
            if in_the_cell:
                third_step()
        if not in_the_cell:
            third_step()
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert job.optimizer.param_groups[0]["foreach"] is None
    return apart(job.weights(), expected), " ".join(said)


@pytest.mark.parametrize("in_the_cell", [True, False], ids=["fitbatch", "later_plain_cell"])
def test_an_interrupt_waits_for_the_step(in_the_cell):
    distance, said = in_a_process(interrupted, in_the_cell)
    assert distance < ROUNDING and "interrupt" not in said


def test_a_step_that_seems_to_hang_can_be_interrupted_and_says_what_to_rebuild():
    distance, said = in_a_process(interrupted, True, 2)
    assert distance > ROUNDING and "load both the model and the optimizer" in said


def after_a_step_that_raised():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    job = heavy()
    with jupyter_gpu.fitbatch():
        with pytest.raises(ZeroDivisionError):
            job.optimizer.step(lambda: 1 / 0)
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
    return signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_step_that_raised_holds_nothing_back():
    assert in_a_process(after_a_step_that_raised)
