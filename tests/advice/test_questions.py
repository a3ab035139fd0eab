"""Each question, asked in a real kernel."""

from __future__ import annotations

import csv
import json
import re
import subprocess
import time
from datetime import datetime

import pytest

from tests.support.kernel import ROOT, wait_until

pytestmark = pytest.mark.kernel

CAPPED = f"""
import sys, torch
sys.path.insert(0, {str(ROOT)!r})
from tests.support.capped import CappedCpu
allocator = CappedCpu()
"""
MODEL = """
import time, torch
torch.set_num_threads(1)
model, xb = torch.nn.Linear(256, 256), torch.randn(24, 256)
def batches(delay):
    class Data(torch.utils.data.IterableDataset):
        def __iter__(self):
            end = time.time() + seconds
            while time.time() < end:
                if delay:  # even sleep(0) gives up the core, for long on a busy machine
                    time.sleep(delay)
                yield xb
    return torch.utils.data.DataLoader(Data(), batch_size=None)
seconds = 5.5
deep = torch.nn.Sequential(*[model] * 300)
"""
SOONER = "from jupyter_gpu.advice import verdicts; verdicts.SHORTEST_S = 2\n"


def pid_of(kernel):
    return kernel.value("__import__('os').getpid()")


def on_card(pid, mib):
    return {"pid": pid, "type": "C", "used_mib": mib}


def assert_refused(kernel, code, *parts):
    run = kernel.run(code, check=False)
    assert not run.ok
    assert len(run.text.strip().splitlines()) == 1, run.text
    assert not run.traceback
    assert all(part in run.stderr for part in parts), run.stderr


def test_why_is_my_gpu_slow(kernel, nvml):
    kernel.run(MODEL)
    loop = "%%gpu --view text --interval 0.2\nfor x in batches({}): deep(x)"
    nvml.set(utilization_percent=0, processes=[on_card(pid_of(kernel), 1000)])
    assert "not used" not in kernel.run("%%gpu --view text\ndeep(xb);").text
    assert "not used: its utilization averaged 0%. Is the model" in kernel.run(loop.format(0)).text

    kernel.run(SOONER + "seconds = 3")
    nvml.set(utilization_percent=70)
    last = kernel.run(loop.format(0.3)).text.splitlines()[-1]
    share = re.match(r"The GPU, at 70%, waited for data: (\d+)% of the time", last)
    assert int(share[1]) > 50

    nvml.set(utilization_percent=25)
    last = kernel.run(loop.format(0)).text.splitlines()[-1]
    assert "its 25% come from other work. Is the model on the CPU?" in last


def test_heat_a_leak_and_a_neighbour(start_kernel, nvml, tmp_path):
    kernel, neighbour = start_kernel(nvml.env), start_kernel({"JPY_SESSION_NAME": "theirs.ipynb"})
    kernel.run(SOONER)
    cell = "%%gpu --view text --interval 0.2\nimport time; time.sleep(3.5)"
    ours = on_card(pid_of(kernel), 1000)
    nvml.set(utilization_percent=99, temperature_c=88, processes=[ours])
    nvml.set(clock_event_reasons=["sw_thermal_slowdown"])
    done = tmp_path / "done"
    run = kernel.start(f"{cell}; open({str(done)!r}, 'w').close()")
    began = time.monotonic()
    while not done.exists():
        nvml.set(used_mib=1000 + round(200 * (time.monotonic() - began)))
        time.sleep(0.05)
    last = kernel.finish(run).text.splitlines()[-1]
    assert "throttled by heat for 100% of the time, at up to 88 °C" in last
    assert "Memory grew steadily" in last

    nvml.set(clock_event_reasons=[], processes=[ours, on_card(pid_of(neighbour), 8192)])
    assert "shared GPU 0: theirs.ipynb held 8.0 GiB" in kernel.run(cell).text


def test_would_64_fit(kernel):
    kernel.run(MODEL + "opt = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)")
    run = kernel.run("%gpu scale model(**{'input': xb})")
    assert "weights 257 KiB, gradients 257 KiB, optimizer state 257 KiB (SGD)" in run.text
    assert "Memory grows linearly" in run.text
    assert re.search(r"Largest batch that fits GPU 0 \(Tesla T4, .* available\): [\d,]+", run.text)
    assert re.search(r"^24 \(yours\) +[\d.]+ .iB +[\d,]+", run.text, re.MULTILINE)
    assert '<img src="data:image/svg+xml' in run.displays[0]["text/html"]
    assert "speed on cpu at batch 4" in str(run.of("update_display_data"))

    for line in ("--inference model(xb)", "model(xb) --INFERENCE"):
        assert "needs 257 KiB fixed and 2.0 KiB per sample" in kernel.run(f"%gpu scale {line}").text
    assert_refused(kernel, "%gpu scale", "model(xb)")
    assert_refused(kernel, "%gpu scale --fast model(xb)", "'--fast'", "--inference")
    assert_refused(kernel, "%gpu scale model(nothing)", "'nothing'")


