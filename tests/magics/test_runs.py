"""The record of runs and `%gpu runs`, in real kernels."""

import os
import re
import signal
import stat
from pathlib import Path

import pytest

from jupyter_gpu.runs import store
from jupyter_gpu.runs.database import Database
from tests.support import fake_nvml
from tests.support.kernel import wait_until

pytestmark = pytest.mark.kernel

MARKUP = "<img src=x onerror=alert(1)>`a`'); DROP TABLE runs;--"
# So that a cell need not take seconds to count as a run.
HASTE = "import time\nfrom jupyter_gpu.runs import following\nfollowing.SHORTEST_RUN_S = 0.3"
FOREVER = "while True: time.sleep(0.02)"


@pytest.fixture
def database(tmp_path):
    return Database(tmp_path / "data/jupyter_gpu/runs.sqlite")


@pytest.fixture
def start(start_kernel, nvml, tmp_path):
    """Gives kernels that share a data folder."""

    def start(notebook="train.ipynb", *, load=True, **more):
        env = {"JUPYTER_DATA_DIR": str(tmp_path / "data"), "JPY_SESSION_NAME": f"/w/{notebook}"}
        kernel = start_kernel(nvml.env | env | more, load=load)
        if load:
            kernel.run(HASTE)
        return kernel

    return start


def wait_for_state(database, state):
    return wait_until(lambda: [r for r in store.latest(database, most=1) if r.state == state])[0]


def test_a_run_is_a_cell_of_three_seconds_and_is_shown_with_its_picture(start, nvml):
    kernel = start(load=False)
    kernel.run("%load_ext jupyter_gpu\nimport time")
    kernel.run("time.sleep(1)")
    assert "No run is on record" in kernel.run("%gpu runs").text
    nvml.set(used_mib=9216, utilization_percent=80)
    kernel.run("# wait\ntime.sleep(3)")
    row = kernel.run("%gpu runs").text.splitlines()[1]
    assert re.match(r" *1 +finished +train.ipynb .* 3\.\d s +4 +time.sleep\(3\)$", row)
    (shown,) = kernel.run("%gpu runs last").displays
    assert "Cell [4] finished on" in shown["text/plain"] and "<img" in shown["text/html"]
    assert "peak memory 9.0 / 15.0 GiB · mean utilization 80%" in shown["text/plain"]
    for line, words in (("7", "no run 7"), ("x", "not a count"), ("1 --all", "for the list")):
        run = kernel.run(f"%gpu runs {line}", check=False)
        assert words in run.stderr and run.stderr.count("\n") == 1


def test_each_state_is_recorded_and_the_user_s_text_stays_text(start, nvml, database):
    kernel = start(MARKUP.replace("/", ""))
    body = f"text = {MARKUP!r}\ndef fail(): raise ValueError(text)\n"
    kernel.run(f"%%gpu\n{body}time.sleep(0.4)\nfail()", check=False)
    for command in ("%gpu runs", "%gpu runs 1"):
        (shown,) = kernel.run(command).displays
        assert "<img src=x" not in shown["text/html"] and "&lt;img src=x" in shown["text/html"]
    assert f"ValueError: {MARKUP}\nOn line 5: fail()" in shown["text/plain"]
    assert "<code>" not in shown["text/html"]

    run = kernel.start(f"%%gpu --max-temp 80\n{FOREVER}")
    wait_for_state(database, "running")
    nvml.set(temperature_c=91)
    paused = wait_for_state(database, "paused")
    other = start("other.ipynb")
    assert all("As read on" in other.run(f"%gpu runs {which}").text for which in ("", "last"))
    assert "91 °C" in paused.pause and paused.started < paused.since <= paused.seen
    kernel.interrupt()
    kernel.finish(run)
    wait_for_state(database, "interrupted")

    kernel.run("time.sleep(0.4); raise RuntimeError('CUDA out of memory')", check=False)
    assert "1 OOM" in kernel.run("%gpu runs last").text
    assert "As read on" not in kernel.run("%gpu runs").text
    assert "1 OOM" in kernel.run("time.sleep(0.4)\n%gpu runs last").text  # and not this cell


