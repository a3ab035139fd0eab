from __future__ import annotations

import random
from dataclasses import replace

import pytest

from jupyter_gpu.advice.processes import Tenant
from jupyter_gpu.advice.verdicts import Evidence, verdict

GIB = 2**30
US = Tenant(0, 10, 6 * GIB, True, "python", ours=True)
HEALTHY = Evidence(
    seconds=60,
    loader=0.03,
    model=0.9,
    gpu=0,
    torch_on_gpu=True,
    utilization=(97, 99, 95, 98) * 15,
    utilization_before=0,
    memory=(6 * GIB,) * 60,
    memory_total=24 * GIB,
    temperature=71,
    power_limit=230,
    tenants=(US,),
)


def other(memory, name="trainer", pid=20):
    return Tenant(0, pid, memory, True, name)


def at(percent):
    return (percent,) * 60


LEAK = tuple(2 * GIB + n * 2**25 for n in range(60))

HEALTHY_RUNS = {
    "steady": {},
    "short": {"seconds": 3, "utilization": at(0)},
    "two readings": {"utilization": (0, 0), "memory": (GIB, 9 * GIB)},
    "loads while the card works": {"loader": 0.6, "model": 0.3},
    "slow start": {"utilization": (0,) * 28 + (99,) * 32},
    "warm-up": {"memory": (GIB, 3 * GIB, 5 * GIB, *[6 * GIB] * 57)},
    "one step up for validation": {"memory": (6 * GIB,) * 30 + (9 * GIB,) * 30},
    "cache that settles": {"memory": tuple(int(6 * GIB * (1 - 0.9**n)) for n in range(60))},
    "creeps by a few MiB": {"memory": tuple(6 * GIB + n * 2**18 for n in range(60))},
    "loads weights": {"memory": LEAK, "utilization": (0, 3, 0, 12) * 15, "model": 0},
    "brief throttle": {"throttled": {"thermal": 0.05, "power": 0.2}},
    "idle neighbour": {"tenants": (US, other(300 * 2**20)), "utilization_before": 95},
    "own workers": {"tenants": (US, replace(US, pid=11))},
    "container": {"tenants": (other(6 * GIB, None),)},
    "container with an idle neighbour": {"tenants": (other(2**28, None, 5), other(6 * GIB, None))},
    "Windows desktop": {"tenants": (other(None, "dwm.exe"), replace(US, memory=None))},
    "MIG": {"utilization": ()},
    "another library": {"torch_on_gpu": False, "model": 0},
    "busy with its own code": {"utilization": at(30), "model": 0.1},
    "no GPU": {"gpu": None, "utilization": (), "memory": (), "tenants": ()},
}


@pytest.mark.parametrize("name", HEALTHY_RUNS)
def test_no_verdict_without_the_evidence(name):
    assert verdict(replace(HEALTHY, **HEALTHY_RUNS[name])) is None


def test_noise_in_a_healthy_run_gives_no_verdict():
    draw = random.Random(0)
    for _ in range(500):
        count = draw.randint(4, 200)
        busy = tuple(draw.choice([0, *range(85, 101)]) for _ in range(count))
        assert verdict(replace(HEALTHY, utilization=(*busy, 99, 99, 99))) is None


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"utilization": at(0), "torch_on_gpu": False}, "not used: its utilization averaged 0%"),
        ({"utilization": at(6), "torch_on_gpu": False}, "Is the model on the CPU?"),
        ({"utilization": at(0), "torch_on_gpu": False, "torch_cpu_only": True}, "CPU-only build"),
        ({"hidden": True}, "CUDA_VISIBLE_DEVICES hides"),
        ({"utilization": at(70), "loader": 0.35}, "at 70%, waited for data: 35% of the time"),
        ({"utilization": at(0), "loader": 0.95}, "waited for data"),
        ({"utilization": (), "loader": 0.7}, "The cell waited for data: 70%"),
        ({"utilization": at(22)}, "too small to fill the GPU: it averaged 22%"),
        ({"memory": LEAK}, "Memory grew steadily, from 2.0 GiB to 3.8 GiB"),
        ({"throttled": {"thermal": 0.8, "power": 1}}, "by heat for 80% of the time, at up to 71"),
        ({"throttled": {"hardware": 0.5}}, "power supply"),
        ({"throttled": {"power": 0.9}}, "power limit of 230 W for 90%"),
        ({"tenants": (US, other(8 * GIB))}, "shared GPU 0: trainer held 8.0 GiB"),
        ({"tenants": (US, other(GIB)), "utilization_before": 90}, "trainer held 1.0 GiB"),
        ({"tenants": (other(9 * GIB, None, 5), other(6 * GIB, None))}, "PID 5 held 9.0 GiB"),
    ],
)
def test_each_verdict_names_its_evidence(changes, expected):
    assert expected in verdict(replace(HEALTHY, **changes))


def test_a_leak_is_told_beside_another_verdict_unless_it_may_be_someone_elses():
    both = verdict(replace(HEALTHY, memory=LEAK, utilization=at(20)))
    assert "too small" in both
    assert "grew" in both
    assert "\n" not in both
    theirs = replace(HEALTHY, memory=LEAK, torch_on_gpu=False, tenants=(US, other(8 * GIB)))
    assert "grew" not in verdict(theirs)


def test_another_process_s_load_is_not_taken_for_small_steps():
    beside = replace(HEALTHY, utilization=at(30), utilization_before=30, tenants=(US, other(2**29)))
    for changes in ({}, {"torch_on_gpu": False, "only_torch": True, "tenants": ()}):
        text = verdict(replace(beside, **changes))
        assert "Is the model on the CPU?" in text and "too small" not in text
