import sys
from types import SimpleNamespace

import pytest

from jupyter_gpu.monitor import snapshot, visibility
from jupyter_gpu.monitor.readings import Gpu, Slice

A, B, C = "GPU-aa11", "GPU-aa22", "GPU-cc33"
SAME = [Gpu(index, "T4", uuid) for index, uuid in enumerate((A, B, C))]
MIXED = [Gpu(0, "Slow", A), Gpu(1, "Fast", B)]


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.delenv("CUDA_DEVICE_ORDER", raising=False)


def places(gpus, from_torch=None):
    return [(gpu.visible, gpu.cuda_index) for gpu in visibility.annotate(gpus, from_torch)]


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (None, [A, B, C]),
        ("", []),
        ("-1", []),
        ("2, 0", [C, A]),
        ("1gpu", [B]),
        ("0,0", []),
        ("0,7,1", [A]),
        ("1,,2", [B]),
        ("GPU-c,GPU-aa1", [C, A]),
        ("GPU-c,GPU-aa,GPU-aa22", [C]),
    ],
)
def test_the_variable_is_read_as_cuda_reads_it(value, expected):
    assert visibility.parse(value, SAME) == expected


def test_numbers_of_unequal_cards_are_unknown_until_something_settles_them(monkeypatch):
    assert places(MIXED) == [(True, None), (True, None)]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert places(MIXED) == [(None, None), (None, None)]
    assert places(MIXED, ["aa22"]) == [(False, None), (True, 0)]
    monkeypatch.setenv("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
    assert places(MIXED) == [(True, 0), (False, None)]


@pytest.mark.parametrize("from_torch", [None, ["aa11"], ["s2"]])
def test_a_named_slice_is_the_memory_that_counts(monkeypatch, from_torch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-s2")
    card = Gpu(0, "A100", A, slices=(Slice("MIG-s1", 1, 9, 8), Slice("MIG-s2", 2, 9, 7)))
    (gpu,) = visibility.annotate([card], from_torch)
    assert (gpu.cuda_index, gpu.usable.uuid) == (0, "MIG-s2")


def test_torchs_counters_go_to_the_card_with_its_uuid(local_nvml, monkeypatch):
    """The stand-in for torch has only what is safe to call, and only once CUDA has started."""
    local_nvml.load("dual-a5000-busy")
    cuda = SimpleNamespace(is_initialized=lambda: False)
    monkeypatch.setitem(sys.modules, "torch", type("torch", (), {"cuda": cuda}))
    assert [gpu.tensors for gpu in snapshot.read_gpus()] == [None, None]
    cuda.is_initialized, cuda.device_count = lambda: True, lambda: 1
    cuda.get_device_properties = lambda _: SimpleNamespace(uuid=local_nvml.gpus[1]["uuid"][4:])
    cuda.memory_stats_as_nested_dict = lambda _: {
        "allocated_bytes": {"all": {"current": 300, "peak": 400}},
        "reserved_bytes": {"all": {"current": 500}},
    }
    found = [(gpu.cuda_index, gpu.tensors, gpu.cache) for gpu in snapshot.read_gpus()]
    assert found == [(None, None, None), (0, 300, 200)]
