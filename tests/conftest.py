"""Fixtures for every test. Nothing here imports torch or Jupyter."""

from __future__ import annotations

import ctypes
import functools
import shutil
import subprocess
import sys

import pytest

from tests import quick
from tests.support import card as simulated
from tests.support import fake_nvml


@functools.cache
def _has_gpu() -> bool:
    if not shutil.which("nvidia-smi"):
        return False
    listed = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True)
    return listed.returncode == 0 and "GPU 0" in listed.stdout


def pytest_addoption(parser):
    parser.addoption(
        "--card", action="store_true", help="run the tests of the simulated CUDA card, on that card"
    )
    parser.addoption("--quick", action="store_true", help="run only what tests/quick.txt lists")
    parser.addoption(
        "--quick-by-default",
        action="store_true",
        help="as --quick, unless tests are chosen by a path, -k, -m or --lf",
    )


def pytest_configure(config):
    if config.getoption("--card") and not simulated.why_unavailable():
        simulated.plug_in()
        # The device thread keeps the count that it starts with, and the order of a sum depends on
        # that. So the first test with a backward would decide whether later ones are exact.
        sys.modules["torch"].set_num_threads(1)


def _has_paths(config) -> bool:
    return config.args_source == pytest.Config.ArgsSource.ARGS


def _is_quick(config) -> bool:
    chosen = any(config.getoption(name, None) for name in ("keyword", "markexpr", "lf"))
    by_default = config.getoption("--quick-by-default") and not chosen and not _has_paths(config)
    return config.getoption("--quick") or by_default


@functools.cache
def _quick_entries(config) -> list[quick.Entry]:
    run = "card" if config.getoption("--card") else "cpu"
    return quick.entries(quick.LIST.read_text(encoding="utf-8"), run)


def pytest_ignore_collect(collection_path, config):
    """A quick run does not even import the other test files."""
    if collection_path.match("test_*.py") and _is_quick(config):
        listed = {config.rootpath / entry.file for entry in _quick_entries(config)}
        return collection_path not in listed or None
    return None


def _keep(config, items, wanted) -> None:
    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


def _fail_on_stale_entries(config, items) -> None:
    """As an error in collecting, which is reported alike with and without xdist."""
    partly = any(config.getoption(name, None) for name in ("ignore", "ignore_glob", "lf"))
    if partly or _has_paths(config):
        return
    if stale := quick.stale(_quick_entries(config), [item.nodeid for item in items]):
        lines = [f"line {entry.line}: no test of this run is {entry.pattern}" for entry in stale]
        report = pytest.CollectReport("tests/quick.txt", "failed", "\n".join(lines), [])
        config.hook.pytest_collectreport(report=report)


@pytest.hookimpl(tryfirst=True)  # before -k and -m take tests out, which would look stale
def pytest_collection_modifyitems(config, items):
    """The card cannot be taken out of a process again, so its tests have a run of their own."""

    def belongs(item):
        if item.get_closest_marker("card"):
            return config.getoption("--card")
        return item.get_closest_marker("card_too") or not config.getoption("--card")

    def is_listed(item):
        return any(entry.matches(item.nodeid) for entry in _quick_entries(config))

    _keep(config, items, belongs)
    _fail_on_stale_entries(config, items)
    if _is_quick(config):
        _keep(config, items, is_listed)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if item.config.getoption("--card"):
        if reason := simulated.why_unavailable():
            pytest.skip(reason)
    elif item.get_closest_marker("gpu") and not _has_gpu():
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture
def card():
    """The simulated card of this process, which gets all its memory back afterwards."""
    card = simulated.plug_in()
    yield card
    card.cap(None)
    card.fail_after(None)
    card.take(0)
    card.resize(simulated.TOTAL)


@pytest.fixture(scope="session")
def nvml_library(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("the stand-in for NVML is a Linux library")
    return fake_nvml.build(tmp_path_factory.mktemp("nvml"))


@pytest.fixture
def nvml(nvml_library, tmp_path):
    """The stand-in, as a T4 until told otherwise, for processes that are given `nvml.env`."""
    fake = fake_nvml.FakeNvml(nvml_library, tmp_path)
    yield fake
    fake.hang(False)


@pytest.fixture
def local_nvml(nvml, monkeypatch):
    """The stand-in behind this process's own `pynvml`. Load a machine before the first reading."""
    import pynvml

    from jupyter_gpu.monitor import nvml as module

    monkeypatch.setenv("FAKE_NVML_STATE", nvml.env["FAKE_NVML_STATE"])
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(pynvml, "nvmlLib", ctypes.CDLL(str(nvml.library)))
    monkeypatch.setattr(pynvml, "_nvmlGetFunctionPointer_cache", {})
    monkeypatch.setattr(module, "_library", module._Library())
    return nvml


@pytest.fixture
def start_kernel(tmp_path_factory):
    """`start_kernel(nvml.env)` gives a real kernel with the extension loaded."""
    pytest.importorskip("ipykernel")
    from tests.support.kernel import Kernel

    kernels = []

    def start(env=None, *, load=True):
        kernels.append(Kernel(tmp_path_factory.mktemp("kernel"), env or {}))
        if load:
            kernels[-1].run("%load_ext jupyter_gpu")
        return kernels[-1]

    yield start
    for kernel in kernels:
        kernel.close()


@pytest.fixture
def kernel(start_kernel, nvml):
    """A real kernel on the stand-in, with the extension loaded."""
    return start_kernel(nvml.env)


@pytest.fixture
def start_cuda_kernel(start_kernel, request):
    """Gives a kernel that has the real GPU, or under --card a simulated one, which NVML knows.

    On the simulated card it has imported torch, and has the card's controls as `card`.
    """

    def start(**env):
        if not request.config.getoption("--card"):
            return start_kernel(env)
        nvml = request.getfixturevalue("nvml")
        nvml.load("t4", int(env.setdefault("CARD_COUNT", "1")))
        for index in range(len(nvml.gpus)):
            nvml.set(index, uuid=simulated.uuid(index))
        kernel = start_kernel(nvml.env | {"CARD_SM": "75", "OMP_NUM_THREADS": "1"} | env)
        kernel.run(simulated.FIRST_CELL)
        return kernel

    return start


@pytest.fixture(scope="module")
def chromium():
    """For a module only: Playwright's event loop stays running on this thread while it is open."""
    from playwright.sync_api import sync_playwright

    from tests.support import browser

    with sync_playwright() as playwright:
        instance = browser.launch(playwright)
        yield instance
        instance.close()


@pytest.fixture
def tab(chromium):
    """A page in a browser profile of its own."""
    context = chromium.new_context(viewport={"width": 1300, "height": 1000})
    yield context.new_page()
    context.close()