def test_which_cell_did_that(kernel, nvml, tmp_path):
    nvml.set(used_mib=1024, utilization_percent=60, power_w=360)
    kernel.run("import os, time, jupyter_gpu; time.sleep(1.2)")
    flag = tmp_path / "done"
    run = kernel.start(f"# train\nwhile not os.path.exists({str(flag)!r}): time.sleep(0.02)")
    nvml.record()
    for used in (1024, 5120):
        nvml.set(used_mib=used)
        seen = str(nvml.calls()).count("UtilizationRates")
        wait_until(lambda n=seen: str(nvml.calls()).count("UtilizationRates") >= n + 2)
    nvml.set(used_mib=3072)
    flag.touch()
    kernel.finish(run)
    kernel.run("raise RuntimeError('CUDA out of memory')", check=False)
    kernel.run("%%capture\nnested = 1")
    kernel.run("")

    rows = [re.split(r"\s{2,}", row.strip()) for row in kernel.run("%gpu cells").text.splitlines()]
    assert [row[0] for row in rows[1:-1]] == ["2", "3", "4", "5"]
    _, code, seconds, peak, kept, utilization, energy, ooms = rows[2]
    assert code.startswith("while not")
    assert (peak, kept, utilization, ooms) == ("≥ 5.0 GiB*", "+2.0 GiB*", "60%", "0")
    assert float(energy.split()[0]) == pytest.approx(float(seconds.split()[0]) / 10, rel=0.2)
    assert rows[3][-3:] == ["–", "–", "1"]

    kernel.run(f"%gpu export '{tmp_path}/my run.CSV'\n%gpu export {tmp_path}/run.json")
    samples = json.loads((tmp_path / "run.json").read_text())
    with open(tmp_path / "my run.CSV", newline="") as file:
        table = list(csv.DictReader(file))
    assert list(table[0]) == list(samples[0]) == kernel.value("list(jupyter_gpu.history())")
    assert list(samples[0]) == [
        *("time", "elapsed", "cell", "gpu", "name", "uuid", "memory_used", "memory_total"),
        *("kernel_tensors", "kernel_cache", "utilization", "temperature", "power", "host_cpu"),
        *("host_memory_used", "samples"),
    ]
    times = [datetime.fromisoformat(row["time"]).timestamp() for row in table]
    elapsed = [float(row["elapsed"]) for row in table]
    assert elapsed == pytest.approx([each - times[0] for each in times], abs=0.002)
    assert {s["cell"] for s in samples if s["memory_used"] == 5 * 2**30} == {3}
    assert (table[0]["kernel_tensors"], samples[0]["kernel_tensors"]) == ("", None)
    assert kernel.value("int(jupyter_gpu.history().memory_used.max())") == 5 * 2**30

    (tmp_path / "notes.ipynb").write_text("mine")
    assert_refused(kernel, f"%gpu export {tmp_path}/notes.ipynb", "notes.ipynb", ".csv or .json")
    assert (tmp_path / "notes.ipynb").read_text() == "mine"
    assert_refused(kernel, f"%gpu export {tmp_path}/no/run.csv", "cannot write", "no/run.csv")
    assert_refused(kernel, "%gpu export", ".csv or .json")


def test_a_driver_that_hangs_holds_no_cell_up(kernel, nvml):
    kernel.run("import time; time.sleep(0.1)")
    nvml.hang()
    for _ in range(3):
        assert kernel.run("time.sleep(0.1); 7").result == "7"
    nvml.hang(False)
    assert kernel.run("%gpu cells").text.count("time.sleep(0.1); 7") == 3


def test_who_holds_my_memory(start_kernel, nvml):
    kernel = start_kernel(nvml.env | {"JPY_SESSION_NAME": "/home/me/mine.ipynb"})
    other = start_kernel({"JPY_SESSION_NAME": "<img src=x>.ipynb"}, load=False)
    held = [on_card(pid_of(kernel), 512), on_card(pid_of(other), 4096), on_card(2**31 - 1, 100)]
    nvml.set(processes=held)
    run = kernel.run("%gpu ps")
    assert re.search(r"4.0 GiB .* <img src=x>.ipynb\n.*512 MiB .* mine.ipynb \(this", run.text)
    assert re.search(r"2147483647 +100 MiB +–\n", run.text)
    assert "<img" not in run.displays[0]["text/html"]
    nvml.set(processes=[])
    assert "lists no process" in kernel.run("%gpu ps").text

    assert "No variable" in kernel.run("%gpu vars").text
    assert not kernel.value("'torch' in __import__('sys').modules")
    kernel.run(MODEL + "runs = {'best': [torch.zeros(2**20)]}; view = runs['best'][0][:5]")
    kernel.run("torch.zeros(2**19)")
    text = kernel.run("%gpu vars").text
    assert re.search(r"runs +dict of 1 +cpu +4.0 MiB\n\(output cache\) +cpu +2.0 MiB", text)
    assert re.search(r"view +float32 \[5\] view +cpu +0 B +4.0 MiB with runs", text)
    assert "Variables hold 6.3 MiB on cpu" in text
    assert_refused(kernel, "%gpu vars all", "'all'")


