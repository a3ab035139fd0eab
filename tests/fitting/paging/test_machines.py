"""Paging on the machines that people have: a small host, WSL2, and a driver that needs memory."""

import gc
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import jupyter_gpu
from tests.fitting import harness
from tests.fitting.harness import ROUNDING, Job, apart
from tests.fitting.paging.test_paging import Mixing
from tests.fitting.processes import in_a_process, notebook
from tests.support.cuda import MIB

pytestmark = pytest.mark.card


class FineTune:
    """125 MiB of weights, whose sizes are no powers of two, and twice that of AdamW's state."""

    def __init__(self):
        torch.manual_seed(0)
        layers = [nn.Linear(*(576, 1728)[:: (-1) ** index]) for index in range(26)]
        self.model = nn.Sequential(nn.Embedding(12000, 576), *layers).cuda()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4)
        self.x = torch.arange(4).cuda()

    def train(self, steps):
        for _ in range(steps):
            self.optimizer.zero_grad()
            self.model(self.x).square().mean().backward()
            self.optimizer.step()


def norms(state):
    return [float(each[name].double().norm()) for each in state.values() for name in sorted(each)]


def with_enough_memory():
    job = FineTune()
    job.train(2)
    during = norms(job.optimizer.state)
    job.train(1)
    return during + norms(job.optimizer.state)


@pytest.fixture(scope="module")
def plain_state():
    return in_a_process(with_enough_memory)


def on_a_small_host(host_size, pinnable):
    card = harness.allocator()
    card.resize(400 * MIB)
    job = FineTune()
    pinned = card.counters()["pinned"]
    with card.small_host(host_size) as host, card.pinning_at_most(pinnable), card.busy():
        with jupyter_gpu.fitbatch():
            job.train(2)
            torch.save(job.optimizer.state_dict(), "during.pt")
            host.used()
        job.train(1)  # as a plain cell
        torch.save(job.optimizer.state_dict(), "after.pt")
        host.used()
        assert card.counters()["pinned"] == pinned and not card.counters()["early_releases"]
        del job
        gc.collect()
        left = host.used()
    saved = (torch.load(name, "cpu", mmap=True)["state"] for name in ("during.pt", "after.pt"))
    return [norm for state in saved for norm in norms(state)], host.peak, left


@pytest.mark.parametrize("pinnable", [2**40, 40 * MIB], ids=["linux", "wsl2"])
def test_a_host_the_size_of_the_state_is_enough_and_gets_its_memory_back(plain_state, pinnable):
    state, peak, left = in_a_process(on_a_small_host, 260 * MIB, pinnable)
    assert state == pytest.approx(plain_state, rel=1e-3, abs=1e-30)
    assert peak < 292 * MIB and left < 16 * MIB


@pytest.mark.parametrize("error", [None, ValueError])
def test_a_cell_ends_with_all_its_data_though_the_host_has_filled_up(card, error):
    def make():
        layers = (nn.Linear(256, 256) for _ in range(8))
        job = Job(lambda: nn.Sequential(nn.Flatten(), *layers), rows=2)
        job.optimizer = torch.optim.AdamW(job.model.parameters())
        return job

    plain, job, full = make().run(), make(), harness.full_host()
    ending = pytest.raises(error) if error else nullcontext()
    try:
        with harness.room(card, 1.8 * job.weights().nbytes), ending, jupyter_gpu.fitbatch() as fit:
            job.run()
            full.__enter__()
            if error:
                raise error
    finally:
        full.__exit__(None, None, None)
    assert fit.report.paged_bytes and fit.report.exact == (error is None)
    assert apart(norms(job.optimizer.state), norms(plain.optimizer.state)) < ROUNDING
    assert job.run(1).distance(plain.run(1)) < ROUNDING


def test_always_on_covers_a_run_that_resumes():
    setup = """
def make():
    layers = (nn.Linear(256, 256) for _ in range(8))
    job = Job(lambda: nn.Sequential(nn.Flatten(), *layers), rows=2)
    job.optimizer = torch.optim.AdamW(job.model.parameters())
    return job

plain, job = make().run(1), make()
job.model.load_state_dict(plain.model.state_dict())
torch.save(plain.optimizer.state_dict(), "optimizer.pt")
expected = plain.run(2).weights()
del plain
gc.collect()
capped.cap(capped.live() + int(1.8 * job.weights().nbytes))
"""
    resume = """
job.optimizer.load_state_dict(torch.load("optimizer.pt", map_location="cpu"))
apart(job.run(2).weights(), expected)
"""
    *_, resumed = notebook(setup, "%fitbatch on", resume)
    assert resumed.error is None and resumed.value < ROUNDING


def test_pinned_memory_stays_bounded_while_the_length_changes(card):
    job, pinned = Job(lambda: Mixing(depth=8), length=512), []
    need, before = harness.peak_of(card, job.step), card.counters()["pinned"]
    with harness.only_paged(), harness.room(card, 0.3 * need), jupyter_gpu.fitbatch():
        for length in range(512, 256, -16):
            job.step(length)
            pinned.append(card.counters()["pinned"] - before)
    assert 0 < max(pinned) < 2.5 * need
    assert card.counters()["pinned"] == before and not card.counters()["early_releases"]


def beside_a_hungry_driver(kernel, handle):
    card = harness.allocator()
    card.resize(300 * MIB)
    job = Job(lambda: Mixing(depth=24), rows=64, length=2048, dtype=torch.float32)
    job.optimizer = torch.optim.AdamW(job.model.parameters())
    with harness.only_paged(), card.driver_taking(kernel, handle), jupyter_gpu.fitbatch() as fit:
        job.run()
        fraction = torch.cuda.get_per_process_memory_fraction()
    return job.weights(), fit.report.paged_bytes, fraction


def test_the_driver_finds_memory_on_a_full_card():
    expected, paged, _ = in_a_process(beside_a_hungry_driver, 0, 0)
    weights, paged_then, fraction = in_a_process(beside_a_hungry_driver, MIB // 4, 8 * MIB)
    assert apart(weights, expected) < 1e-6 and 0 < paged_then < 1.4 * paged
    assert fraction == 1, "the headroom ends with the first optimizer step"


def test_a_batch_that_is_on_its_way_on_a_side_stream_is_waited_for(card):
    side = torch.cuda.Stream()
    with harness.room(card, 2**20), jupyter_gpu.fitbatch() as fit:
        with torch.cuda.stream(side):
            coming = torch.ones(2**16).pin_memory().to("cuda", non_blocking=True)
        made = [torch.ones(2**16, device="cuda") for _ in range(12)]
        torch.cuda.current_stream().wait_stream(side)
        assert coming.sum() == 2**16 and fit.report.ooms
        del made
