"""The log has each decision, and a fault in a plan costs time and nothing else."""

import logging

import pytest

import jupyter_gpu
from jupyter_gpu.fitting.planning import following
from jupyter_gpu.fitting.programs import Call
from tests.fitting import harness
from tests.fitting.harness import ROUNDING, Job, Net


@pytest.fixture(autouse=True)
def debug(caplog):
    caplog.set_level(logging.DEBUG, "jupyter_gpu.fitting")


def test_an_oom_its_room_and_the_plan_that_follows_are_logged(capped, caplog):
    need, job = harness.peak_of(capped, Job().run), Job()
    with harness.room(capped, 0.4 * need), jupyter_gpu.fitbatch() as fit:
        job.run(2)
    assert caplog.messages[0].startswith("OOM at step 1, in the forward")
    assert caplog.messages[-1].startswith("Planned") and len(fit.report.ooms) == 1
    assert {record.levelno for record in caplog.records} == {logging.DEBUG}


def test_a_fault_in_planning_leaves_the_step_to_the_pager(monkeypatch, caplog):
    monkeypatch.setattr(following.Following, "_spread", lambda *_: 1 / 0)
    with jupyter_gpu.fitbatch(micro_batch=8):
        job = Job().run()
    assert job.distance(Job().run()) < ROUNDING
    assert "Planning failed" in caplog.text and "ZeroDivisionError" in caplog.text


def test_a_kernel_that_refuses_a_chunk_gets_the_whole_batch(monkeypatch, caplog):
    def build():
        return Net(lambda: harness.nn.GroupNorm(2, 64))

    monkeypatch.setattr(Call, "for_a_chunk", lambda self, *_: self)  # it keeps the whole's size
    with jupyter_gpu.fitbatch(micro_batch=8):
        job = Job(build).run()
    assert job.distance(Job(build).run()) < ROUNDING
    assert caplog.text.count("A plan failed") == 1
