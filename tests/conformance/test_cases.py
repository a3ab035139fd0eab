"""The cases in their scenarios. README.md beside this file describes both."""

import importlib.util
import json
import os
import subprocess
import sys
import zlib
from pathlib import Path

import pytest

HERE = Path(__file__).parent

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="the runner forks")


class Server:
    """The runner in a process of its own, since pytest's has threads and cannot safely fork."""

    def __init__(self):
        self._process = None

    def ask(self, case, scenarios):
        self._process = self._process or subprocess.Popen(
            [sys.executable, "-m", "tests.conformance.runner", "--serve"],
            cwd=HERE.parents[1],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        try:
            print(scenarios, case, file=self._process.stdin, flush=True)
            return json.loads(self._process.stdout.readline())
        except BaseException:
            self.close()  # a late answer must not be taken for the next case's
            raise

    def close(self):
        if process := self._process:
            self._process = None
            try:
                process.communicate(timeout=10)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


@pytest.fixture(scope="module")
def server():
    server = Server()
    yield server
    server.close()


def assert_right(server, case, scenarios):
    runs = {run["scenario"]: run for run in server.ask(case, scenarios)}
    faults = [
        "{scenario}: {verdict}, {detail}\n{shown}".format(**run)
        for run in runs.values()
        if run["verdict"] != "right"
    ]
    assert not faults, "\n".join(faults)
    assert runs.keys() >= set(scenarios.split(",")) - {"late"}
    tightest = runs.get("tight") or runs["half"]
    assert "%%fitbatch" in tightest["shown"], "the case needed no help"
    return tightest


def with_one_of(case, always, others):
    """For time, each case has one of the others, unless EVERY_SCENARIO is set."""
    if not os.environ.get("EVERY_SCENARIO"):
        others = [others[zlib.crc32(case.stem.encode()) % len(others)]]
    return ",".join([always, *others])


def each_of(folder):
    return pytest.mark.parametrize(
        "case", sorted(HERE.glob(f"{folder}/*.py")), ids=lambda c: c.stem
    )


@each_of("cases")
def test_a_case_is_right_on_the_cpu(server, case):
    assert_right(server, case, with_one_of(case, "tight", ["snug", "edge"]))


@pytest.mark.card
@each_of("cases")
def test_a_case_is_right_on_the_card(server, case):
    assert_right(server, case, with_one_of(case, "half", ["snug", "edge", "late"]))


@pytest.mark.card
@each_of("field")
def test_a_notebook_from_the_field_is_right(server, case):
    assert_right(server, case, with_one_of(case, "half", ["snug", "edge"]))


@pytest.mark.card
@each_of("once")
def test_a_notebook_whose_python_must_run_once_is_right(server, case):
    assert_right(server, case, with_one_of(case, "half", ["snug", "edge", "late"]))


@pytest.mark.card
@each_of("libraries")
def test_a_notebook_on_a_library_stays_on_the_card(server, case):
    run = assert_right(server, case, "half")
    assert not run["paged"], run["shown"]


@pytest.mark.card
@pytest.mark.long
def test_ultralytics_trains_a_yolo_on_the_card(server):
    if not importlib.util.find_spec("ultralytics"):
        pytest.skip("needs ultralytics")
    run = assert_right(server, HERE / "long/bn_yolo.py", "half")
    assert not run["paged"], run["shown"]


@pytest.mark.card
def test_the_room_is_not_judged_by_what_a_paged_step_has_left(server):
    """Its later calls find the card full, of activations that can leave."""
    run = assert_right(server, HERE / "libraries/lib_decoder_steps.py", "tight")
    assert not run["paged"] and "64 × 1" not in run["shown"], run["shown"]


LENIENT = sorted([*HERE.glob("*/bn_*.py"), *HERE.glob("*/random_*.py")])


@pytest.mark.card
@pytest.mark.parametrize(
    "case", [case for case in LENIENT if case.parent.name != "long"], ids=lambda case: case.stem
)
def test_a_negated_gradient_is_found(server, case):
    """By the gradients or the weights themselves, and not by luck in what the notebook observes."""
    (run,) = server.ask(case, "negated")
    assert run["verdict"] == "WRONG", run["detail"]
    assert "points another way" in run["detail"] or "weights off by" in run["detail"]
