"""`--max-memory` on CUDA and the guard against spilling, on stand-ins for torch.cuda and NVML."""

import pytest
import torch

import jupyter_gpu
from jupyter_gpu.fitting.steps.budget import Budget
from jupyter_gpu.monitor.snapshot import free_before_spilling
from jupyter_gpu.units import parse_amount

MIB, GIB = 2**20, 2**30
TOTAL, RESERVED = 8 * GIB, 300 * MIB
FIRST, SECOND = torch.device("cuda", 0), torch.device("cuda", 1)


@pytest.fixture
def fractions(monkeypatch):
    """The allocator's limit on two cards, of which the user has lowered the second."""
    limits = [1.0, 0.5]

    def index(device):
        return device if isinstance(device, int) else device.index

    def limit(fraction, device):
        assert isinstance(fraction, float) and 0 <= fraction <= 1  # as torch demands
        limits[index(device)] = fraction

    stand_ins = {
        "is_initialized": lambda: True,
        "synchronize": lambda: None,
        "current_device": lambda: 0,
        "mem_get_info": lambda device: (6 * GIB, TOTAL),
        "memory_reserved": lambda device: RESERVED,
        "empty_cache": lambda: None,
        "get_per_process_memory_fraction": lambda device: limits[index(device)],
        "set_per_process_memory_fraction": limit,
    }
    for name, function in stand_ins.items():
        monkeypatch.setattr(torch.cuda, name, function)
    return limits


@pytest.fixture
def windows(local_nvml):
    return local_nvml.load("rtx-2080-super-windows")


@pytest.mark.parametrize(("amount", "share"), [("2GB", 0.25), ("75%", 0.75), ("80GB", 1.0)])
def test_max_memory_sets_the_allocators_limit_and_restores_it(fractions, amount, share):
    with pytest.raises(ZeroDivisionError), jupyter_gpu.fitbatch(max_memory=amount):
        assert fractions == [share, 0.5]
        _ = 1 / 0
    assert fractions == [1.0, 0.5]


def test_each_card_that_a_model_is_on_gets_the_limit(fractions):
    budget = Budget(parse_amount("2GB"), None, print)
    budget.start()
    for _ in range(2):
        budget.cap({FIRST, SECOND})
    assert fractions == [0.25, 0.25]
    budget.stop()
    assert fractions == [1.0, 0.5]


def test_a_driver_that_spills_tells_what_its_card_has_free(windows):
    assert free_before_spilling(0) == 6692 * MIB
    assert free_before_spilling(1) is None


def test_a_driver_from_before_the_second_query_for_its_model_is_known_to_spill(local_nvml):
    local_nvml.load("rtx-2080-super-windows").driver = "537.13"
    local_nvml.write()
    assert free_before_spilling(0) == 6692 * MIB


def guarded(amount=None):
    said = []
    budget = Budget(amount, free_before_spilling, said.append)
    budget.start()
    for _ in range(2):
        budget.cap({FIRST})
    return budget, said


def test_under_wddm_the_limit_is_what_the_card_has_free_and_that_is_said_once(windows, fractions):
    budget, said = guarded()
    assert fractions[0] == pytest.approx((6692 * MIB + RESERVED) / TOTAL)
    (line,) = said
    assert "--max-memory is 6.8 GiB" in line and "spill" in line
    budget.stop()
    assert fractions == [1.0, 0.5]


def test_the_guard_never_raises_the_users_own_limit(windows, fractions):
    fractions[0] = 0.25
    guarded()
    assert fractions[0] == 0.25


def test_max_memory_takes_the_guards_place(windows, fractions):
    _, said = guarded(parse_amount("2GB"))
    assert fractions[0] == 0.25 and not said


def test_on_linux_there_is_no_guard(local_nvml, fractions):
    assert free_before_spilling(0) is None
    _, said = guarded()
    assert fractions == [1.0, 0.5] and not said
