"""Real kernels under a real limit on RAM: the rescue, and the explanation where there is none."""

import re

import pytest

from tests.support.kernel import Kernel, wait_until
from tests.support.limit import ram_limit

pytestmark = pytest.mark.kernel

MODEL = """
import signal, subprocess, sys, time, torch
model = torch.nn.Linear(64, 64)
weights = model.weight.detach().clone()
def leak(kept):
    model(torch.ones(2, 64)).sum().backward()
    kept.append(torch.ones(2**21))
"""


@pytest.fixture(scope="module")
def limited(tmp_path_factory):
    """A kernel with a model, and 1 GiB for what it takes from then on."""
    with ram_limit(2**30) as limit:
        kernel = Kernel(tmp_path_factory.mktemp("kernel"), {"CUDA_VISIBLE_DEVICES": ""})
        try:
            kernel.run(MODEL + "import jupyter_gpu.fitting; leak([])")
            limit.add(kernel.pid)
            kernel.run("%load_ext jupyter_gpu")
            yield kernel
        finally:
            kernel.close()
        assert limit.kills == 0


@pytest.fixture
def kernel(limited):
    yield limited
    limited.run("outputs = None\n%gpu free")
    assert limited.value("torch.equal(weights, model.weight)")


@pytest.mark.parametrize(
    ("cell", "grew"),
    [
        ("outputs = []\nwhile True: leak(outputs)", r"outputs by about [6-9]\d\d MiB\."),
        (
            "def train():\n    seen = []\n    while True: seen.append(b'x' * 2**25)\ntrain()",
            r"seen in train\(\) by about [6-9]\d\d MiB\.",
        ),
        (
            "grow = 'import time\\nx = []\\nwhile 1: x.append(b\"x\" * 2**23); time.sleep(0.01)'\n"
            "subprocess.run([sys.executable, '-c', grow])",
            r"the processes that it started, such as DataLoader workers, by [6-9]\d\d MiB\.",
        ),
    ],
    ids=["tensors", "holding_the_gil", "child"],
)
def test_a_cell_is_stopped_before_it_is_killed_and_told_what_grew(kernel, cell, grew):
    run = kernel.run(f"%%fitbatch\n{cell}", check=False)
    assert run.reply["ename"] == "MemoryError"
    assert re.search(f"1.0 GiB of RAM left.*What grew: {grew}", run.reply["evalue"])
    assert "ram_guard" not in run.traceback


def test_a_cell_that_is_run_again_over_its_last_results_is_stopped_again(kernel):
    cell = "%%fitbatch\noutputs = []\nwhile True: outputs.append(b'x' * 2**25)"
    for _ in range(2):
        assert "What grew: outputs by" in kernel.run(cell, check=False).reply["evalue"]
    assert re.search(r"gave [6-9]\d\d MiB of RAM back", kernel.run("%gpu free outputs").text)


def test_a_loop_that_skips_every_error_is_stopped_all_the_same(kernel):
    cell = """%%fitbatch
outputs, skipped = [], []
while True:
    try: leak(outputs); time.sleep(0.01)
    except Exception as error: skipped.append(type(error).__name__)
"""
    run = kernel.run(cell, check=False)
    assert run.reply["ename"] == "MemoryError" and "What grew: outputs" in run.reply["evalue"]
    assert "try: leak(outputs)" in run.traceback
    assert not re.search("ForcedStop|wrapping|fitbatch.py|interactiveshell", run.traceback)
    assert kernel.value("skipped") == ["MemoryError"]


@pytest.mark.parametrize("size", [2**25, 2**16], ids=["mapped", "in_the_heap"])
def test_a_cell_that_catches_the_error_and_frees_memory_goes_on(kernel, size):
    """glibc unmaps a large block at once. It keeps small ones while a later one is in use."""
    cell = f"""%%fitbatch
outputs, caught = [], 0
def fill():  # all of the loop lies within the `try`, since the stop may land on its jump back
    while True: outputs.extend(b'x' * {size} for _ in range({2**25 // size})); time.sleep(0.01)
while caught < 3:
    try: fill()
    except MemoryError: outputs[:] = outputs[-1:]; caught += 1
"""
    assert kernel.run(cell).ok


def test_memory_that_a_cell_has_freed_is_not_held_against_it(kernel):
    cell = """%%fitbatch
outputs = [b'x' * 2**16 for _ in range(600 * 16)][::32]  # the gaps are too small for what follows
for _ in range(20): outputs.append(b'x' * 2**25); time.sleep(0.03)
"""
    assert kernel.run(cell).ok


