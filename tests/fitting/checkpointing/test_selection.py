"""Which blocks are checkpointed."""

import torch
from torch import nn

import jupyter_gpu
from jupyter_gpu.fitting.checkpointing import selection
from tests.fitting import harness
from tests.fitting.harness import ROUNDING, Job


def test_small_layers_are_grouped_and_none_that_works_in_place_comes_first():
    layers = [layer for _ in range(6) for layer in (nn.Linear(2, 2), nn.ReLU(inplace=True))]
    groups = selection.grouped(nn.Sequential(*layers), 3)
    assert [layer for group in groups for layer in group] == layers
    assert len(groups) == 3 and not any(map(selection.works_in_place, groups))


def test_fewer_blocks_are_recomputed_where_there_is_room_and_the_host_has_none(capped, monkeypatch):
    def build():
        return harness.Net(harness.BatchNorm, depth=64)

    runs, real = [], torch.batch_norm
    monkeypatch.setattr(torch, "batch_norm", lambda *args: runs.append(1) or real(*args))
    plain, counts = Job(build), []
    need = harness.peak_of(capped, plain.run)
    for share in (0.8, 0.24):
        job = Job(build)
        with (
            harness.room(capped, share * need),
            harness.full_host(),
            jupyter_gpu.fitbatch(exact=True) as fit,
        ):
            job.run(2)
            runs.clear()
            job.step()
        counts.append(len(runs))
        assert job.distance(plain) < ROUNDING
        assert {size.method for size in fit.report.sizes} == {"recompute"}
    assert 64 < counts[0] < counts[1] < 128
