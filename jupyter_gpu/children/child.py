"""Runs the engine from a script's first model to the end of its process."""

from __future__ import annotations

import atexit
import dataclasses
import json
import os
import sys
from typing import Any

from jupyter_gpu.children import VARIABLE
from jupyter_gpu.standby import Standby

_waiting: list[Standby] = []  # one at most


def what_the_parent_asks() -> dict[str, Any]:
    """The arguments of `protect`."""
    asked: dict[str, Any] = json.loads(os.environ.get(VARIABLE) or '{"options": {}}')
    return asked


def protect_as_the_parent_asks() -> None:
    if os.environ.get(VARIABLE):
        protect(**what_the_parent_asks())


def protect(options: dict[str, Any], events: str | None = None) -> None:
    """`options` are those of `fitbatch`. Without a file for `events`, notices go to stderr."""
    while _waiting:
        _waiting.pop().stop()
    parent = _Parent(events)
    parent.tell(reached=True)
    _waiting.append(Standby(lambda: _start(options, parent)))
    _waiting[0].start()


class _Parent:
    def __init__(self, events: str | None) -> None:
        self._events = events

    def tell(self, **event: Any) -> bool:
        """False if nobody listens, as once the cell has ended."""
        if self._events is None:
            return False
        try:
            descriptor = os.open(self._events, os.O_WRONLY | os.O_APPEND)
        except OSError:
            return False
        # One write for a line, so that those of several ranks do not mix.
        with open(descriptor, "wb", buffering=0) as file:
            file.write(json.dumps(event | {"pid": os.getpid()}).encode() + b"\n")
        return True


def _start(options: dict[str, Any], parent: _Parent) -> None:
    try:
        from torch.utils.data import get_worker_info

        from jupyter_gpu.fitting.report import to_stderr
        from jupyter_gpu.script import fitbatch
    except (
        ImportError
    ) as error:  # as where another environment has only found this package's folder
        parent.tell(notice=f"{sys.executable} runs unprotected: {error}.")
        return
    if get_worker_info():  # a DataLoader's worker that was spawned, and has a transform
        return

    def tell(**event: Any) -> bool:
        """With the report so far, since the process may be killed."""
        return parent.tell(report=dataclasses.asdict(fit.report), **event)

    def say(text: str) -> None:
        if not tell(notice=text):
            to_stderr(text)

    def end() -> None:
        error = getattr(sys, "last_value", None)  # the one that has ended the script
        try:
            fit.__exit__(error and type(error), error, error and error.__traceback__)
        finally:
            tell()

    fit = fitbatch(**options)
    fit.tell_to(say, on_oom=lambda: tell(oom=True))
    fit.__enter__()
    atexit.register(end)
