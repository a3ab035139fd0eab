"""Notebooks that are run and exported without a browser."""

import subprocess
import sys

import nbformat
import pytest
from nbconvert import HTMLExporter

from tests.support.kernel import isolated_env

pytestmark = pytest.mark.kernel


@pytest.mark.parametrize("options", ["", "--view chart"])
def test_nbclient_saves_a_small_picture_that_nbconvert_exports(nvml, tmp_path, options):
    path = tmp_path / "run.ipynb"
    cells = ["%load_ext jupyter_gpu", f"%%gpu {options}\nimport time; time.sleep(1.5)"]
    nbformat.write(
        nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells))), path
    )
    env = isolated_env(tmp_path, nvml.load("t4", copies=8).env)
    command = [sys.executable, "-c", "from nbclient.cli import main; main()", "--inplace", path]
    subprocess.run(command, env=env, check=True)
    notebook = nbformat.read(path, 4)
    output = notebook.cells[1].outputs[0]
    assert set(output.data) == {"text/html", "text/plain"}
    assert "peak memory" in output.data["text/plain"]
    assert 'src="data:image/svg+xml;base64,' in HTMLExporter().from_notebook_node(notebook)[0]
    assert path.stat().st_size <= (45_000 if options else 10_000)  # nbclient stores widgets too
