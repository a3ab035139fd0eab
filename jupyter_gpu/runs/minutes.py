"""The last day of each card and of the host, with one row for each minute."""

from __future__ import annotations

import platform
from collections import defaultdict

from jupyter_gpu.monitor import clock
from jupyter_gpu.monitor.readings import Sample
from jupyter_gpu.runs import store
from jupyter_gpu.runs.database import Database

DAY = 24 * 60  # minutes

Minute = tuple[int, float | None, float | None]  # since the epoch; peak memory and mean load, in %


def host_name() -> str:
    """The host's name among the devices. A card's is its UUID."""
    return f"host {platform.node()}"


def add(database: Database, sample: Sample) -> None:
    """Merges the sample into its minute, and drops what is more than a day old."""
    minute, host = int(sample.time // 60), sample.host
    rows = [(host_name(), _percent(host.memory_used, host.memory_total), host.cpu)]
    for gpu in sample.gpus:
        if gpu.uuid and not gpu.error:
            rows.append((gpu.uuid, _percent(gpu.memory_used, gpu.memory_total), gpu.utilization))
    with database.writing() as connection:
        # Arithmetic on NULL gives NULL, so each coalesce falls back on the value that is known.
        connection.executemany(
            """INSERT INTO minutes VALUES (?, ?, ?, ?, 1)
            ON CONFLICT (minute, device) DO UPDATE SET
                memory = coalesce(max(memory, excluded.memory), memory, excluded.memory),
                utilization = coalesce(
                    (utilization * samples + excluded.utilization) / (samples + 1),
                    utilization,
                    excluded.utilization
                ),
                samples = samples + 1""",
            [(minute, *row) for row in rows],
        )
        connection.execute("DELETE FROM minutes WHERE minute <= ?", (minute - DAY,))
        store.prune(connection)


def last_day(database: Database) -> dict[str, list[Minute]]:
    """By device, oldest first. A minute in which nothing was read has no entry."""
    found: defaultdict[str, list[Minute]] = defaultdict(list)
    with database.reading() as connection:
        for device, minute, memory, utilization in connection.execute(
            """SELECT device, minute, round(memory, 1), round(utilization, 1) FROM minutes
            WHERE minute > ? ORDER BY minute""",
            (clock.now() // 60 - DAY,),
        ):
            found[device].append((minute, memory, utilization))
    return dict(found)


def _percent(part: int | None, whole: int | None) -> float | None:
    return None if part is None or not whole else 100 * part / whole
