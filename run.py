"""Sets up .venv beside this file, and runs something in it.

    python run.py quickstart [JupyterLab options]   opens examples/quickstart.ipynb
    python run.py test [pytest options]             runs the quick tests, or those that are named
    python run.py test --all [pytest options]       runs every test
    python run.py install                           only installs, with the test tools

Tests run on the CPU, and then on the simulated card. tests/quick.txt lists the quick ones.
A torch that is already in .venv is never replaced. For a particular build, install it there first.
"""

from __future__ import annotations

import hashlib
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
BROWSERS = "chromium", "chromium-browser", "google-chrome"
PASSED, FAILED, NONE_CHOSEN = 0, 1, 5  # pytest's exit statuses

TORCH_VERSION = "from importlib.metadata import version; print(version('torch'))"
PLAYWRIGHTS_CHROMIUM = """
from playwright.sync_api import sync_playwright
with sync_playwright() as playwright:
    print(playwright.chromium.executable_path)
"""


def say(text: str) -> None:
    print(f"run.py: {text}", file=sys.stderr, flush=True)


def stop(text: str) -> None:
    say(text)
    sys.exit(1)


def ask(code: str) -> str:
    """What this code prints in .venv, or nothing if it fails."""
    done = subprocess.run([PYTHON, "-c", code], capture_output=True, text=True, check=False)
    return "" if done.returncode else done.stdout.strip()


def make_venv() -> None:
    if PYTHON.exists() and ask("import pip; print('yes')"):
        return
    say(f"making {VENV}")
    if subprocess.call([sys.executable, "-m", "venv", VENV]):
        stop("could not make .venv. On Debian and Ubuntu: sudo apt-get install python3-venv")


def install(extra: str) -> None:
    """Installs this folder in editable mode, unless that was done for this pyproject.toml."""
    make_venv()
    stamp = VENV / f"installed-{extra}"
    state = hashlib.sha256(bytes(ROOT) + (ROOT / "pyproject.toml").read_bytes()).hexdigest()
    if stamp.exists() and stamp.read_text() == state:
        return
    torch = ask(TORCH_VERSION)
    say(f"installing, and keeping torch {torch}" if torch else "installing; torch may be some GB")
    keep = [f"torch=={torch}"] if torch else []
    if subprocess.call([PYTHON, "-m", "pip", "install", "-e", f".[{extra}]", *keep], cwd=ROOT):
        hint = f" If torch {torch} is the conflict, upgrade it in .venv yourself." if torch else ""
        stop(f"pip failed, for the reason above.{hint}")
    stamp.write_text(state)


def activate() -> None:
    os.environ["PATH"] = os.pathsep.join([str(PYTHON.parent), os.environ.get("PATH", "")])
    os.chdir(ROOT)


def call(module: str, arguments: list[str]) -> int:
    child = subprocess.Popen([PYTHON, "-m", module, *arguments])
    before = signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the child's to answer
    status = child.wait()
    signal.signal(signal.SIGINT, before)
    return status


def hand_over(module: str, arguments: list[str]) -> None:
    """Runs a module of .venv, and exits with its status."""
    if os.name != "nt":
        os.execv(PYTHON, [str(PYTHON), "-m", module, *arguments])
    sys.exit(call(module, arguments))


def has_chromium() -> bool:
    """Finds one for the tests, or has Playwright download its own."""
    if found := os.environ.get("CHROMIUM") or next(filter(None, map(shutil.which, BROWSERS)), ""):
        os.environ["CHROMIUM"] = found
        return True
    if os.path.exists(ask(PLAYWRIGHTS_CHROMIUM)):
        return True
    say("no Chromium on the PATH, so Playwright downloads its own")
    return not subprocess.call([PYTHON, "-m", "playwright", "install", "chromium"])


def quickstart(arguments: list[str]) -> None:
    install("lab")
    os.environ["JUPYTER_PREFER_ENV_PATH"] = "1"  # .venv's kernel, before one of the same name
    as_root = ["--allow-root"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    notebook = "--LabApp.default_url=/lab/tree/examples/quickstart.ipynb"
    activate()
    hand_over("jupyterlab", [notebook, *as_root, *arguments])


def test(arguments: list[str]) -> None:
    # With options, the chosen tests may not need what is missing.
    missing = say if set(arguments) - {"--all"} else stop
    if absent := [name for name in ("cc", "g++") if not shutil.which(name)]:
        missing(
            f"no {' or '.join(absent)} on the PATH. The tests compile a stand-in for NVML and a "
            "capped allocator. On Debian and Ubuntu: sudo apt-get install build-essential"
        )
    install("test")
    if "not browser" not in " ".join(arguments) and not has_chromium():
        missing(
            "the browser tests need Chromium. Install it (on Debian: sudo apt-get install "
            'chromium), set CHROMIUM to its path, or leave them out: --quick -m "not browser".'
        )
    activate()
    # The tests start hundreds of interpreters, which would each compile the package again.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    if "--all" in arguments:
        arguments = [argument for argument in arguments if argument != "--all"]
    else:
        arguments = ["--quick-by-default", *arguments]
    statuses = []
    for extra in [[]] if "--card" in arguments else [[], ["--card"]]:
        statuses.append(call("pytest", ["-n", "2", "--dist", "worksteal", *extra, *arguments]))
        if statuses[-1] not in (PASSED, FAILED, NONE_CHOSEN):
            break
    ran = [status for status in statuses if status != NONE_CHOSEN]
    sys.exit(max(ran, key=abs, default=NONE_CHOSEN))


def main() -> None:
    commands = {"quickstart": quickstart, "test": test, "install": lambda _: install("test")}
    name, *arguments = sys.argv[1:] or [""]
    if name not in commands:
        print(__doc__)
        sys.exit(0 if name in ("-h", "--help") else 2)
    if sys.version_info < (3, 10):  # noqa: UP036
        stop(f"this needs Python 3.10 or newer, not {sys.version.split()[0]}")
    commands[name](arguments)


if __name__ == "__main__":
    main()
