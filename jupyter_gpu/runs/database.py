"""The record's file: where it is, its format, and one transaction on it.

Every transaction opens the file anew, so no connection crosses a thread or a fork, and the user may
delete the file at any time. It has a rollback journal and no write-ahead log, which needs shared
memory and so cannot be used in a home folder on a network drive.
"""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from jupyter_core.paths import jupyter_data_dir

FORMAT = 1

_TABLES = (
    """CREATE TABLE runs (
        number INTEGER PRIMARY KEY,
        key TEXT NOT NULL UNIQUE,
        notebook TEXT,
        kernel TEXT,
        seen REAL NOT NULL,
        has_ended INTEGER NOT NULL,
        was_told INTEGER NOT NULL DEFAULT 0,
        facts TEXT NOT NULL,
        curves BLOB
    )""",
    "CREATE INDEX runs_by_time ON runs (seen)",
    """CREATE TABLE minutes (
        minute INTEGER NOT NULL,
        device TEXT NOT NULL,
        memory REAL,
        utilization REAL,
        samples INTEGER NOT NULL,
        PRIMARY KEY (minute, device)
    ) WITHOUT ROWID""",
)
_JOURNAL_BYTES = 1 << 20


class RecordError(Exception):
    """The record cannot be read or written. The message names the file and the reason."""


class Database:
    def __init__(self, path: Path | None = None, *, patience: float = 2) -> None:
        """`patience` is the seconds for which it waits while another process has the file."""
        self.path = path or Path(jupyter_data_dir(), "jupyter_gpu", "runs.sqlite")
        self._patience = patience

    @contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        """Creates nothing: where there is no record yet, it reads an empty one in memory."""
        with self._explained():
            if self.path.exists():
                with self._connected() as connection:
                    connection.execute("BEGIN")
                    if self._has_tables(connection):
                        yield connection
                        return
            with closing(sqlite3.connect(":memory:")) as connection:
                _create_tables(connection)
                yield connection

    @contextmanager
    def writing(self) -> Iterator[sqlite3.Connection]:
        """All of the block's changes are made, or none."""
        with self._explained():
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Only a new file is opened here: closing any other would drop SQLite's locks on it.
            with suppress(FileExistsError):
                self.path.touch(mode=0o600, exist_ok=False)
            with self._connected() as connection:
                if not self._has_tables(connection):
                    connection.execute("PRAGMA auto_vacuum = FULL")  # so that the file can shrink
                connection.execute("BEGIN IMMEDIATE")
                if not self._has_tables(connection):  # another process may have been faster
                    _create_tables(connection)
                yield connection
                connection.execute("COMMIT")

    @contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        # With mode=rw, SQLite cannot make a file that others may read if ours was just deleted.
        address = f"{self.path.absolute().as_uri()}?mode=rw"
        connection = sqlite3.connect(address, self._patience, isolation_level=None, uri=True)
        with closing(connection):
            # A journal that is kept has its space already, so a run can still end on a full disk.
            connection.execute("PRAGMA journal_mode = PERSIST")
            connection.execute(f"PRAGMA journal_size_limit = {_JOURNAL_BYTES}")
            yield connection

    def _has_tables(self, connection: sqlite3.Connection) -> bool:
        (found,) = connection.execute("PRAGMA user_version").fetchone()
        if found not in (0, FORMAT):
            raise RecordError(
                f"{self.path} has format {found}, and this jupyter_gpu knows only {FORMAT}"
            )
        return bool(found)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RecordError(f"{self.path}: {error.strerror}") from error
        except sqlite3.Error as error:
            raise RecordError(f"{self.path}: {error}") from error


def _create_tables(connection: sqlite3.Connection) -> None:
    for statement in _TABLES:
        connection.execute(statement)
    connection.execute(f"PRAGMA user_version = {FORMAT}")
