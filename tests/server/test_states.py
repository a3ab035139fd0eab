"""Which state the page gives a notebook, and whose runs it may show."""

import pytest

from jupyter_gpu.monitor import clock
from jupyter_gpu.runs import store
from jupyter_gpu.runs.database import Database
from jupyter_gpu.runs.endings import ending
from jupyter_gpu.runs.run import Run
from jupyter_gpu.server import states
from jupyter_gpu.server.kernels import Kernel

HOUR = 3600


@pytest.fixture(autouse=True)
def data_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path))


def record(notebook, hours_ago, **facts):
    seen = clock.now() - hours_ago * HOUR
    run = Run(notebook, 1, "train()", seen - 60, seen, notebook=notebook, **facts)
    store.save(Database(), run, None)


def kernel(notebook, *, is_busy=False):
    return Kernel(1, f"{notebook}.json", notebook, is_busy, clock.now() - 10, 0, 0)


def test_each_notebook_has_its_last_state_and_other_folders_stay_unseen():
    record("/work/closed", 3, state="interrupted")
    record("/work/closed long ago", 30, state="failed")
    record("/work/friday", 60, state="failed", kernel="/run/friday.json")
    record("/work/reopened", 60, state="failed", kernel="/run/earlier.json")
    record("/work/busy again", 1, state="finished")
    record("/workshop/elsewhere", 1, state="failed")
    kernels = [kernel("friday"), kernel("reopened"), kernel("busy again", is_busy=True)]
    found = states.read(kernels, "/work")["notebooks"]
    assert [(each["path"], each["state"], bool(each["idle_since"])) for each in found] == [
        ("friday", "failed", True),
        ("busy again", "running", False),
        ("closed", "interrupted", False),
        ("reopened", "idle", True),
    ]


def test_an_error_that_cannot_be_printed_or_encoded_is_still_told():
    class Unprintable(Exception):
        def __str__(self):
            raise RuntimeError

    for name, error in (("a", Unprintable()), ("b", ValueError("\ud800" + "x" * 9000))):
        state, failure = ending(error, {})
        record(f"/work/{name}", 0, state=state, failure=failure)
    first, second = (each["runs"][0]["details"] for each in states.read([], "/work")["notebooks"])
    assert first == ["Unprintable"]
    assert second == ["ValueError: ?" + "x" * 586 + "…"]


def test_a_record_that_cannot_be_read_leaves_the_kernels_states():
    Database().path.mkdir(parents=True)
    answer = states.read([kernel("a", is_busy=True)], "/work")
    assert answer["notebooks"][0]["state"] == "running"
    assert "runs.sqlite" in answer["problem"]