def test_a_killed_kernel_is_told_of_once_in_its_own_notebook(start, nvml, database, tmp_path):
    nvml.set(used_mib=15000, temperature_c=88)
    kernel = start()
    kernel.start(FOREVER)
    wait_until(lambda: wait_for_state(database, "running").cards)
    os.kill(kernel.pid, signal.SIGKILL)
    wait_for_state(database, "died")
    assert start("other.ipynb", load=False).run("%load_ext jupyter_gpu").text == ""
    kernel = start(load=False)
    text = kernel.run("%load_ext jupyter_gpu").text
    assert "Cell [3] died with its kernel. It was last seen on" in text and FOREVER in text
    assert re.search(r"host RAM [\d.]+ .*GPU 0 14.6 / 15.0 GiB, 0% busy, 88 °C", text)
    assert "show no cause" in text and "Likely" not in text
    assert kernel.run("%reload_ext jupyter_gpu").text == ""

    # A config file loads the extension before there is a cell to say it in.
    kernel.run(HASTE)
    nvml.fail(fake_nvml.GPU_IS_LOST, gpu=0)
    kernel.start(FOREVER)
    wait_until(lambda: wait_for_state(database, "running").cards)
    os.kill(kernel.pid, signal.SIGKILL)
    (tmp_path / "profile_default").mkdir()
    config = "c.InteractiveShellApp.extensions = ['jupyter_gpu']"
    (tmp_path / "profile_default/ipython_config.py").write_text(config)
    kernel = start(load=False, IPYTHONDIR=str(tmp_path))
    assert "Likely cause: GPU 0 had stopped answering" in kernel.run("pass").text
    assert kernel.run("pass").text == ""


def test_a_cell_that_crashes_at_once_is_named_and_the_one_before_it_finished(start, database):
    kernel = start()
    kernel.run("import ctypes, os")
    # A lock on the record keeps the first cell's end from being written before the crash.
    first = kernel.start("while not os.path.exists('gate'): time.sleep(0.02)\ntime.sleep(3)")
    wait_for_state(database, "running")
    with database.writing():
        Path(kernel.manager.connection_file).with_name("gate").touch()
        kernel.finish(first)
        kernel.start("ctypes.PyDLL(None).kill(os.getpid(), 9)")
        wait_until(lambda: not kernel.manager.is_alive(), "the kernel to die")
    left = [database.path.with_name("pending-1"), *database.path.parent.glob("pending-1/*")]
    assert [stat.S_IMODE(path.stat().st_mode) for path in left] == [0o700, 0o600, 0o600]

    kernel = start(load=False)
    text = kernel.run("%load_ext jupyter_gpu").text
    assert re.search(r"Cell \[5\] died with its kernel.*as it began.\nctypes.PyDLL", text)
    assert "before any reading" in text and "curves" not in text
    assert [(run.cell, run.state) for run in store.latest(database)] == [
        (5, "died"),
        (4, "finished"),
    ]
    assert "peak memory" in kernel.run("%gpu runs 1").text
    assert "as it began" in kernel.run("%gpu runs 2").text
    assert kernel.run("%reload_ext jupyter_gpu").text == ""
    wait_until(lambda: not any(left[0].iterdir()), "the files of ended cells to go")


@pytest.mark.parametrize("on_colab", [False, True], ids=["restarted", "colab"])
def test_a_kernel_without_a_notebook_s_name_is_told_too(start, database, on_colab):
    env = {"JPY_SESSION_NAME": "", **({"COLAB_RELEASE_TAG": "1"} if on_colab else {})}
    kernel = start(**env)
    kernel.start(FOREVER)
    wait_for_state(database, "running")
    os.kill(kernel.pid, signal.SIGKILL)
    if on_colab:
        kernel = start(load=False, **env)
    else:
        kernel.manager.restart_kernel(now=True)
        kernel.client.wait_for_ready(timeout=60)
    assert "Cell [3] died" in kernel.run("%load_ext jupyter_gpu").text


def test_a_kernel_that_is_shut_down_in_mid_cell_has_not_died(start, database):
    kernel = start()
    kernel.start(FOREVER)
    wait_for_state(database, "running")
    kernel.manager.restart_kernel()
    assert [run.state for run in store.latest(database)] == ["interrupted"]


def test_a_disk_that_refuses_breaks_no_cell_and_the_run_is_written_later(start, database, tmp_path):
    kernel = start()
    kernel.run("%config JupyterGPU.record_runs = False")
    kernel.run("time.sleep(0.4)")
    assert "Recording is off" in kernel.run("%gpu runs").text and not database.path.exists()
    kernel.run("%config JupyterGPU.record_runs = True")

    # No file of this process may grow, as on a full disk. IPython's history would complain too.
    kernel.run(
        "import resource\nget_ipython().history_manager.db_cache_size = 1000\n"
        "time.sleep(0.1); resource.setrlimit(resource.RLIMIT_FSIZE, (0, -1))"
    )
    assert kernel.run("time.sleep(0.4); 42").text == "42"
    assert "cannot be written" in kernel.run("%gpu runs").text
    kernel.run("resource.setrlimit(resource.RLIMIT_FSIZE, (-1, -1))")
    text = kernel.run("%gpu runs").text
    assert "time.sleep(0.4); 42" in text and "cannot be written" not in text

    (tmp_path / "a file").touch()  # in which no folder can be made, not even by root
    kernel.run(f"%env JUPYTER_DATA_DIR={tmp_path}/a file")
    assert kernel.run("time.sleep(0.4); 42").text == "42"
    assert "Not a directory" in kernel.run("%gpu runs").text
