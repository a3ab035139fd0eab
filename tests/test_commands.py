"""run.py's answers to a wrong call or a bare machine, its choice of tests, and the benchmarks."""

import os
import re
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


TESTS = """
import pytest

def test_a(): pass

def test_ab(): pass

@pytest.mark.kernel
@pytest.mark.parametrize("size", ["small-1", "large-1"])
def test_b(size): pass

@pytest.mark.card
def test_on_the_card(): pass
"""
LISTED = "tests/test_one.py\n  cpu test_a  # not test_ab\n  cpu test_b[small-*]\n"
EVERY_TEST = ["test_a", "test_ab", "test_b[large-1]", "test_b[small-1]", "test_c"]


@pytest.fixture
def run_pytest(tmp_path):
    """Runs pytest in a small project that has this one's settings, and a list of its own."""
    (tmp_path / "tests").mkdir()
    for name in ("pyproject.toml", "tests/__init__.py", "tests/conftest.py", "tests/quick.py"):
        shutil.copy(ROOT / name, tmp_path / name)
    shutil.copytree(ROOT / "tests/support", tmp_path / "tests/support")
    (tmp_path / "tests/test_one.py").write_text(TESTS)
    (tmp_path / "tests/test_two.py").write_text("def test_c(): pass")

    def run(listed, *arguments):
        (tmp_path / "tests/quick.txt").write_text(listed)
        command = sys.executable, "-m", "pytest", "-p", "xdist", "-rpE", *arguments
        env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}  # the others are slow to load
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    return run


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("--quick-by-default -x", ["test_a", "test_b[small-1]"]),
        ("--quick-by-default tests/test_two.py", ["test_c"]),
        ("--quick-by-default -k test_ab", ["test_ab"]),
        ("--quick-by-default -m kernel", ["test_b[large-1]", "test_b[small-1]"]),
        ("--quick -m kernel", ["test_b[small-1]"]),
        ("", EVERY_TEST),
    ],
)
def test_the_quick_tests_run_unless_others_are_named(run_pytest, arguments, expected):
    done = run_pytest(LISTED, *arguments.split())
    assert done.returncode == 0, done.stdout
    assert sorted(re.findall(r"^PASSED .*::(.*)$", done.stdout, re.MULTILINE)) == expected


@pytest.mark.parametrize(
    ("entry", "arguments"),
    [
        ("  cpu test_renamed", "--quick-by-default -n 2"),
        ("  both test_on_the_card", "--quick-by-default"),
        ("tests/test_gone.py\n  cpu *", ""),
    ],
)
def test_an_entry_that_chooses_no_test_fails_the_run(run_pytest, entry, arguments):
    done = run_pytest(LISTED + entry, *arguments.split())
    assert done.returncode != 0
    assert re.search(r"line [45]: no test of this run is tests/test_", done.stdout), done.stdout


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
