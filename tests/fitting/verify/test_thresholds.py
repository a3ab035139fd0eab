"""A forward that tests the size of its batch is split only where the test cannot matter."""

import functools
import json
import pickle

import pytest
import torch

import jupyter_gpu
from jupyter_gpu.fitting.planning import planner
from tests.fitting.harness import ROUNDING, Job, Net


def with_input(prepare):
    class Prepared(Net):
        def forward(self, x):
            return super().forward(prepare(x))

    return Prepared


def methods_of(prepare, micro_batch=5, run=Job.run):
    plain, job = Job(with_input(prepare)), Job(with_input(prepare))
    with jupyter_gpu.fitbatch(micro_batch=micro_batch) as fit:
        run(job)
    run(plain)
    assert job.distance(plain) < ROUNDING
    return {size.method for size in fit.report.sizes}


def asserts_on_sizes(x):
    rows, length, _ = x.shape
    assert 0 < rows <= 512 and length <= 64
    assert len(x) == x.size(0) == len(x.numpy()) == x.numpy().shape[0]
    return x


def branches_on_the_length(x):
    return x * 2 if x.shape[1] > 8 else x


@functools.cache
def ones(rows):
    return torch.ones(rows, 1, 1, dtype=torch.float64)


def looks_up_a_cache(x):
    return x * ones(len(x))


def counts_selected_rows(x):
    chosen = x[x[:, 0, 0] > -9]
    return x if len(chosen) == 0 else chosen


@pytest.mark.parametrize(
    "prepare",
    [asserts_on_sizes, branches_on_the_length, looks_up_a_cache, counts_selected_rows],
)
def test_a_harmless_test_leaves_the_model_split(prepare):
    assert methods_of(prepare) == {"split"}


def test_single_rows_are_avoided_where_they_take_another_arm():
    assert methods_of(lambda x: x * 2 if len(x) > 1 else x, micro_batch=1) == {"split"}


def test_a_larger_batch_between_probes_is_noticed(capsys):
    def run(job):
        x, y = job.x, job.y
        for rows in (24, 24, 24, 24, 32):
            job.x, job.y = x[:rows], y[:rows]
            job.step()

    assert "parts" in methods_of(lambda x: x - x.mean(0) if len(x) > 30 else x, run=run)
    assert "its forward tests the size of the batch" in capsys.readouterr().err


@pytest.mark.parametrize(
    "condition",
    [lambda x: x.shape[1] > 10, lambda x: x.shape[0] * x.shape[1] > 330],
    ids=["length", "tokens"],
)
def test_a_longer_batch_between_probes_is_noticed(condition):
    def run(job):
        for length in (10, 10, 10, 10, 11):
            job.step(length)

    assert "parts" in methods_of(lambda x: x - x.mean(0) if condition(x) else x, run=run)


class Scheduled(Net):
    def __init__(self):
        super().__init__(depth=1)
        self.epoch = 1

    def forward(self, x):
        return super().forward(x - x.mean(0) if self.epoch > 1 else x)


def test_a_number_that_changes_on_the_model_causes_a_probe():
    def run(job):
        job.run(4).model.epoch = 2
        return job.run(1)

    with jupyter_gpu.fitbatch(micro_batch=5):
        job = run(Job(Scheduled))
    assert job.distance(run(Job(Scheduled))) < ROUNDING


def test_a_number_that_changes_at_every_step_causes_few_probes(monkeypatch):
    probes, real = [], planner.run_probe
    monkeypatch.setattr(planner, "run_probe", lambda *args: probes.append(1) or real(*args))
    job = Job(Scheduled, rows=8, length=2)
    with jupyter_gpu.fitbatch(micro_batch=4):
        for step in range(200):
            job.model.epoch = 1 / (step + 1)
            job.step()
    assert 32 < len(probes) < 40


def test_sizes_that_the_forward_keeps_act_as_numbers():
    kept = []
    methods_of(lambda x: kept.append(len(x)) or x)
    odd = [size for size in kept if type(size) is not int]
    assert odd
    assert json.loads(json.dumps(kept)) == kept
    assert {type(size) for size in pickle.loads(pickle.dumps(kept))} == {int}
    assert {type(size + 1) for size in odd} == {int}
