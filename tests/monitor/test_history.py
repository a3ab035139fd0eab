import pytest

from jupyter_gpu.monitor.history import History
from jupyter_gpu.monitor.readings import Gpu, Host, Mark, Sample
from jupyter_gpu.monitor.trace import Trace


def sample(time, **fields):
    return Sample(time, (Gpu(0, **fields),), Host())


def test_a_week_stays_bounded_and_keeps_its_peak_and_its_mean():
    history, week = History(), range(0, 7 * 86400, 10)
    for time in week:
        history.add(sample(time, memory_used=900 if time == 5000 else 100, utilization=time % 20))
    kept = history.samples()
    assert len(kept) <= 3600 + 1024
    assert sum(s.count for s in kept) == len(week)
    (peak,) = [s for s in kept if s.gpus[0].memory_used == 900]
    assert 5000 <= peak.time < 6000
    assert sum(s.gpus[0].utilization * s.count for s in kept) / len(week) == pytest.approx(5)
    assert [s.time for s in history.samples(since=week[-3])] == list(week[-3:])


def test_each_mark_is_new_once():
    history = History(marks=3)
    history.mark("oom")
    seen, marks = history.marks_after(0)
    assert [mark.kind for mark in marks] == ["oom"]
    for label in "abcd":
        history.mark("pause", label)
    seen, marks = history.marks_after(seen)
    assert [mark.label for mark in marks] == ["b", "c", "d"]
    assert history.marks_after(seen) == (5, [])


def test_totals_weigh_by_time_and_cut_out_lulls():
    trace = Trace(sample(0, utilization=99, energy=1000, memory_used=1))
    trace.add(sample(3, utilization=100, energy=1300, memory_used=7))
    trace.resume(sample(500, utilization=0, energy=9000, memory_used=2))
    trace.add(sample(501, utilization=20, energy=9050, memory_used=2))
    totals = trace.totals()
    assert (totals.seconds, totals.utilization, totals.energy) == (4, 80, 350)
    assert totals.peaks == {0: 7}


def test_energy_comes_from_power_where_there_is_no_counter():
    trace = Trace(sample(0, power=50))
    trace.add(sample(4, power=50))
    assert (trace.totals().energy, trace.totals().utilization) == (200, None)


def test_a_cell_shorter_than_the_drivers_window_has_no_means():
    trace = Trace(sample(0, utilization=90, power=50))
    trace.add(sample(0.2, utilization=90, power=50))
    assert (trace.totals().utilization, trace.totals().energy) == (None, None)


@pytest.mark.parametrize(("later", "expected"), [(80, None), (90, 90)])
def test_torchs_peak_counts_only_if_it_rose(later, expected):
    trace = Trace(sample(0, tensors_peak=80))
    trace.add(sample(1, tensors_peak=later))
    assert trace.totals().tensors_peak == expected


def test_a_clock_set_back_does_not_turn_the_trace_back():
    trace = Trace(sample(100))
    for time in (101, 50, 51):
        trace.add(sample(time))
    assert [point.time for point in trace.points] == [0, 1, 1, 2]


def test_marks_stay_bounded_and_are_all_counted():
    trace = Trace(sample(0))
    for time in range(1, 3001):
        trace.add(sample(time))
        trace.mark([Mark(time - 0.5, "pause"), Mark(time, "resume"), Mark(time, "oom")])
    assert len(trace.ooms) + len(trace.pauses) <= 512
    assert (trace.totals().ooms, trace.totals().paused) == (3000, 1500)