def test_code_that_holds_interrupts_back_holds_the_stop_back(kernel):
    cell = """%%fitbatch
outputs, held, is_whole = [], [], False
before = signal.signal(signal.SIGINT, lambda *_: held.append(1))
while not held: leak(outputs); time.sleep(0.01)
time.sleep(0.2)
is_whole = True
signal.signal(signal.SIGINT, before)
signal.raise_signal(signal.SIGINT)
"""
    assert kernel.run(cell, check=False).reply["ename"] == "MemoryError"
    assert kernel.value("(is_whole, held)") == (True, [1])


def test_what_paging_may_take_and_a_full_page_cache_stop_nothing(kernel, tmp_path):
    cell = f"""%%fitbatch
from jupyter_gpu.ram import RamMeter
outputs, meter = [], RamMeter()
while meter.read().room > 400 * 2**20: leak(outputs)
with open({str(tmp_path / "data")!r}, "w+b") as file:
    file.truncate(600 * 2**20)  # sparse, so it fills the cache and not the disk
    for _ in range(2):
        file.seek(0)
        while file.read(2**22): pass
time.sleep(0.3)
"""
    assert kernel.run(cell).text == ""
    (tmp_path / "data").unlink()


def test_the_engine_keeps_to_a_batch_jobs_limit(kernel):
    """Such a limit is on a group below the top, unlike a container's."""
    kernel.run("from jupyter_gpu.fitting.utils import host\nfrom jupyter_gpu import ram")
    assert kernel.value("(host.has_room(2**27), host.has_room(2**30))") == (True, False)
    assert 2**29 < kernel.value("ram.available()") <= 2**30


def test_the_notes_and_the_report_are_on_record_with_the_error(kernel):
    kernel.run(
        "%%fitbatch --micro-batch 1\noutputs = []\nleak(outputs); time.sleep(3)\n"
        "while True: outputs.append(torch.ones(2**23))",
        check=False,
    )
    report = kernel.run("%fitbatch").text.splitlines()[0]
    text = kernel.run("%gpu runs last").text
    assert "MemoryError: the cell was stopped" in text and "On line 4: while True" in text
    assert "%%fitbatch: A batch of 2 runs as 2 micro-batches" in text and report in text


def test_an_interrupt_stays_one_and_the_guard_can_be_turned_off(kernel):
    run = kernel.run("%%fitbatch\nsignal.raise_signal(signal.SIGINT)", check=False)
    assert run.reply["ename"] == "KeyboardInterrupt"
    is_plain = "signal.getsignal(signal.SIGINT) is signal.default_int_handler"
    assert kernel.run(f"%%fitbatch\n{is_plain}").result == "False"
    assert (
        kernel.run(f"%%time\nget_ipython().run_cell_magic('fitbatch', '', '0')\n{is_plain}").result
        == "True"
    )
    kernel.run("%config JupyterGPU.ram_guard = False")
    assert kernel.run(f"%%fitbatch\n{is_plain}").result == "True"
    kernel.run("%config JupyterGPU.ram_guard = True")


def test_a_plain_cell_is_warned_and_killed_and_the_next_kernel_says_why(
    start_kernel, nvml, tmp_path
):
    env = nvml.env | {"JUPYTER_DATA_DIR": str(tmp_path), "JPY_SESSION_NAME": "/w/a.ipynb"}
    kernel = start_kernel(env, load=False)
    with ram_limit(2**29) as limit:
        limit.add(kernel.pid)
        try:
            kernel.run("%load_ext jupyter_gpu\nimport time")
            run = kernel.run("%%gpu\ndata = b'x' * (300 << 20); time.sleep(2.2); del data")
            assert "RAM is running low" in str(run.of("update_display_data"))
            assert re.search(r"Host RAM ran low, with 3\d\d / 512 MiB in use", run.text)
            kernel.start("data = []\nwhile True: data.append(b'x' * 2**22); time.sleep(0.02)")
            wait_until(lambda: not kernel.manager.is_alive(), "the kernel to be killed")
        finally:
            kernel.manager.shutdown_kernel(now=True, restart=True)
        assert limit.kills == 1
    text = start_kernel(env, load=False).run("%load_ext jupyter_gpu").text
    assert "Cell [3] died" in text and "Likely cause: the host's RAM ran out" in text
    assert re.search(r"Last readings: host RAM \d+ / 512 MiB", text)
