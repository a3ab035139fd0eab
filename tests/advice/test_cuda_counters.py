"""What rests on torch's CUDA counters, with the capped allocator's real ones in their place."""

from __future__ import annotations

import pytest
import torch

from jupyter_gpu.advice.records import Recorder
from jupyter_gpu.advice.scale.capacity import fits
from jupyter_gpu.advice.scale.measure import measure
from jupyter_gpu.monitor import torch_counters
from jupyter_gpu.monitor.readings import Gpu, Host, Sample
from jupyter_gpu.monitor.sampler import Sampler

MIB, GIB = 2**20, 2**30


def test_a_cells_peak_is_exact_only_when_the_counter_rose(capped, local_nvml, monkeypatch):
    capped.reset_peak()
    base = capped.live()

    def read_all():
        live, peak = capped.live() - base, capped.peak() - base
        return {0: torch_counters.Counters(live, 0, peak)}

    monkeypatch.setattr(torch_counters, "read_all", read_all)
    sampler, names = Sampler(), {"torch": torch, "pytest": pytest, "capped": capped}
    recorder = Recorder(sampler)
    cells = [
        "kept = torch.empty(2**18); torch.empty(2**20)",
        "torch.empty(2**19)",
        "capped.cap(0)\nfor _ in range(2): pytest.raises(torch.OutOfMemoryError, torch.empty, 9)",
        "del kept",
    ]
    for number, code in enumerate(cells):
        cell = recorder.begin(code)
        exec(code, names)
        cell.end(number, None)
    sampler.close()
    recorder.close()
    assert [(r.peak, r.peak_is_exact, r.kept, r.ooms) for r in recorder.records()] == [
        (5 * MIB, True, MIB, 0),
        (MIB, False, 0, 0),
        (MIB, False, 0, 2),
        (MIB, False, -MIB, 0),
    ]
    assert capped.peak() - base == 5 * MIB


def test_a_cards_room_includes_torchs_cache_and_the_model_on_it():
    names = {"model": torch.nn.Linear(1024, 1024), "x": torch.randn(2, 1024)}
    scaling = measure("model(x)", names, timed=False)
    scaling.resident["cuda:0"] = 4 * MIB
    gpus = (
        Gpu(0, memory_free=9 * GIB, visible=False),
        Gpu(1, memory_free=GIB, visible=True, cuda_index=0, tensors=GIB, cache=2 * GIB),
        Gpu(2, memory_free=GIB, visible=True, cuda_index=1, tensors=0, cache=0),
        Gpu(3, memory_free=MIB, visible=True, cuda_index=2),
        Gpu(4, visible=True, error="GPU is lost"),
    )
    in_use, fresh, full = fits(scaling, Sample(0, gpus, Host()))
    assert (in_use.room, fresh.room, full.batch) == (3 * GIB + 4 * MIB, 524 * MIB, 0)
    assert 0.85 * in_use.room < scaling.memory.peak(in_use.batch) < 0.95 * in_use.room


@pytest.mark.card
def test_a_workspace_that_cudnn_does_without_is_no_oom_and_a_caught_error_is(start_cuda_kernel):
    kernel = start_cuda_kernel()
    kernel.run("x = torch.ones(2**20, device='cuda')")
    kernel.run("card.try_workspace(2**40)")
    kernel.run("try: x.new_empty(2**40)\nexcept RuntimeError: pass")
    assert kernel.value("torch.cuda.memory_stats()['num_ooms']") == 2
    rows = [line for line in kernel.run("%gpu cells").text.splitlines() if "2**40" in line]
    assert [row.split()[-1] for row in rows] == ["0", "1"]
    kernel.run("%unload_ext jupyter_gpu")
    assert not kernel.value("'__init__' in vars(torch.OutOfMemoryError)")
