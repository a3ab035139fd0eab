"""Runs a function in fresh processes, which fork from one that has imported torch already."""

from __future__ import annotations

import contextlib
import gc
import io
import multiprocessing
import os
import pickle
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import pytest
import torch

from tests.support import card

ROOT = Path(__file__).parents[2]
PATIENCE_S = 200
_PRELOADED = [
    *("tests", "torch._dynamo", "IPython", "jupyter_gpu.script", "tests.fitting.harness", __name__)
]


class Ended(NamedTuple):
    code: int
    value: object
    stderr: str


def _work(folder: Path, function, args) -> None:
    os.chdir(folder)
    os.environ["IPYTHONDIR"] = str(folder)
    if not card.inherited():
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.dup2(os.open("stderr", os.O_WRONLY | os.O_CREAT), 2)
    gc.freeze()
    torch.set_num_threads(1)
    (folder / "value").write_bytes(pickle.dumps(function(*args)))


def in_processes(function, *arguments: tuple) -> list[Ended]:
    """One process for each tuple of arguments, all at once."""
    if "forkserver" not in multiprocessing.get_all_start_methods():
        pytest.skip("needs fork")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(_PRELOADED)
    with contextlib.ExitStack() as stack:
        children = {}
        for args in arguments:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            child = children[folder] = context.Process(target=_work, args=(folder, function, args))
            child.start()
            stack.callback(_end, child)
        ended = []
        for folder, child in children.items():
            child.join(PATIENCE_S)
            stderr, answer = (folder / "stderr").read_text(), folder / "value"
            assert child.exitcode is not None, f"the process hangs:\n{stderr}"
            value = pickle.loads(answer.read_bytes()) if answer.exists() else None
            ended.append(Ended(child.exitcode, value, stderr))
        return ended


def _end(child) -> None:
    if child.is_alive():
        child.kill()
    child.join()


def in_a_process(function, *args):
    (ended,) = in_processes(function, args)
    if ended.code:
        pytest.fail(f"exit code {ended.code}\n{ended.stderr}", pytrace=False)
    return ended.value


class Cell(NamedTuple):
    error: str | None  # the exception's class
    stdout: str
    stderr: str
    value: object


def _run_cells(sources: tuple[str, ...]) -> list[Cell]:
    from IPython.core.interactiveshell import InteractiveShell
    from traitlets.config import Config

    config = Config(HistoryManager={"enabled": False}, InteractiveShell={"xmode": "Plain"})
    shell = InteractiveShell.instance(config=config)
    setup = "%load_ext jupyter_gpu\nfrom tests.fitting.harness import *\ncapped = allocator()"
    shell.run_cell(setup).raise_error()
    cells = []
    for source in sources:
        out, err = io.StringIO(), io.StringIO()
        with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
            result = shell.run_cell(source, store_history=True)
        error = result.error_before_exec or result.error_in_exec
        name = type(error).__name__ if error else None
        cells.append(Cell(name, out.getvalue(), err.getvalue(), result.result))
        print(cells[-1], file=sys.stderr)
    return cells


def notebook(*sources: str) -> list[Cell]:
    """Runs cells in a fresh IPython that has the extension, the harness's names and `capped`."""
    return in_a_process(_run_cells, sources)
