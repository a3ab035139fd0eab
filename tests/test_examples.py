"""Runs everything in examples/, as a user would."""

import re
import subprocess
import sys

import nbformat
import pytest

from tests.support.kernel import ROOT, isolated_env

EXAMPLES = ROOT / "examples"
NOTEBOOKS = sorted(path.name for path in EXAMPLES.glob("*.ipynb"))
ONE_THREAD = {"OMP_NUM_THREADS": "1"}  # other tests run beside these

# torchrun's store would listen on every interface. It shares one that is open on its port already.
TORCHRUN = """
import socket, sys
from torch.distributed import TCPStore, run

listener = socket.create_server(("127.0.0.1", 0))
host, port = listener.getsockname()
options = {"multi_tenant": True, "use_libuv": False}  # in torch 2.6, libuv takes no open socket
store = TCPStore(host, port, is_master=True, master_listen_fd=listener.detach(), **options)
run.main([f"--master-addr={host}", f"--master-port={port}", *sys.argv[1:]])
"""


def execute(name, folder, env):
    """The notebook's outputs, as plain text. A cell that fails makes nbconvert fail."""
    command = [sys.executable, "-m", "nbconvert", "--to=notebook", "--execute", "--stdout"]
    (folder / name).write_bytes((EXAMPLES / name).read_bytes())
    done = subprocess.run(
        [*command, name],
        cwd=folder,
        env=isolated_env(folder, {**ONE_THREAD, **env}),
        capture_output=True,
        encoding="utf-8",
    )
    assert done.returncode == 0, done.stderr
    cells = nbformat.reads(done.stdout, 4).cells
    text = "\n".join(
        output.get("text") or output.get("data", {}).get("text/plain", "")
        for cell in cells
        for output in cell.get("outputs", [])
    )
    assert "UsageError" not in text and "Traceback" not in text, text
    return text


def test_every_example_has_a_test():
    source = (ROOT / "tests" / "test_examples.py").read_text(encoding="utf-8")
    names = [path.name for path in EXAMPLES.iterdir() if path.suffix in (".ipynb", ".py")]
    assert names and [name for name in names if f'"{name}"' not in source] == []


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_notebook_is_stored_without_outputs(name):
    notebook = nbformat.read(EXAMPLES / name, 4)
    nbformat.validate(notebook)
    assert not any(cell.get("outputs") or cell.get("execution_count") for cell in notebook.cells)


def check_quickstart(text):
    assert re.search(r"batch 32768 as \d+ × (at most )?\d+ \(3 calls\)", text), text
    assert "Result: exact" in text
    assert "Relative difference from the plain gradient" in text


@pytest.mark.long
def test_the_quickstart_splits_on_this_machine(tmp_path):
    check_quickstart(execute("quickstart.ipynb", tmp_path, {}))


def test_the_quickstart_shows_the_card(tmp_path, nvml):
    text = execute("quickstart.ipynb", tmp_path, {**nvml.env, "CUDA_VISIBLE_DEVICES": ""})
    check_quickstart(text)
    assert "Tesla T4" in text


@pytest.mark.parametrize("name", ["gpu_questions.ipynb", "slow_gpu.ipynb"])
def test_a_notebook_about_the_monitor_runs(tmp_path, name):
    assert execute(name, tmp_path, {})


@pytest.mark.hub
@pytest.mark.timeout(600)
@pytest.mark.long
def test_fine_tuning_goes_through_an_oom_and_learns(tmp_path):
    text = execute("finetune_hugging_face.ipynb", tmp_path, {})
    assert re.search(r"GPT2LMHeadModel, training: batch \d+ as \d+ ×", text), text
    before, after = re.search(r"Held-out loss: (\S+) before, (\S+) after", text).groups()
    assert float(after) < float(before)


def on_the_card(name, kernel):
    cells = nbformat.read(EXAMPLES / name, 4).cells
    return "\n".join(kernel.run(cell.source).text for cell in cells if cell.cell_type == "code")


@pytest.mark.card
@pytest.mark.hub
@pytest.mark.long
def test_trl_is_split_and_learns(start_cuda_kernel):
    text = on_the_card("finetune_trl.ipynb", start_cuda_kernel())
    assert re.search(r"training: batch 8 as \d+ ×", text), text
    before, after = re.search(r"Held-out loss: (\S+) before, (\S+) after", text).groups()
    assert float(after) < float(before)


@pytest.mark.card
@pytest.mark.hub
@pytest.mark.long
def test_a_model_that_is_larger_than_the_card_writes_the_same_text(start_cuda_kernel):
    text = on_the_card("larger_than_the_card.ipynb", start_cuda_kernel())
    assert "each call of GPT2LMHeadModel fetches" in text and "The same text: True" in text, text


@pytest.mark.card
@pytest.mark.hub
@pytest.mark.long
def test_fastai_keeps_its_batch_whole_and_tells_the_pictures_apart(start_cuda_kernel):
    text = on_the_card("fastai_pictures.ipynb", start_cuda_kernel())
    assert "Result: exact" in text and "BatchNorm" in text and "×" not in text, text
    assert int(re.search(r"held-out pictures: (\d+)%", text).group(1)) >= 80


def test_two_ranks_with_different_budgets_end_with_the_plain_weights(tmp_path):
    loopback = {"linux": "lo", "darwin": "lo0"}.get(sys.platform)
    interfaces = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback)
    done = subprocess.run(
        [sys.executable, "-c", TORCHRUN, "--nproc-per-node=2", EXAMPLES / "train_distributed.py"],
        cwd=tmp_path,
        env=isolated_env(
            tmp_path,
            {"PYTHONUTF8": "1", "USE_LIBUV": "0", **ONE_THREAD, **(interfaces if loopback else {})},
        ),
        capture_output=True,
        encoding="utf-8",
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(set(re.findall(r"batch 32768 as (\d+) ×", done.stdout))) == 2, done.stdout
    assert done.stdout.count("Largest difference from the plain weights") == 2
