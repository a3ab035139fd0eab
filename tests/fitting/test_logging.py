"""The log has each decision, and tells a fault of ours from a property of the model."""

import logging

import pytest

import jupyter_gpu
from jupyter_gpu.fitting.verify import following, trace
from tests.fitting import harness
from tests.fitting.harness import ROUNDING, Job, Net


@pytest.fixture(autouse=True)
def debug(caplog):
    caplog.set_level(logging.DEBUG, "jupyter_gpu.fitting")


def test_an_oom_its_room_and_the_plan_that_follows_are_logged(capped, caplog):
    need, job = harness.peak_of(capped, Job().run), Job()
    with harness.room(capped, 0.4 * need), jupyter_gpu.fitbatch() as fit:
        job.run(2)
    starts = "OOM at step 1, in the forward", "A step lacked", "Net can be split", "Plan for Net"
    found = [next(i for i, m in enumerate(caplog.messages) if m.startswith(s)) for s in starts]
    assert found == sorted(found)
    assert "MicroBatch(" in caplog.messages[-1] and len(fit.report.ooms) == 1
    assert {record.levelno for record in caplog.records} == {logging.DEBUG}


@pytest.mark.parametrize(
    ("owner", "name"), [(following.Following, "run"), (trace.Trace, "_record")]
)
def test_a_fault_in_a_check_is_not_blamed_on_the_model(monkeypatch, caplog, capsys, owner, name):
    monkeypatch.setattr(owner, name, lambda *_: 1 / 0)
    with jupyter_gpu.fitbatch(micro_batch=8):
        job = Job().run()
    assert job.distance(Job().run()) < ROUNDING
    notice = capsys.readouterr().err
    assert "a fault in jupyter_gpu stopped its check (ZeroDivisionError" in notice
    assert "A check failed:\nTraceback" in caplog.text


def test_a_model_that_fails_on_a_chunk_is_said_to(capsys):
    class Fixed(Net):
        def forward(self, x):
            return super().forward(x.view(32, 64, 4))

    with jupyter_gpu.fitbatch(micro_batch=8):
        Job(Fixed).run(1)
    assert "it fails on a part of the batch (RuntimeError" in capsys.readouterr().err
