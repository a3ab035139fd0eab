"""Asks the Python processes that start in a block to protect themselves, and listens to them."""

from __future__ import annotations

import json
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from jupyter_gpu.children import VARIABLE

_SITE = str(Path(__file__).with_name("site"))
_PAUSE_S = 0.2  # between two looks at the file


@contextmanager
def asking(options: dict[str, Any], events: str | None = None) -> Iterator[None]:
    """With the arguments of `child.protect`."""
    before = os.environ.get(VARIABLE)
    os.environ[VARIABLE] = json.dumps({"options": options, "events": events})
    _set("PYTHONPATH", os.pathsep.join([_SITE, *_python_path()]))
    try:
        yield
    finally:
        _set(VARIABLE, before)
        paths = _python_path()  # which the block may have added to
        if _SITE in paths:
            paths.remove(_SITE)
        _set("PYTHONPATH", os.pathsep.join(paths))


def _python_path() -> list[str]:
    paths = os.environ.get("PYTHONPATH")
    return paths.split(os.pathsep) if paths else []


def _set(name: str, value: str | None) -> None:
    if value:
        os.environ[name] = value
    else:
        os.environ.pop(name, None)


class Children:
    """Those of one cell."""

    def __init__(self, say: Callable[[str], None], on_oom: Callable[[], object]) -> None:
        self.were_reached = False
        self.reports: dict[int, dict[str, Any]] = {}  # by the process, as `asdict` makes them
        self._say = say
        self._on_oom = on_oom
        self._said: set[str] = set()  # each rank has the same to say
        self._unfinished = b""  # a line

    @contextmanager
    def protected(self, options: dict[str, Any]) -> Iterator[None]:
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            path = Path(folder, "events")
            path.touch()
            with path.open("rb") as events, asking(options, str(path)):
                has_ended = threading.Event()
                reader = threading.Thread(
                    target=self._follow, args=(events, has_ended), daemon=True
                )
                reader.start()
                try:
                    yield
                finally:
                    has_ended.set()
                    reader.join()
                    self._read(events)

    def _follow(self, events: BinaryIO, has_ended: threading.Event) -> None:
        while not has_ended.wait(_PAUSE_S):
            self._read(events)

    def _read(self, events: BinaryIO) -> None:
        *lines, self._unfinished = (self._unfinished + events.read()).split(b"\n")
        for event in map(json.loads, lines):
            self.were_reached = True
            if report := event.get("report"):
                self.reports[event["pid"]] = report
            if event.get("oom"):
                self._on_oom()
            if (notice := event.get("notice")) and notice not in self._said:
                self._said.add(notice)
                self._say(notice)
