"""A small file for each cell, until the record has its end.

The writer's thread needs the GIL and some milliseconds. A cell that crashes at once gives it
neither, and nor does one native call that takes all the RAM. That cell would be unknown, and the
one before it, whose end was not written yet, would seem to have died. So the cell's own thread
leaves a file as it begins and ends, without a lock or a flush, which a reader takes into the
record if the kernel is gone.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from jupyter_gpu.monitor import clock
from jupyter_gpu.runs.database import FORMAT, Database
from jupyter_gpu.runs.run import Run

_BEING_WRITTEN_S = 60  # a file that cannot be read and is older than this never will be


def leave(run: Run) -> None:
    """Never raises: without the file, only a sudden death goes untold."""
    if run.owner is None or run.owner.pid != os.getpid():  # a forked child ends no cell of ours
        return
    with suppress(OSError, RuntimeError):  # the latter where there is no home folder
        folder = _folder(Database())
        folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        folder.mkdir(mode=0o700, exist_ok=True)
        # Neither truncated nor renamed, either of which makes ext4 write it out at once.
        descriptor = os.open(folder / run.key, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        with open(descriptor, "w", encoding="ascii") as file:
            file.write(f"{run.to_json()}\n")


def remove(key: str, database: Database | None = None) -> None:
    with suppress(OSError, RuntimeError):
        (_folder(database or Database()) / key).unlink()


def orphans(database: Database) -> Iterator[Run]:
    """The runs whose kernels are gone, as they last stood. Removes files that hold no run."""
    try:
        paths = list(_folder(database).iterdir())
    except OSError:
        return
    for path in paths:
        with suppress(OSError):  # its kernel has just removed it
            run = _last_whole(path)
            if run is None:
                if clock.now() - path.stat().st_mtime > _BEING_WRITTEN_S:
                    path.unlink()
            elif run.owner and not run.owner.is_alive(clock.now() - run.seen):
                # Read again, since the kernel may have added the end just before it went.
                yield _last_whole(path) or run


def _last_whole(path: Path) -> Run | None:
    """A full disk or a kill may have cut the last line short."""
    for line in reversed(path.read_text("ascii", errors="replace").splitlines()):
        with suppress(ValueError, TypeError, KeyError):
            run = Run.from_json(line, None)
            return run if run.key == path.name else None
    return None


def _folder(database: Database) -> Path:
    """Named for the format, so that another release's files are left alone."""
    return database.path.with_name(f"pending-{FORMAT}")
