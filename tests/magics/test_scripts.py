"""Scripts that a cell starts, and `python -m jupyter_gpu`."""

import os
import subprocess
import sys
from importlib.metadata import files
from pathlib import Path

import pytest

from tests.test_examples import TORCHRUN

pytestmark = pytest.mark.kernel

ROOT = Path(__file__).parents[2]
# Not beside `sys.executable`, whose environment may borrow its packages from another.
BIN = next(x for x in files("accelerate") if x.name == "accelerate").locate().resolve().parent
TRAIN = f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
from tests.fitting.harness import *
capped = allocator()
job = Job()
with room(capped, 1_500_000):
    job.run()
print("arguments", sys.argv[1:], "loss", round(job.losses[-1], 6), flush=True)
"""


@pytest.fixture
def train(tmp_path):
    (path := tmp_path / "train.py").write_text(TRAIN)
    return path


def python(*arguments, **env):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, env=os.environ | env)


@pytest.fixture(scope="module")
def plain_loss(tmp_path_factory):
    (path := tmp_path_factory.mktemp("plain") / "train.py").write_text(
        TRAIN.replace("1_5", "1_000_")
    )
    return python(path).stdout.split("loss")[1].strip()


def test_a_script_gets_through_and_the_cell_learns_of_it(kernel, train, plain_loss):
    assert "OutOfMemoryError" in kernel.run(f"!{sys.executable} {train}").text
    text = kernel.run(f"%%fitbatch\n!{sys.executable} {train} --epochs 3").text
    assert f"arguments ['--epochs', '3'] loss {plain_loss}" in text
    assert text.count("does not fit in memory, so it runs as") == 1
    assert "3 steps, 1 out-of-memory error. Result: exact" in kernel.run("%fitbatch").text
    kernel.run("import gc, os\nfrom jupyter_gpu.monitor.history import History")
    marks = "[m.kind for h in gc.get_objects() if type(h) is History for m in h.marks()]"
    assert kernel.value(marks).count("oom") == 1
    assert (
        kernel.value("[x for x in os.environ.values() if 'children' in x or 'micro_b' in x]") == []
    )


@pytest.mark.parametrize("launcher", ["torchrun.py --nproc-per-node 2", "accelerate launch --cpu"])
def test_a_launchers_processes_get_the_cells_options(kernel, train, plain_loss, launcher):
    train.with_name("torchrun.py").write_text(TORCHRUN)
    start = f"{sys.executable} {train.parent}" if "torchrun" in launcher else BIN
    kernel.run("%fitbatch on --micro-batch 4 --max-memory 90%")
    text = kernel.run(f"!{start}/{launcher} {train}").text
    assert text.count(f"loss {plain_loss}") == 1 + ("torchrun" in launcher)
    assert text.count("runs as 8 micro-batches of 4, as asked") == 1
    assert "batch 32 as 8 × 4" in kernel.run("%fitbatch").text


def test_a_script_that_is_refused_says_why_and_fails(kernel, train):
    train.write_text(TRAIN.replace("1_500_000)", "100), full_host()"))
    text = kernel.run(f"%%fitbatch\n!{sys.executable} {train}; echo status $?").text
    assert "%%fitbatch cannot go on" in text and "status 1" in text
    assert "Result: refused" in kernel.run("%fitbatch").text


def test_a_child_without_torch_runs_as_before_with_its_own_sitecustomize(kernel, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('my own site')")
    (tmp_path / "look.py").write_text(
        "import sys, sitecustomize as own\n"
        "print(own.__file__, sys.path, {'torch', 'numpy'} & {*sys.modules})"
    )
    kernel.run(f"%env PYTHONPATH={tmp_path}")
    line = f"!{sys.executable} {tmp_path}/look.py"
    plain = kernel.run(line).stdout
    assert "my own site" in plain and kernel.run(f"%%fitbatch\n{line}").stdout == plain


def test_a_child_that_lacks_the_package_runs_as_before_and_the_cell_is_told(kernel, tmp_path):
    python("-m", "venv", "--without-pip", tmp_path / "bare")
    kernel.run("%env PYTHONPATH=")
    run = kernel.run(f"%%fitbatch\n!{tmp_path}/bare/bin/python -c 'print(6 * 7)'")
    assert run.stdout.strip() == "42" and "No Python process" in run.text


@pytest.mark.parametrize(
    ("cell", "is_told"),
    [
        (f"!PYTHONPATH=. {sys.executable} -c pass", True),
        (f"%%bash\ncd . && PYTHONPATH=$PYTHONPATH:. {sys.executable} -c pass", False),
        (f"!{sys.executable} --version", False),
        ("!echo pip install python x", False),
    ],
)
def test_a_cell_is_told_where_its_python_was_out_of_reach(kernel, cell, is_told):
    kernel.run("%fitbatch on")
    assert ("No Python process" in kernel.run(cell).text) == is_told


def test_the_command_protects_a_script_and_what_that_starts(train, plain_loss, tmp_path):
    ended = python("-m", "jupyter_gpu", train, "--exact", "x")
    assert f"arguments ['--exact', 'x'] loss {plain_loss}" in ended.stdout and not ended.returncode
    assert ended.stderr.count("%%fitbatch: A batch of 32") == 1
    (tmp_path / "outer.py").write_text(
        f"import subprocess, sys\nsys.exit(3 + subprocess.call([sys.executable, {str(train)!r}]))"
    )
    ended = python("-m", "jupyter_gpu", "--micro-batch", 4, "-m", "outer", PYTHONPATH=str(tmp_path))
    assert ended.returncode == 3 and "8 micro-batches of 4" in ended.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [(["absent.py"], "no file 'absent.py'"), (["--max-memory", "lots", "x.py"], "lots")],
)
def test_the_command_names_a_mistake(arguments, words):
    ended = python("-m", "jupyter_gpu", *arguments)
    assert ended.returncode == 2 and words in ended.stderr and "Traceback" not in ended.stderr


def test_a_child_that_lacks_what_the_package_needs_runs_as_before(kernel, tmp_path):
    (script := tmp_path / "own.py").write_text(
        "import sys, torch\nsys.modules['psutil'] = None\nprint(torch.nn.Linear(1, 2))"
    )
    text = kernel.run(f"%%fitbatch\n!{sys.executable} {script}").text
    assert "Linear(in_features=1" in text and "runs unprotected" in text


def test_the_command_in_a_cell_adds_its_options_whatever_the_path(kernel, train):
    line = f"!PYTHONPATH=. {sys.executable} -m jupyter_gpu --micro-batch 4 {train}"
    assert "8 micro-batches of 4, as asked" in kernel.run(f"%%fitbatch\n{line}").text
    assert "batch 32 as 8 × 4" in kernel.run("%fitbatch").text
