"""Every case in every scenario. README.md beside this file describes both."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent

pytestmark = [
    pytest.mark.card_too,
    pytest.mark.skipif(not hasattr(os, "fork"), reason="the runner forks"),
]


class Server:
    """The runner in a process of its own, since pytest's has threads and cannot safely fork."""

    def __init__(self):
        self._process = None

    def ask(self, case):
        self._process = self._process or subprocess.Popen(
            [sys.executable, "-m", "tests.conformance.runner", "--serve"],
            cwd=HERE.parents[1],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        try:
            print(case, file=self._process.stdin, flush=True)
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


@pytest.mark.parametrize("case", sorted(HERE.glob("cases/*.py")), ids=lambda case: case.stem)
def test_a_case_is_right_in_every_scenario(server, case):
    runs = server.ask(case)
    allowed = ("right", "refused") if case.name.startswith("hard_") else ("right",)
    faults = [
        "{scenario}: {verdict}, {detail}\n{shown}".format(**run)
        for run in runs
        if run["verdict"] not in allowed
    ]
    assert not faults, "\n".join(faults)
    assert {run["scenario"] for run in runs} >= {"snug", "tight", "edge"}
    (tight,) = (run for run in runs if run["scenario"] == "tight")
    assert "%%fitbatch" in tight["shown"], "the case needed no help"
