"""Many kinds of training code, each run plain and under fitbatch, must see the same values.

Most kinds run in one scenario, and on the card in one of its two precisions. Set EVERY_SCENARIO=1
for all in all of them, which takes much longer.
"""

import functools
import gc
import os
import zlib
from contextlib import nullcontext

import pytest
import torch

from tests.fitting import harness
from tests.fitting.kinds import (  # noqa: F401
    branches,
    libraries,
    loops,
    losses,
    models,
    ragged,
    remedies,
    thresholds,
    vocabularies,
)
from tests.fitting.kinds.job import KINDS, SCENARIOS, Job, by_default, first_difference

EVERY = os.environ.get("EVERY_SCENARIO")


RUNS = [
    (name, scenario)
    for name, kind in KINDS.items()
    for scenario in (SCENARIOS if EVERY else [kind.scenario])
]

# Where the plain job itself cannot run, or is wrong.
ON_THE_CPU_ONLY = "numpy_input_refilled", "targets_refilled_through_numpy", "sparse_embedding"
NOT_IN_FLOAT16 = (
    "outside_bce_sigmoid",  # autocast forbids it
    "inside_bce_sigmoid",
    "evaluated_before_an_update_through_data",  # autocast's cache keeps the old weights
)


@pytest.fixture
def precision(each_precision):
    if (harness.DEVICE == "cuda") == (each_precision.dtype == torch.float64):
        pytest.skip("for time, the CPU has float64 and the card has the others")
    with by_default(harness.DEVICE, each_precision.dtype):
        yield each_precision


@functools.lru_cache(maxsize=1)
def plain_run(precision, name):
    job = Job(harness.allocator(), precision.autocast)
    job.run(KINDS[name].run)
    return job


@pytest.mark.parametrize(("name", "scenario"), RUNS)
def test_kind(precision, name, scenario):
    kind = KINDS[name]
    if name in ON_THE_CPU_ONLY and harness.DEVICE != "cpu":
        pytest.skip("the simulated card has no sparse tensors, and shares no memory with NumPy")
    if name in NOT_IN_FLOAT16 and precision.autocast:
        pytest.skip("not a job for float16")
    in_float16 = name not in NOT_IN_FLOAT16 and zlib.crc32(name.encode()) % 2 == 1
    if harness.DEVICE == "cuda" and precision.autocast != in_float16 and not EVERY:
        pytest.skip("for time, this kind has the card's other precision")
    plain = plain_run(precision, name)
    gc.collect()
    gc.freeze()
    job = Job(harness.allocator(), precision.autocast, scenario, plain.need)
    is_unforeseen = scenario == "late" and harness.DEVICE == "cpu"
    with harness.always_watched() if is_unforeseen else nullcontext():
        job.run(kind.run)
    tolerance = max(kind.tolerance, precision.rounding)
    if difference := first_difference(job.seen, plain.seen, tolerance):
        pytest.fail(f"WRONG: {difference}", pytrace=False)
    assert len(job.seen) == len(plain.seen), "WRONG: values were lost or repeated"
    if scenario == kind.scenario:
        assert remedies.used(job.fit.report) == remedies.expected(name)
