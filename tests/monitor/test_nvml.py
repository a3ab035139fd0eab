"""The real pynvml on the stand-in library."""

import multiprocessing
import platform

import pytest

from jupyter_gpu.monitor import nvml, snapshot
from tests.support import fake_nvml
from tests.support.fake_nvml import MIB


@pytest.mark.parametrize("code", [fake_nvml.GPU_IS_LOST, fake_nvml.UNKNOWN])
def test_a_dead_card_does_not_hide_the_others(local_nvml, code):
    local_nvml.load("dual-a5000-busy").fail(code, gpu=0)
    dead, alive = snapshot.read_gpus()
    assert dead.error
    assert (dead.memory_used, dead.visible) == (None, False)
    assert (alive.memory_used, alive.cuda_index) == (17253 * MIB, 0)


def test_a_card_that_dies_keeps_its_name_and_may_come_back(local_nvml):
    assert nvml.gpus()[0].error is None
    local_nvml.fail(fake_nvml.GPU_IS_LOST, gpu=0)
    (gpu,) = nvml.gpus()
    assert (gpu.name, gpu.error, gpu.temperature) == ("Tesla T4", "GPU is lost", None)
    local_nvml.fail(None, gpu=0)
    assert nvml.gpus()[0].temperature == 40


@pytest.mark.parametrize(
    ("function", "field"),
    [
        ("nvmlDeviceGetName", "name"),
        ("nvmlDeviceGetUUID", "uuid"),
        ("nvmlDeviceGetUtilizationRates", "utilization"),
        ("nvmlDeviceGetTemperature", "temperature"),
        ("nvmlDeviceGetPowerUsage", "power"),
        ("nvmlDeviceGetEnforcedPowerLimit", "power_limit"),
        ("nvmlDeviceGetTotalEnergyConsumption", "energy"),
        ("nvmlDeviceGetDisplayActive", "display"),
        ("nvmlDeviceGetCurrentClocksThrottleReasons", "throttle"),
    ],
)
def test_any_field_may_be_missing(local_nvml, function, field):
    local_nvml.fail(fake_nvml.NOT_SUPPORTED, function, gpu=0)
    (gpu,) = snapshot.read_gpus()
    assert getattr(gpu, field) is None
    assert (gpu.memory_used, gpu.error, gpu.visible) == (1032 * MIB, None, True)


def test_memory_falls_back_to_the_call_that_counts_the_reserve(local_nvml):
    local_nvml.fail(fake_nvml.UNKNOWN, "nvmlDeviceGetMemoryInfo_v2", gpu=0)
    assert nvml.gpus()[0].memory_used == (1032 + 388) * MIB


def test_a_driver_without_the_old_calls_is_read_through_the_new(local_nvml):
    local_nvml.load("h100-load").set(clock_event_reasons=["sw_thermal_slowdown", "sw_power_cap"])
    for old in ("nvmlDeviceGetTemperature", "nvmlDeviceGetCurrentClocksThrottleReasons"):
        local_nvml.fail(fake_nvml.FUNCTION_NOT_FOUND, old, gpu=0)
    (gpu,) = nvml.gpus()
    assert (gpu.temperature, gpu.throttle) == (59, ("power", "thermal"))


def test_made_up_wsl2_with_a_name_that_is_not_utf8(local_nvml, monkeypatch):
    monkeypatch.setattr(platform, "release", lambda: "5.15.167.4-microsoft-standard-WSL2")
    local_nvml.set(name="\udcf8\udc95")
    (gpu,) = nvml.gpus()
    assert (gpu.name, gpu.wddm, gpu.temperature) == (None, True, 40)


def test_made_up_gb10_has_no_memory_of_its_own(local_nvml):
    local_nvml.set(memory_mib=None)
    (gpu,) = nvml.gpus()
    assert (gpu.memory_total, gpu.shares_ram, gpu.error) == (None, True, None)


def test_windows_lists_processes_without_their_memory(local_nvml):
    local_nvml.load("rtx-2080-super-windows")
    assert nvml.gpus()[0].wddm
    assert [process.memory for process in nvml.processes()[0]] == [None] * 12


def test_a_process_in_both_lists_is_one(local_nvml):
    local_nvml.load("rtx-4000-desktop")
    found = {p.pid: (p.memory // MIB, p.compute, p.graphics) for p in nvml.processes()[0]}
    assert len(found) == 4
    assert (found[34626], found[1842]) == ((183, True, True), (410, False, True))


def test_an_old_driver_has_no_process_list(local_nvml):
    local_nvml.load("quadro-p400-old-driver")
    assert nvml.processes() == {0: None}


def test_mig_slices_are_read_where_the_card_is_forbidden(local_nvml):
    local_nvml.load("h100-mig")
    for function in (
        "MemoryInfo",
        "MemoryInfo_v2",
        *(f"ComputeRunningProcesses_v{v}" for v in "23"),
    ):
        local_nvml.fail(fake_nvml.NO_PERMISSION, f"nvmlDeviceGet{function}", gpu=0)
    (gpu,) = snapshot.read_gpus()
    assert (gpu.memory_used, gpu.usable.memory_used) == (None, 11091 * MIB)
    assert len(nvml.processes()[0]) == 3


def test_the_library_starts_once_and_slow_fields_are_read_once(local_nvml):
    local_nvml.record()
    for _ in range(3):
        nvml.gpus()
    calls = [name for _, name in local_nvml.calls()]
    assert calls.count("nvmlInitWithFlags") == calls.count("nvmlDeviceGetName") == 1
    assert calls.count("nvmlDeviceGetPowerUsage") == 3


def test_a_forked_child_leaves_the_library_alone(local_nvml):
    nvml.gpus()
    local_nvml.record()
    child = multiprocessing.get_context("fork").Process(target=nvml.gpus)
    child.start()
    child.join()
    assert (child.exitcode, local_nvml.calls()) == (0, [])


@pytest.mark.parametrize(
    ("code", "variable", "words"),
    [
        (fake_nvml.LIBRARY_NOT_FOUND, None, "no NVIDIA driver is installed"),
        (fake_nvml.DRIVER_NOT_LOADED, None, "not loaded"),
        (fake_nvml.VERSION_MISMATCH, None, "awaits a reboot"),
        (fake_nvml.NO_PERMISSION, None, "may not open"),
        (fake_nvml.UNKNOWN, None, "Unknown Error"),
        (fake_nvml.LIBRARY_NOT_FOUND, "COLAB_RELEASE_TAG", "Change runtime type"),
        (fake_nvml.DRIVER_NOT_LOADED, "KAGGLE_KERNEL_RUN_TYPE", "Accelerator"),
    ],
)
def test_no_gpu_has_a_reason(local_nvml, monkeypatch, code, variable, words):
    local_nvml.fail(code, "nvmlInitWithFlags")
    if variable:
        monkeypatch.setenv(variable, "1")
    assert snapshot.read_gpus() == ()
    assert words in snapshot.why_no_gpu()
