"""What the server knows of its kernels, and the bulletin through which it tells them."""

from __future__ import annotations

import atexit
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from tornado.ioloop import PeriodicCallback

from jupyter_gpu.bulletin import VARIABLE, Bulletin

_PERIOD_MS = 400


async def notebooks(manager: Any, sessions: Any) -> dict[int, str]:
    """By kernel PID. Unlike a kernel's environment, the sessions follow a rename."""
    found: dict[int, str] = {}
    for session in await sessions.list_sessions():
        kernel = (session["kernel"] or {}).get("id")
        if kernel in manager:
            provisioner = getattr(manager.get_kernel(kernel), "provisioner", None)
            pid = getattr(provisioner, "pid", None)  # a remote kernel has none
            if pid is not None:
                found.setdefault(pid, session["path"])
    return found


def keep_informed(server: Any, page: str) -> None:
    """Writes the bulletin anew whenever it has changed."""
    path = Path(server.runtime_dir, f"jupyter_gpu-{os.getpid()}.json")
    manager, written = server.kernel_manager, None

    async def refresh() -> None:
        nonlocal written
        paths = await notebooks(manager, server.session_manager)
        connections = {}
        for kernel in manager.list_kernel_ids():
            with suppress(AttributeError, KeyError):  # it is still starting
                name = os.path.basename(manager.get_kernel(kernel).connection_file)
                connections[name] = manager.kernel_model(kernel)["connections"]
        bulletin = Bulletin(page, connections, {str(pid): each for pid, each in paths.items()})
        if bulletin != written or not path.exists():
            with suppress(OSError):  # on Windows, while a kernel is reading it
                bulletin.write(path)
                written = bulletin

    os.environ[VARIABLE] = str(path)
    atexit.register(path.unlink, missing_ok=True)
    PeriodicCallback(refresh, _PERIOD_MS).start()