def test_must_i_restart_after_an_oom(kernel):
    kernel.run(CAPPED + "allocator.cap(allocator.live() + 30 * 2**20); start = allocator.live()")
    kernel.run("model = torch.zeros(2**18); alias = model; _9 = 'mine'")
    kernel.run("torch.zeros(2**20)")
    kernel.run(
        "def step():\n"
        "    activations = torch.zeros(2**22)\n"
        "    try:\n"
        "        (lambda: activations * 2)()\n"
        "    except RuntimeError as error:\n"
        "        raise ValueError from error"
    )
    assert "OutOfMemoryError" in kernel.run("step()", check=False).traceback
    assert kernel.value("allocator.live() - start") == 21 * 2**20
    assert re.search(r"\(last traceback\) +cpu +16.0 MiB", kernel.run("%gpu vars").text)

    assert_refused(kernel, "%gpu free model modle", "'modle' is not a variable")
    assert_refused(kernel, "%gpu free Out", "'Out' is not a variable")
    assert kernel.value("allocator.live() - start") == 21 * 2**20

    text = kernel.run("%gpu free").text
    assert "Freed 20.0 MiB on cpu; 1.0 MiB is still held" in text
    assert re.search(r"model +float32 \[262144\] +cpu +1.0 MiB", text)
    assert kernel.value("(allocator.live() - start, _9)") == (2**20, "mine")

    assert re.search(r"Nothing came back.*alias", kernel.run("%gpu free model").text, re.DOTALL)
    assert "Freed 1.0 MiB" in kernel.run("%gpu free alias").text
    kernel.run("6 * 7")
    assert kernel.value("(_, allocator.live() - start)") == (42, 0)


def test_each_notebook_gets_its_own_card(start_kernel, nvml, tmp_path):
    nvml.load("t4", copies=3)
    nvml.set(0, used_mib=0, display_active=True)
    uuids = [gpu["uuid"] for gpu in nvml.gpus]
    first, second = (start_kernel(nvml.env | {"TMPDIR": str(tmp_path)}) for _ in range(2))
    visible = "__import__('os').environ['CUDA_VISIBLE_DEVICES']"
    for kernel, run in [(kernel, kernel.start("%gpu use AUTO")) for kernel in (first, second)]:
        assert "as `cuda:0` (Tesla T4" in kernel.finish(run).text
    assert {first.value(visible), second.value(visible)} == set(uuids[1:])

    assert "drives a display" in first.run("%gpu use 2, 0").text
    assert first.value(visible) == f"{uuids[2]},{uuids[0]}"
    for line, parts in {
        "7": ("no GPU 7", "0, 1, 2"),
        "best": ("'best'", "auto"),
        "1,1": ("'1,1'", "twice"),
        "auto -n 0": ("'0'",),
        "auto -n 4": ("4 GPUs", "-n 3"),
        "1 -n 2": ("only with auto",),
        "": ("auto",),
    }.items():
        assert_refused(first, f"%gpu use {line}", *parts)
    assert first.value(visible) == f"{uuids[2]},{uuids[0]}"


def test_it_is_too_late_to_choose_once_cuda_has_started(start_kernel, nvml, tmp_path):
    source = (
        "static int ready; int cuInit(int flags) { ready = 1; return 0; }"
        "int cuDeviceGetCount(int *count) { return ready ? 0 : 3; }"
    )
    build = ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "libcuda.so.1"]
    subprocess.run(build, input=source, text=True, check=True)
    nvml.load("t4", copies=2)
    path = f"{tmp_path}:{nvml.env['LD_LIBRARY_PATH']}"
    kernel = start_kernel(nvml.env | {"LD_LIBRARY_PATH": path, "TMPDIR": str(tmp_path)})
    kernel.run("%gpu use 1")
    kernel.run("import ctypes, os; ctypes.CDLL('libcuda.so.1').cuInit(0)")
    assert_refused(kernel, "%gpu use 0", "too late", "Restart")
    assert "earlier choice stands.\nUsing GPU 1" in kernel.run("%gpu use auto").text
    assert kernel.value("os.environ['CUDA_VISIBLE_DEVICES']") == nvml.gpus[1]["uuid"]


