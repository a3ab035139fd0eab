"""A real ipykernel, driven as a front end would."""

from __future__ import annotations

import ast
import json
import os
import queue
import re
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager

ROOT = Path(__file__).parents[2]
PATIENCE_S = 120
_AMBIENT = (
    "CUDA_VISIBLE_DEVICES",
    "JPY_SESSION_NAME",
    "JUPYTER_GPU_",
    "COLAB_",
    "KAGGLE_",
    "PYTEST_CURRENT_TEST",
)


def isolated_env(folder: Path, extra: dict[str, str]) -> dict[str, str]:
    """The environment of a Jupyter process that keeps to `folder` and runs this Python."""
    spec = folder / "data" / "kernels" / "python3"
    spec.mkdir(parents=True, exist_ok=True)
    argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (spec / "kernel.json").write_text(
        json.dumps({"argv": argv, "display_name": "Python 3", "language": "python"})
    )
    return {
        **{key: value for key, value in os.environ.items() if not key.startswith(_AMBIENT)},
        "IPYTHONDIR": str(folder / "ipython"),
        "JUPYTER_CONFIG_DIR": str(folder / "config"),
        "JUPYTER_DATA_DIR": str(folder / "data"),
        "JUPYTER_RUNTIME_DIR": str(folder / "runtime"),
        "JUPYTER_PREFER_ENV_PATH": "0",
        **extra,
    }


def wait_until(condition: Callable[[], object], what: str = "", timeout: float = 60):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited in vain for {what or condition}"
        time.sleep(0.02)
    return value


@dataclass
class Run:
    """A cell, and every message that the kernel published while it ran."""

    id: str
    messages: list[dict] = field(default_factory=list)
    reply: dict = field(default_factory=dict)

    def of(self, *kinds: str) -> list[dict]:
        return [message["content"] for message in self.messages if message["msg_type"] in kinds]

    def _stream(self, name: str) -> str:
        return "".join(part["text"] for part in self.of("stream") if part["name"] == name)

    @property
    def ok(self) -> bool:
        return self.reply["status"] == "ok"

    @property
    def stdout(self) -> str:
        return self._stream("stdout")

    @property
    def stderr(self) -> str:
        return self._stream("stderr")

    @property
    def result(self) -> str | None:
        return next((part["data"]["text/plain"] for part in self.of("execute_result")), None)

    @property
    def traceback(self) -> str:
        text = "\n".join(line for part in self.of("error") for line in part["traceback"])
        return re.sub(r"\x1b\[[\d;]*m", "", text)

    @property
    def displays(self) -> list[dict]:
        """The MIME bundles as they stand after all updates."""
        shown: dict[object, dict] = {}
        for place, part in enumerate(self.of("display_data", "update_display_data")):
            shown[(part.get("transient") or {}).get("display_id", place)] = part["data"]
        return list(shown.values())

    @property
    def screen(self) -> list[str]:
        """The cell's outputs as plain text, after its clears and updates."""
        shown: list[list] = []
        is_due = False
        for message in self.messages:
            kind, content = message["msg_type"], message["content"]
            text = content.get("text") or content.get("data", {}).get("text/plain", "")
            name = (content.get("transient") or {}).get("display_id", content.get("name"))
            if kind == "clear_output":
                shown, is_due = shown if content["wait"] else [], content["wait"]
            elif kind == "update_display_data":
                shown = [[key, text if key == name else old] for key, old in shown]
            elif kind in ("stream", "display_data", "execute_result"):
                shown, is_due = [] if is_due else shown, False
                if kind == "stream" and shown and shown[-1][0] == name:
                    text = shown.pop()[1] + text
                shown.append([name, text])
        return [text for _, text in shown]

    @property
    def text(self) -> str:
        """All that a plain-text front end would show."""
        displayed = [bundle.get("text/plain", "") for bundle in self.displays]
        return "\n".join(filter(None, [self.stdout, self.stderr, *displayed, self.result]))


class Kernel:
    def __init__(self, folder: Path, env: dict[str, str]) -> None:
        env = isolated_env(folder, env)
        specs = KernelSpecManager(kernel_dirs=[str(folder / "data" / "kernels")])
        self.manager = KernelManager(
            kernel_name="python3",
            kernel_spec_manager=specs,
            connection_file=str(folder / "connection.json"),
        )
        self.manager.start_kernel(env=env, cwd=str(folder))
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(timeout=PATIENCE_S)

    def start(self, code: str, **options: object) -> Run:
        return Run(self.client.execute(code, **{"stop_on_error": False, **options}))

    def read_until(
        self, run: Run, condition: Callable[[Run], object], patience: float = PATIENCE_S
    ) -> Run:
        deadline = time.monotonic() + patience
        while not condition(run):
            left = deadline - time.monotonic()
            assert left > 0, f"waited in vain, with this output: {run.text}"
            run.messages.append(self.client.get_iopub_msg(timeout=left))
        return run

    def finish(self, run: Run, patience: float = PATIENCE_S) -> Run:
        def idle(message: dict) -> bool:
            ours = message["parent_header"].get("msg_id") == run.id
            return ours and message["content"].get("execution_state") == "idle"

        self.read_until(run, lambda run: run.messages and idle(run.messages[-1]), patience)
        while not run.reply:
            reply = self.client.get_shell_msg(timeout=PATIENCE_S)
            if reply["parent_header"]["msg_id"] == run.id:
                run.reply = reply["content"]
        return run

    def run(self, code: str, *, check: bool = True, **options: object) -> Run:
        """Runs a cell, which must succeed unless `check` is false."""
        run = self.finish(self.start(code, **options))
        assert run.ok or not check, run.traceback or run.stderr
        return run

    def value(self, expression: str) -> object:
        """Evaluates an expression that has a literal's repr, without running a cell."""
        run = self.run("", silent=True, user_expressions={"it": f"repr({expression})"})
        answer = run.reply["user_expressions"]["it"]
        assert answer["status"] == "ok", answer
        return ast.literal_eval(ast.literal_eval(answer["data"]["text/plain"]))

    def listen(self, seconds: float) -> list[dict]:
        """What the kernel publishes in that time."""
        messages, deadline = [], time.monotonic() + seconds
        while (left := deadline - time.monotonic()) > 0:
            try:
                messages.append(self.client.get_iopub_msg(timeout=left))
            except queue.Empty:
                break
        return messages

    def complete(self, code: str) -> list[str]:
        return self.client.complete(code, reply=True, timeout=PATIENCE_S)["content"]["matches"]

    @property
    def pid(self) -> int:
        return self.manager.provisioner.pid

    def interrupt(self) -> None:
        self.manager.interrupt_kernel()

    def close(self) -> None:
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)
