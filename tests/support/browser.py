"""A real Jupyter server on loopback, and its pages in Chromium."""

from __future__ import annotations

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import nbformat
from playwright.sync_api import TimeoutError as PageTimeout

from tests.support.kernel import PATIENCE_S, ROOT, isolated_env, wait_until

_QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]


def launch(playwright):
    """The Chromium that CHROMIUM names or that is on the PATH, or else Playwright's own."""
    found = os.environ.get("CHROMIUM") or shutil.which("chromium")
    return playwright.chromium.launch(executable_path=found, args=_QUIET)


def _is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Server:
    """Serves both JupyterLab and Notebook. `url` ends with a slash.

    A later one in the same folder is that server after a restart.
    """

    def __init__(self, folder: Path, env: dict[str, str], *options: str, theme="Light") -> None:
        self.root = folder / "notebooks"
        self.root.mkdir(parents=True, exist_ok=True)
        self.token = secrets.token_hex(16)
        self.log = folder / "server.log"
        settings = folder / "config/lab/user-settings/@jupyterlab/apputils-extension"
        settings.mkdir(parents=True, exist_ok=True)
        # This tree's gauge, ahead of the copy that was made when the package was installed.
        gauge = folder / "data/labextensions/jupyter-gpu"
        shutil.copytree(ROOT / "jupyter_gpu/labextension/built", gauge, dirs_exist_ok=True)
        (settings / "themes.jupyterlab-settings").write_text(f'{{"theme": "JupyterLab {theme}"}}')
        (settings / "notification.jupyterlab-settings").write_text('{"fetchNews": "false"}')
        command = [
            *(sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root"),
            *("--ip=127.0.0.1", "--port=0", f"--IdentityProvider.token={self.token}"),
            *(f"--ServerApp.root_dir={self.root}", "--LabApp.expose_app_in_browser=True"),
            *("--JupyterNotebookApp.expose_app_in_browser=True", "--LabApp.news_url=None"),
            "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
            *("--LabApp.extension_manager=readonly", *options),
        ]
        with self.log.open("w") as log:
            self._process = subprocess.Popen(
                command, env=isolated_env(folder, env), stdout=log, stderr=log, cwd=folder
            )

        def announced() -> dict | None:
            assert self._process.poll() is None, self.log.read_text()
            try:
                return json.loads(next((folder / "runtime").glob("jpserver-*.json")).read_text())
            except (StopIteration, ValueError):
                return None

        try:
            info = wait_until(lambda: (announced() or {}).get("port") and announced(), "the server")
            wait_until(lambda: _is_listening(info["port"]), "its port")  # which is announced first
        except BaseException:
            self.close()
            raise
        self.port = info["port"]
        self.url = f"http://127.0.0.1:{self.port}{info['base_url']}"

    def write(self, cells: list[str], name: str | None = None) -> str:
        name = name or f"{secrets.token_hex(4)}.ipynb"
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(c) for c in cells])
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3"}
        nbformat.write(notebook, self.root / name)
        return name

    def close(self) -> None:
        self._process.terminate()  # it shuts its kernels down
        try:
            self._process.wait(30)
        except subprocess.TimeoutExpired:
            self._process.kill()


class NotebookPage:
    """A notebook open in "lab" or "notebook", with its kernel ready."""

    _PANEL = "window.jupyterapp?.shell.currentWidget"

    def __init__(self, page, server: Server, name: str, app: str = "lab", url: str = "") -> None:
        self.page, self.server, self.name = page, server, name
        page.set_default_timeout(PATIENCE_S * 1000)
        route = f"lab/workspaces/{secrets.token_hex(4)}/tree" if app == "lab" else "notebooks"
        page.goto(f"{url or server.url}{route}/{name}?token={server.token}")
        try:
            self.wait_for_kernel(PATIENCE_S / 2)
        except PageTimeout:  # Jupyter's own start can stall, before any cell has run
            page.reload()
            self.wait_for_kernel()

    def wait_for_kernel(self, seconds: float = PATIENCE_S, status: str = "idle") -> None:
        """After a reload, the page may not learn the status before it runs a cell."""
        kernel = f"{self._PANEL}?.sessionContext?.session?.kernel"
        self.page.wait_for_function(
            f"{kernel}?.status.startsWith('{status}') && {kernel}.connectionStatus === 'connected'",
            timeout=seconds * 1000,
        )

    def reload(self) -> None:
        self.page.once("dialog", lambda dialog: dialog.accept())
        self.page.reload()
        self.wait_for_kernel(status="")

    def cell(self, index: int):
        return self.page.locator(".jp-Notebook .jp-Cell").nth(index)

    def output(self, index: int):
        return self.cell(index).locator(".jp-OutputArea")

    def append(self, source: str) -> None:
        self.page.evaluate(
            f"""source => {{
                const cells = ({self._PANEL}).model.sharedModel;
                cells.addCell({{cell_type: "code", source, metadata: {{trusted: true}}}});
            }}""",
            source,
        )

    def start(self, index: int) -> None:
        self.page.evaluate(
            f"""index => {{
                ({self._PANEL}).content.activeCellIndex = index;
                window.running = window.jupyterapp.commands.execute('notebook:run-cell');
            }}""",
            index,
        )

    def finish(self) -> None:
        self.page.evaluate("window.running.then(() => null)")

    def run(self, index: int) -> None:
        self.start(index)
        self.finish()

    def command(self, name: str, **arguments: object) -> None:
        self.page.evaluate(
            "([name, args]) => window.jupyterapp.commands.execute(name, args).then(() => null)",
            [name, arguments],
        )

    def save(self):
        self.page.evaluate(f"{self._PANEL}.context.save()")
        return nbformat.read(self.server.root / self.name, 4)

    def shut_down(self) -> None:
        self.page.evaluate(f"{self._PANEL}.sessionContext.shutdown()")
