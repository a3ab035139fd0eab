"""The record's file: its limits, its format, and processes that share it or die."""

import os
import random
import sqlite3
import subprocess
import sys
from contextlib import closing, nullcontext
from dataclasses import replace

import pytest

from jupyter_gpu.monitor import clock
from jupyter_gpu.monitor.readings import Gpu, Host, Mark, Sample
from jupyter_gpu.monitor.trace import Trace
from jupyter_gpu.runs import curves, minutes, pending, store
from jupyter_gpu.runs.database import Database, RecordError
from jupyter_gpu.runs.owner import Owner
from jupyter_gpu.runs.run import Run
from tests.support.kernel import wait_until

WRITES_FOREVER = """
import itertools, os, sys, time
from pathlib import Path
from jupyter_gpu.runs import store
from jupyter_gpu.runs.database import Database
from jupyter_gpu.runs.owner import Owner
from jupyter_gpu.runs.run import Run
database, owner = Database(Path(sys.argv[1]), patience=60), Owner.this_process()
for n in itertools.count():
    run = Run(str(os.getpid()), n, "train()", 0, time.time(), notebook="/a.ipynb", owner=owner)
    store.save(database, run, bytes([n % 256]) * 50_000)
    time.sleep(0.01)
"""


@pytest.fixture
def database(tmp_path):
    return Database(tmp_path / "odd ?#% name" / "runs.sqlite", patience=60)


def run(key, age=0, **facts):
    return Run(key, 1, "train()", 0, clock.now() - age, **{"state": "finished", **facts})


def noisy(time):
    gpus = (
        Gpu(n, "H100", f"GPU-{n:036}", random.randrange(2**36), 2**36, 0, random.random() * 100)
        for n in range(8)
    )
    return Sample(time, tuple(gpus), Host(random.random() * 100, random.randrange(2**40), 2**40))


def test_reading_creates_nothing_and_only_the_user_may_read_what_is_written(database):
    assert store.latest(database) == [] and not database.path.parent.exists()
    store.save(database, run("a"), None)
    folder = database.path.parent
    assert [path.stat().st_mode & 0o077 for path in (folder, *folder.iterdir())] == [0, 0, 0]


def test_kernels_that_write_at_once_and_are_killed_leave_whole_runs_that_died(database):
    command = [sys.executable, "-c", WRITES_FOREVER, database.path]
    writers = [subprocess.Popen(command) for _ in range(8)]
    try:
        wait_until(lambda: sum(each.cell >= 3 for each in store.latest(database)) == 8)
        assert {each.state for each in store.latest(database)} == {"running"}
        assert store.take_untold_deaths(database, "/a.ipynb", None) == []
    finally:
        for writer in writers:
            writer.kill()
    # Not yet waited for, they are zombies.
    wait_until(lambda: {each.state for each in store.latest(database)} == {"died"})
    assert [writer.wait() for writer in writers] == [-9] * 8
    for each in store.latest(database):
        assert store.find(database, each.number)[1] == bytes([each.cell % 256]) * 50_000
    assert store.take_untold_deaths(database, "/b.ipynb", None) == []
    assert len(store.take_untold_deaths(database, "/a.ipynb", None)) == 8
    assert store.take_untold_deaths(database, "/a.ipynb", None) == []


def test_a_reused_pid_is_no_sign_of_life_and_another_machine_is_judged_by_its_silence(database):
    ours = Owner.this_process()
    far = replace(ours, machine="elsewhere")
    cases = {
        "slow": (ours, 900, "running"),
        "reused": (replace(ours, born=ours.born - 5), 0, "died"),
        "far": (far, 20, "running"),
        "silent": (far, 90, "died"),
    }
    for key, (owner, age, _) in cases.items():
        store.save(database, run(key, age, state="running", owner=owner), None)
    found = {each.key: each.state for each in store.latest(database)}
    assert found == {key: state for key, (_, _, state) in cases.items()}


