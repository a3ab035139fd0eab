"""What the server knows of its kernels, and the bulletin through which it tells them."""

from __future__ import annotations

import atexit
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tornado.ioloop import PeriodicCallback

from jupyter_gpu.bulletin import VARIABLE, Bulletin
from jupyter_gpu.monitor import clock

_PERIOD_MS = 400


@dataclass(frozen=True)
class Kernel:
    """One that runs on this machine."""

    pid: int | None
    name: str  # of its connection file
    notebook: str | None  # unlike the path in its environment, this one follows a rename
    is_busy: bool
    since: float  # when it became busy or idle
    connections: int
    departures: int  # how often their number has fallen


class Kernels:
    """Looks at the server's kernels a few times a second, which shows when they change."""

    def __init__(self, server: Any, page: str) -> None:
        self.by_id: dict[str, Kernel] = {}
        self._server = server
        self._page = page
        self._path = Path(server.runtime_dir, f"jupyter_gpu-{os.getpid()}.json")
        self._written: Bulletin | None = None

    def start(self) -> None:
        os.environ[VARIABLE] = str(self._path)
        atexit.register(self._path.unlink, missing_ok=True)
        PeriodicCallback(self._refresh, _PERIOD_MS).start()

    def notebooks(self) -> dict[int, str]:
        """Their paths, by kernel PID."""
        return {k.pid: k.notebook for k in self.by_id.values() if k.pid and k.notebook}

    async def _refresh(self) -> None:
        paths: dict[str | None, str] = {}
        for session in await self._server.session_manager.list_sessions():
            paths.setdefault((session["kernel"] or {}).get("id"), session["path"])
        found = {}
        for key in self._server.kernel_manager.list_kernel_ids():
            with suppress(AttributeError, KeyError):  # it is still starting
                found[key] = self._look_at(key, paths.get(key))
        self.by_id = found
        self._write_bulletin()

    def _look_at(self, key: str, notebook: str | None) -> Kernel:
        manager = self._server.kernel_manager
        kernel, model, before = (
            manager.get_kernel(key),
            manager.kernel_model(key),
            self.by_id.get(key),
        )
        pid = getattr(getattr(kernel, "provisioner", None), "pid", None)  # a remote one has none
        is_busy, connections = model["execution_state"] == "busy", model["connections"]
        return Kernel(
            pid=pid,
            name=os.path.basename(kernel.connection_file),
            notebook=notebook,
            is_busy=is_busy,
            since=before.since if before and before.is_busy == is_busy else clock.now(),
            connections=connections,
            departures=before.departures + (connections < before.connections) if before else 0,
        )

    def _write_bulletin(self) -> None:
        """Only if it has changed."""
        kernels = self.by_id.values()
        bulletin = Bulletin(
            page=self._page,
            connections={kernel.name: kernel.connections for kernel in kernels},
            notebooks={str(pid): path for pid, path in self.notebooks().items()},
            root=self._server.root_dir,
            departures={kernel.name: kernel.departures for kernel in kernels},
        )
        if bulletin != self._written or not self._path.exists():
            with suppress(OSError):  # on Windows, while a kernel is reading it
                bulletin.write(self._path)
                self._written = bulletin
