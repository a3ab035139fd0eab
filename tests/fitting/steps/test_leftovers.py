"""What an earlier cell has left is cleared away, and nothing else."""

import sys

import pytest
import torch

import jupyter_gpu
from jupyter_gpu.fitting import note_failure
from tests.fitting import harness
from tests.fitting.harness import DEVICE, Job

pytestmark = pytest.mark.card_too


def test_gradients_from_after_the_failed_backward_are_kept(capped, monkeypatch):
    job = Job()
    with pytest.raises(torch.OutOfMemoryError) as failed:
        job.step(before_backward=lambda: capped.fail_after(12))
    note_failure(failed.value)
    monkeypatch.setattr(sys, "last_value", failed.value, raising=False)
    job.step()
    with jupyter_gpu.fitbatch():
        assert all(weight.grad is not None for weight in job.model.parameters())


def test_a_graph_that_has_moved_to_the_host_still_notices_a_changed_weight(capped, monkeypatch):
    old, job = Job(), Job()
    need = harness.peak_of(capped, job.step)
    loss = old.forward(old.x, old.y)
    monkeypatch.setattr(sys, "last_value", ValueError(), raising=False)
    with harness.room(capped, 0.5 * need), jupyter_gpu.fitbatch() as fit:
        job.step()
    assert fit.report.ooms
    with torch.no_grad():
        old.model.head.weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_conjugate_view_that_is_left_on_the_host_keeps_its_sign(capped):
    with harness.room(capped, 2**20), jupyter_gpu.fitbatch():
        views = [torch.full((2**15,), 1 + 2j, device=DEVICE).conj() for _ in range(12)]
    assert [view[0].item() for view in views] == [1 - 2j] * 12
