"""Many kinds of training code, each run plain and under fitbatch, must see the same values.

Most kinds run in one scenario. Set EVERY_SCENARIO=1 for all in all four, which takes minutes.
"""

import functools
import gc
import os

import pytest
import torch

from tests.fitting.kinds import (  # noqa: F401
    branches,
    libraries,
    loops,
    losses,
    models,
    thresholds,
    vocabularies,
)
from tests.fitting.kinds.job import KINDS, SCENARIOS, Job, first_difference
from tests.support.capped import CappedCpu

RUNS = [
    (name, scenario)
    for name, kind in KINDS.items()
    for scenario in (SCENARIOS if os.environ.get("EVERY_SCENARIO") else [kind.scenario])
    if scenario
]
# Known limits: in these scenarios a refusal is accepted.
REFUSED = {
    "checkpointed_in_segments": ["tight", "edge", "late"],
    "grad_cam_hook_keeps_the_gradient": ["tight"],
    "hook_adds_to_a_buffer": ["tight"],
    "branch_in_a_gradient_hook": ["tight"],
    "hook_for_the_forward_only": ["tight", "late"],
    "reads_a_graph_through_a_closure": ["tight", "late"],
    "whole_model_checkpointed": ["tight", "edge", "late"],
}


@pytest.fixture(scope="module")
def cpu():
    dtype, threads = torch.get_default_dtype(), torch.get_num_threads()
    torch.set_default_dtype(torch.float64)
    torch.set_num_threads(1)
    yield CappedCpu()
    gc.unfreeze()
    torch.set_default_dtype(dtype)
    torch.set_num_threads(threads)


def collect():
    gc.collect()
    gc.freeze()  # keeps the next collection short


@functools.lru_cache(maxsize=1)
def plain_run(cpu, name):
    job = Job(cpu)
    job.run(KINDS[name].run)
    return job


@pytest.mark.parametrize(("name", "scenario"), RUNS)
def test_kind(cpu, capsys, name, scenario):
    kind = KINDS[name]
    collect()
    plain = plain_run(cpu, name)
    collect()
    job, failure = Job(cpu, scenario, plain.need), None
    try:
        job.run(kind.run)
    except Exception as error:
        failure = error
    _, refused, reason = capsys.readouterr().err.partition("%%fitbatch cannot")
    if difference := first_difference(job.seen, plain.seen, kind.tolerance):
        pytest.fail(f"WRONG: {difference}", pytrace=False)
    if failure is None:
        assert len(job.seen) == len(plain.seen), "WRONG: values were lost or repeated"
    elif not refused:
        raise failure
    elif not (kind.may_refuse or scenario in REFUSED.get(name, ())):
        raise AssertionError(f"REFUSED{reason}") from failure
