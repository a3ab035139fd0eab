"""A forward that tests the size of its batch is split only where the test cannot matter."""

import functools
import json
import pickle

import pytest
import torch

import jupyter_gpu
from tests.fitting.harness import ROUNDING, Job, Net, peak_of, room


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


def test_the_whole_batch_arm_is_tried_where_it_fits_without_activations(capped):
    build = with_input(lambda x: x.clone() if len(x) == 32 else x)
    plain, job = Job(build), Job(build)
    with room(capped, 0.8 * peak_of(capped, plain.run)), jupyter_gpu.fitbatch() as fit:
        job.run()
    assert job.distance(plain) < ROUNDING
    assert {size.method for size in fit.report.sizes} == {"split"}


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


def test_sizes_that_the_forward_keeps_act_as_numbers():
    kept = []
    methods_of(lambda x: kept.append(len(x)) or x)
    odd = [size for size in kept if type(size) is not int]
    assert odd
    assert json.loads(json.dumps(kept)) == kept
    assert {type(size) for size in pickle.loads(pickle.dumps(kept))} == {int}
    assert {type(size + 1) for size in odd} == {int}
