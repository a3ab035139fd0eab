from __future__ import annotations

import os
import subprocess
import sys

import pytest

from jupyter_gpu.advice import processes


@pytest.fixture
def bystander():
    """A process that has nothing to do with any GPU."""
    command = [sys.executable, "-c", "print(); input()"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, env={"JPY_SESSION_NAME": "/a/b\x1b.ipynb"}, **pipes) as child:
        child.stdout.readline()
        yield child.pid
        child.kill()


def listed(nvml, *pids):
    entries = [{"pid": pid, "type": "C", "used_mib": 100 - n} for n, pid in enumerate(pids)]
    nvml.set(processes=entries)
    return processes.tenants()[0]


def test_in_a_container_a_matching_pid_is_not_enough(local_nvml, bystander, monkeypatch):
    monkeypatch.setattr(processes, "pids_are_local", lambda: False)
    stranger, us = listed(local_nvml, bystander, os.getpid())
    assert (stranger.name, stranger.notebook, stranger.ours) == (None, None, False)
    assert stranger.label == f"PID {bystander}"
    assert us.ours


def test_on_the_host_a_process_gets_its_name_and_notebook(local_nvml, bystander, monkeypatch):
    monkeypatch.setattr(processes, "pids_are_local", lambda: True)
    child, gone = listed(local_nvml, bystander, 2**31 - 1)
    assert (child.notebook, child.ours, child.memory) == ("b?.ipynb", True, 100 * 2**20)
    assert child.name.startswith("python")
    assert gone.name is None
    assert processes.tenants({os.getpid(): "renamed.ipynb"})[0][0].notebook == "renamed.ipynb"