@pytest.mark.parametrize("magic", ["%%gpu", "%%fitbatch"])
def test_can_training_take_a_break(kernel, nvml, tmp_path, magic):
    steps, stop = tmp_path / "steps", tmp_path / "stop"
    steps.touch()
    cell = f"""{magic} --max-temp 80C --view text --interval 0.2
import os, time
while not os.path.exists({str(stop)!r}):
    with open({str(steps)!r}, "a") as file: file.write(".")
    time.sleep(0.005)
"""

    def moves():
        size = steps.stat().st_size
        time.sleep(0.5)
        return steps.stat().st_size > size

    def start_and_overheat():
        nvml.set(temperature_c=60)
        run = kernel.start(cell)
        wait_until(moves)
        nvml.set(temperature_c=85)
        kernel.read_until(run, lambda run: "GPU 0 is at 85 °C" in run.text)
        wait_until(lambda: not moves())
        return run

    run = start_and_overheat()
    kernel.interrupt()
    assert kernel.finish(run).reply["ename"] == "KeyboardInterrupt"

    run = start_and_overheat()
    nvml.set(temperature_c=76)
    assert not moves()
    nvml.set(temperature_c=75)
    wait_until(moves)
    stop.touch()
    assert kernel.finish(run).ok
    assert "Paused once to cool down from above 80 °C" in run.text

    assert_refused(kernel, f"{magic} --max-temp hot\nran = 1", "'hot'", "80C")
    assert kernel.value("'ran' in globals()") is False


def test_without_a_gpu_every_question_still_gets_an_answer(start_kernel, nvml):
    nvml.load("t4", copies=0)
    kernel = start_kernel(nvml.env)
    kernel.run(MODEL)
    assert "No GPU" in kernel.run("%gpu ps").text
    assert "nothing to choose" in kernel.run("%gpu use auto").text
    assert_refused(kernel, "%gpu use 1", "no GPU 1")
    assert "on 16 GiB" in kernel.run("%gpu scale model(xb)").text
    assert "nothing pauses" in kernel.run("%%gpu --max-temp 80 --view text\npass").text
    assert "only time and OOMs" in kernel.run("%gpu cells").text
    assert kernel.value("bool(__import__('jupyter_gpu').history().gpu.isna().all())")


def test_tab_and_the_manual_know_every_subcommand(kernel):
    names = ["cells", "export", "free", "ps", "runs", "scale", "use", "vars"]
    assert set(names) <= set(kernel.complete("%gpu "))
    assert "scale" in kernel.complete("%gpu sc")
    assert "auto" in kernel.complete("%gpu use a")
    assert "--inference" in kernel.complete("%gpu scale --in")
    assert "--max-temp" in kernel.complete("%%gpu --max")
    kernel.run("my_model = 1")
    assert "my_model" in kernel.complete("%gpu free my_")
    assert "my_model" in kernel.complete("%gpu scale my_")
    manual = kernel.run("%gpu?").reply["payload"][0]["data"]["text/plain"]
    assert all(f"%gpu {name}" in manual for name in names)


def test_lines_as_people_type_them(kernel, nvml, tmp_path):
    path = tmp_path / "Ada's run #2 {x}.csv"
    kernel.run(f"path = {str(path)!r}")
    for line in ("{path}", "$path", "'{path}'  # a comment", "{str(path) + ''}"):
        kernel.run(f"%gpu export {line}")
        path.unlink()
    for name in ("my run.csv", "run 2 b,  final.csv"):
        kernel.run(f"%gpu export {tmp_path}/{name}")
        (tmp_path / name).unlink()
    assert_refused(kernel, "%gpu export a.csv b.csv", "one file at a time")
    for line in ("help", "--help", "-h"):
        assert "%gpu scale [--inference]" in kernel.run(f"%gpu {line}").text
    for line in ("help use", "use --help"):
        assert kernel.run(f"%gpu {line}").text.startswith("%gpu use auto")
    assert "--micro-batch N" in kernel.run("%fitbatch --help").text
    kernel.run(MODEL)
    assert_refused(kernel, "%gpu scale await model(xb)", "await", "model(xb)")


def test_cards_may_be_named_with_spaces_between(start_kernel, nvml):
    kernel = start_kernel(nvml.load("t4", copies=2).env)
    assert re.search("GPU 1 as `cuda:0`.*\n.*GPU 0 as `cuda:1`", kernel.run("%gpu use 1 0").text)
