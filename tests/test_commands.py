"""run.py's answers to a wrong call or a bare machine, and that the benchmarks still run."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.support.kernel import ROOT


def python(*arguments, **env):
    return subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        env={**os.environ, "PYTHONUTF8": "1", **env},
        capture_output=True,
        encoding="utf-8",
    )


@pytest.fixture
def script(tmp_path):
    """A copy of run.py, whose .venv would be in the scratch folder."""
    return shutil.copy(ROOT / "run.py", tmp_path)


def test_an_unknown_command_shows_the_usage_and_sets_nothing_up(script, tmp_path):
    done = python(script, "tset")
    assert done.returncode == 2 and "python run.py test" in done.stdout
    assert not (tmp_path / ".venv").exists()


def test_a_missing_compiler_is_named_before_anything_is_installed(script, tmp_path):
    done = python(script, "test", PATH=str(tmp_path))
    assert done.returncode == 1 and "no cc or g++ on the PATH" in done.stderr
    assert not (tmp_path / ".venv").exists()


# Whatever the package and its tests use, beyond what a bare machine with a GPU has.
ABSENT = """IPython ipykernel jupyter_client jupyter_server ipywidgets bqplot traitlets pandas
    accelerate lightning peft hypothesis playwright xdist pytest_timeout"""


@pytest.mark.card
@pytest.mark.timeout(600)
@pytest.mark.long
def test_the_report_for_a_real_gpu_needs_no_jupyter(tmp_path):
    hiding = f"import sys\nsys.modules.update(dict.fromkeys({ABSENT.split()}))"
    (tmp_path / "sitecustomize.py").write_text(hiding)
    output, chosen = tmp_path / "report.md", "(bert and tf32) or an_oom_is_recorded"
    arguments = "-m", "benchmarks.gpu_report", "--card", "--output", str(output), "-k", chosen
    done = python(*arguments, PYTHONPATH=str(tmp_path), OMP_NUM_THREADS="1")
    report = output.read_text(encoding="utf-8")
    assert done.returncode == 0, report
    assert report.startswith("# Simulated card, 15 GiB") and "not a GPU" in report
    assert "1 passed, 1 skipped" in report and "| bert | tf32 |" in report
    assert "| Split, built-in loss | conv_net |" in report and "(sizes: " in report


@pytest.mark.long
def test_the_benchmarks_print_their_tables():
    sections = "time", "memory", "sizes"
    done = python("-m", "benchmarks", *sections, "--models", "tiny_mlp", "--pairs", "3")
    assert done.returncode == 0, done.stderr
    assert "| Split, built-in loss | tiny_mlp |" in done.stdout
    assert all(f"({section}: " in done.stdout for section in sections)
