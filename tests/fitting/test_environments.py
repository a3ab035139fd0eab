"""What differs in another setting: threads, the compiler, forked workers, no POSIX."""

import os
import subprocess
import sys
import threading

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

import jupyter_gpu
from tests.fitting import harness
from tests.fitting.harness import ROUNDING, Job, Net
from tests.fitting.processes import PATIENCE_S, ROOT, in_a_process


class Encoded(Dataset):
    """Runs a model of its own in the worker, as some augmentations do."""

    def __init__(self, job):
        self.x, self.y, self.encoder, self.before = job.x, job.y, Net(), harness.torch_state()

    def __len__(self):
        return 2

    def __getitem__(self, index):
        self.encoder(self.x[:, :2].float())
        return self.x + index, self.y, harness.changes(self.before, harness.torch_state())


def with_forked_workers(persistent):
    def train(job, data):
        options = {"multiprocessing_context": "fork", "persistent_workers": persistent}
        loader, patched = DataLoader(data, None, num_workers=1, **options), []
        for _ in range(2):
            for job.x, job.y, changed in loader:
                job.step()
                patched += changed
        return patched

    plain, job = Job(), Job()
    train(plain, Encoded(plain))
    data = Encoded(job)
    with jupyter_gpu.fitbatch(micro_batch=8) as fit:
        patched = train(job, data)
    return job.distance(plain), patched, fit.report


@pytest.mark.parametrize("persistent", [False, True])
def test_forked_workers_only_load_data(persistent):
    distance, patched, report = in_a_process(with_forked_workers, persistent)
    assert distance < ROUNDING
    assert not patched
    assert [(size.micro_batch, size.calls) for size in report.sizes] == [(8, 4)]


@pytest.mark.parametrize("fullgraph", [False, True])
def test_a_compiled_function_in_a_forward_stays_compiled(fullgraph):
    runs = []

    def backend(graph, _):
        return lambda *args: runs.append(1) or graph(*args)

    torch.compiler.reset()
    compiled = torch.compile(lambda x: x.cos(), backend=backend, fullgraph=fullgraph)

    class Compiling(harness.Net):
        def forward(self, x):
            return super().forward(compiled(x))

    with jupyter_gpu.fitbatch(micro_batch=8):
        job = Job(Compiling).run()
    runs.clear()
    assert job.distance(Job(Compiling).run()) < ROUNDING
    assert len(runs) == 3


def test_a_model_on_another_thread_gets_its_own_gradient():
    job, other = Job(), Job()
    with jupyter_gpu.fitbatch(micro_batch=8) as fit:
        job.step(before_backward=lambda: run_in_a_thread(other.step))
    assert other.distance(Job().run(1)) < ROUNDING
    assert job.distance(Job().run(1)) < ROUNDING
    assert [size.calls for size in fit.report.sizes] == [1]


def run_in_a_thread(function):
    thread = threading.Thread(target=function)
    thread.start()
    thread.join()


# What depends on the system is imported first: torch and psutil have other code for Windows.
WITHOUT_POSIX = """
import os, signal, sys
import IPython, filelock, numpy, psutil, torch, torch._dynamo

del os.fork, os.register_at_fork
for name in ("SIGALRM", "SIGUSR1", "SIGUSR2", "SIGKILL", "SIGHUP", "alarm", "setitimer"):
    delattr(signal, name)
sys.modules.update(resource=None, fcntl=None)

from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
shell.run_cell("%load_ext jupyter_gpu\\nfrom tests.fitting.harness import *").raise_error()
cell = shell.run_cell("%%fitbatch --max-memory 600KB\\njob = Job().run()")
cell.raise_error()
shell.run_cell('''
with jupyter_gpu.fitbatch(micro_batch=8):
    other = Job().run()
print(max(each.distance(Job().run()) for each in (job, other)))
''').raise_error()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="every other test shows it here")
def test_it_imports_and_runs_without_fork_resource_or_posix_signals(tmp_path):
    run = subprocess.run(
        [sys.executable, "-c", WITHOUT_POSIX],
        cwd=ROOT,
        env=os.environ | {"IPYTHONDIR": str(tmp_path), "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=PATIENCE_S,
    )
    assert run.returncode == 0, run.stdout + run.stderr
    assert "does not fit" in run.stderr
    assert float(run.stdout.split()[-1]) < ROUNDING