def test_pending_files_count_only_once_their_kernel_is_gone(tmp_path, monkeypatch):
    monkeypatch.setenv("JUPYTER_DATA_DIR", str(tmp_path))
    database, ours = Database(), Owner.this_process()
    gone = replace(ours, born=ours.born - 5)
    pending.leave(run("alive", state="running", owner=ours))
    pending.leave(run("of a forked child", state="running", owner=replace(gone, pid=1)))
    pending.leave(replace(run("short", owner=gone), started=clock.now() - 1))
    pending.leave(run("long", owner=gone))
    pending.leave(run("cut short", state="running", owner=gone))
    folder = database.path.with_name("pending-1")
    with (folder / "cut short").open("a") as file:
        file.write('{"key": "cut')
    for name in ("just opened", "never written"):
        (folder / name).touch()
    os.utime(folder / "never written", (0, 0))
    found = {each.key: each.state for each in store.latest(database)}
    assert found == {"long": "finished", "cut short": "died"}
    assert {path.name for path in folder.iterdir()} == {"alive", "just opened"}


def test_the_oldest_runs_go_at_the_limits_of_age_and_size(database):
    store.save(database, run("too old", age=31 * 86400), None)
    store.save(database, run("old", age=29 * 86400), None)
    assert [each.key for each in store.latest(database)] == ["old"]
    for n in range(12):
        store.save(database, run(str(n)), bytes(4_000_000))
        assert database.path.stat().st_size <= store.MOST_BYTES
    assert [each.key for each in store.latest(database)] == list(map(str, range(11, 3, -1)))


def test_a_day_of_eight_cards_takes_under_two_mebibytes(database, monkeypatch, record_property):
    start = clock.now() // 60 * 60
    trace = Trace(noisy(start))
    with database.writing() as connection:  # as one transaction, or this would wait for the disk
        monkeypatch.setattr(database, "writing", lambda: nullcontext(connection))
        for minute in range(minutes.DAY + 120):
            minutes.add(database, sample := noisy(start + minute * 60))
            trace.add(sample)
        monkeypatch.undo()
    trace.mark([Mark(sample.time, "oom")] * 600)
    store.save(database, run("day"), packed := curves.pack(trace))
    size = sum(path.stat().st_size for path in database.path.parent.iterdir())
    record_property("bytes", f"{size} in all, {len(packed)} of curves")
    assert size < 2 * 2**20 and len(packed) < 20_000
    assert [len(rows) for rows in minutes.last_day(database).values()] == [minutes.DAY] * 9
    unpacked, totals = curves.unpack(packed)
    assert totals == trace.totals() and totals.ooms == 600
    assert unpacked.totals().peaks == totals.peaks


def test_a_minute_has_its_peak_memory_and_its_mean_load(database):
    start = clock.now() // 60 * 60
    for used, load in ((10, 20), (80, 70), (None, None), (30, 45)):
        gpu = Gpu(0, uuid="GPU-a", memory_used=used, memory_total=100, utilization=load)
        minutes.add(database, Sample(start, (gpu, Gpu(1, uuid="GPU-b", error="lost")), Host()))
    found = minutes.last_day(database)
    assert found == {
        "GPU-a": [(start // 60, 80, 45)],
        minutes.host_name(): [(start // 60, None, None)],
    }


@pytest.mark.parametrize("fault", ["has format 2", "not a database"])
def test_a_file_of_another_format_or_kind_is_named_and_left_alone(database, fault):
    store.save(database, run("a"), None)
    with closing(sqlite3.connect(database.path)) as connection:
        connection.execute("PRAGMA user_version = 2")
    if fault == "not a database":
        database.path.write_text("my notes " * 100)
    before = database.path.read_bytes()
    for attempt in (lambda: store.latest(database), lambda: store.save(database, run("b"), None)):
        with pytest.raises(RecordError, match=f"runs.sqlite.*{fault}"):
            attempt()
    assert database.path.read_bytes() == before
