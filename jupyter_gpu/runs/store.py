"""Runs in and out of the record. Every function here may raise `RecordError`."""

from __future__ import annotations

import sqlite3
from contextlib import suppress
from dataclasses import replace

from jupyter_gpu.monitor import clock
from jupyter_gpu.runs import pending
from jupyter_gpu.runs.database import Database, RecordError
from jupyter_gpu.runs.run import SHORTEST_RUN_S, UNDER_WAY, Run

MOST_DAYS = 30
MOST_BYTES = 32 << 20


def save(database: Database, run: Run, curves: bytes | None) -> None:
    """Adds or updates the run, and drops the oldest ones that exceed the limits."""
    with database.writing() as connection:
        _put(connection, run, curves)


def forget(database: Database, key: str) -> None:
    with database.writing() as connection:
        connection.execute("DELETE FROM runs WHERE key = ?", (key,))


def prune(connection: sqlite3.Connection) -> None:
    connection.execute("DELETE FROM runs WHERE seen < ?", (clock.now() - MOST_DAYS * 86400,))
    oldest = "DELETE FROM runs WHERE number = (SELECT number FROM runs ORDER BY seen LIMIT 1)"
    while _size(connection) > MOST_BYTES and connection.execute(oldest).rowcount:
        pass


def latest(database: Database, *, most: int = -1) -> list[Run]:
    """By their end or their last sign of life, latest first."""
    _adopt_orphans(database)
    with database.reading() as connection:
        return _select(connection, "ORDER BY seen DESC LIMIT ?", most)


def find(database: Database, number: int) -> tuple[Run, bytes | None] | None:
    """A run with its packed curves."""
    _adopt_orphans(database)
    with database.reading() as connection:
        for run in _select(connection, "WHERE number = ?", number):
            row = connection.execute("SELECT curves FROM runs WHERE number = ?", (number,))
            return run, row.fetchone()[0]
    return None


def take_untold_deaths(database: Database, notebook: str | None, kernel: str | None) -> list[Run]:
    """The runs that died in this notebook or under this kernel's name. Each is given once."""
    _adopt_orphans(database)
    untold = "WHERE NOT has_ended AND NOT was_told AND (notebook = ? OR kernel = ?) ORDER BY seen"
    with database.reading() as connection:
        dead = [run for run in _select(connection, untold, notebook, kernel) if run.state == "died"]
    if dead:
        # On a disk that cannot be written, telling again is better than never telling.
        with suppress(RecordError), database.writing() as connection:
            keys = [(run.key,) for run in dead]
            connection.executemany("UPDATE runs SET was_told = 1 WHERE key = ?", keys)
    return dead


def _put(connection: sqlite3.Connection, run: Run, curves: bytes | None) -> None:
    """Without `curves`, the run keeps those that it has."""
    has_ended = run.state not in UNDER_WAY
    connection.execute(
        """INSERT INTO runs (key, notebook, kernel, seen, has_ended, facts, curves)
        VALUES (?, ?, ?, ?, ?, ?, ?)
        ON CONFLICT (key) DO UPDATE SET notebook = excluded.notebook, seen = excluded.seen,
            has_ended = excluded.has_ended, facts = excluded.facts,
            curves = coalesce(excluded.curves, curves)""",
        (run.key, run.notebook, run.kernel, run.seen, has_ended, run.to_json(), curves),
    )
    prune(connection)


def _adopt_orphans(database: Database) -> None:
    """Takes in what dead kernels left pending. Where it cannot write, a later reader will."""
    with suppress(RecordError):
        for run in pending.orphans(database):
            with database.writing() as connection:
                _adopt(connection, run)
            pending.remove(run.key, database)


def _adopt(connection: sqlite3.Connection, run: Run) -> None:
    known = next(iter(_select(connection, "WHERE key = ?", run.key)), None)
    if run.state in UNDER_WAY:
        if known is None:
            _put(connection, run, None)
    elif known is None:
        if run.seconds >= SHORTEST_RUN_S:
            _put(connection, run, None)
    elif known.state in (*UNDER_WAY, "died"):
        ooms = max(run.ooms, known.ooms)
        ended = replace(run, notebook=known.notebook, cards=known.cards, ram=known.ram, ooms=ooms)
        _put(connection, ended, None)


def _select(connection: sqlite3.Connection, clauses: str, *values: object) -> list[Run]:
    """Judges within the transaction, during which no run can write its end and then exit."""
    rows = connection.execute(f"SELECT facts, number FROM runs {clauses}", values)
    return [_judged(Run.from_json(facts, number)) for facts, number in rows]


def _judged(run: Run) -> Run:
    if run.state in UNDER_WAY and run.owner and not run.owner.is_alive(clock.now() - run.seen):
        return replace(run, state="died")
    return run


def _size(connection: sqlite3.Connection) -> int:
    """What the file will take once the transaction has given its free pages back."""
    pages, free, page_size = (
        int(connection.execute(f"PRAGMA {name}").fetchone()[0])
        for name in ("page_count", "freelist_count", "page_size")
    )
    return (pages - free) * page_size
