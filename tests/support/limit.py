"""A real limit on RAM, at which Linux kills a process that a test has started."""

from __future__ import annotations

import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.kernel import wait_until


class Limit:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def add(self, pid: int) -> None:
        """What the process holds already does not count towards the limit."""
        (self.folder / "cgroup.procs").write_text(str(pid))

    @property
    def kills(self) -> int:
        files = (self.folder / name for name in ("memory.events", "memory.oom_control"))
        words = next(file for file in files if file.exists()).read_text().split()
        return int(words[words.index("oom_kill") + 1])


@contextmanager
def ram_limit(size: int) -> Iterator[Limit]:
    """A new control group within this process's own, whose limits thus still apply.

    It skips the test where it may not make one. End its processes before leaving the block.
    """
    try:
        groups = dict(
            line.split(":", 2)[1:] for line in Path("/proc/self/cgroup").read_text().splitlines()
        )
        if "memory" in groups:
            parent = Path("/sys/fs/cgroup/memory" + groups["memory"])
            ram, swap = ("memory.limit_in_bytes", size), ("memory.memsw.limit_in_bytes", size)
        else:
            parent = Path("/sys/fs/cgroup" + groups[""])
            ram, swap = ("memory.max", size), ("memory.swap.max", 0)
        folder = parent / f"jupyter-gpu-test-{os.getpid()}-{uuid.uuid4().hex[:6]}"
        folder.mkdir()
    except (OSError, KeyError) as error:
        pytest.skip(f"cannot make a control group: {error}")
    try:
        if not (folder / ram[0]).exists():
            pytest.skip("a new control group has no memory controller here")
        for name, value in (ram, swap):
            if (folder / name).exists():
                (folder / name).write_text(str(value))
        yield Limit(folder)
    finally:
        wait_until(lambda: not (folder / "cgroup.procs").read_text(), "its processes to end")
        folder.rmdir()
