"""Sizes and strategies from given figures, with no model and no device."""

from types import SimpleNamespace

from jupyter_gpu.fitting.batching import Cost
from jupyter_gpu.fitting.planning import Shortage, Site, Strategy, Use
from jupyter_gpu.fitting.planning.plans import Role

BATCH = 64  # each sample is one unit of work
COST = Cost(1000, 100, peak=100, saved=80, largest=10, outputs=0, main_output=0, width=1, shares={})


def site_with(room, batchnorm=False):
    site = Site()
    spec = SimpleNamespace(cost=COST, terms=0, linear=True, random=False, batchnorm=batchnorm)
    spec.makers, spec.has_head = (), False
    site.memory.failed(BATCH, Shortage(room, 1, True), in_backward=False)
    return site, lambda: site.split(spec, BATCH, BATCH, Role.MODEL, trained=True, counted=False)


def test_the_size_is_what_the_room_leaves_beside_the_fixed_cost():
    _, plan = site_with(1000 + 17 * 100)
    assert (len(plan().chunks), plan().size) == (4, 16)


def test_a_wrong_estimate_ends_at_the_smallest_size_and_then_goes_through_the_strategies():
    site, plan = site_with(10**9, batchnorm=True)
    tried = [plan()]
    while site.tighten(tried[-1], Shortage(10**9, 1, True), in_backward=False):
        tried.append(plan())
    sizes = [each.size for each in tried]
    assert sizes[:-1] == sorted(set(sizes), reverse=True) and sizes[-1] == 8 and len(tried) < 10
    assert [each.strategy for each in tried[-2:]] == [Strategy.NONE, Strategy.CHECKPOINT]
    assert [each.last for each in tried[-2:]] == [False, True]


def test_the_size_grows_with_the_room_but_not_for_a_little():
    site, plan = site_with(1000 + 9 * 100)
    before = plan().size
    site.grow(2100)
    assert plan().size == before == 8
    site.grow(1000 + 33 * 100)
    assert plan().size == 32


def test_another_run_starts_from_the_sizes_and_not_from_the_bets():
    site, plan = site_with(2700)
    plan()
    site.one_pass.step_ended(lambda: True)
    later = site.lessons()
    assert later.memory.room == 2700 and later.memory is not site.memory
    assert (site.one_pass.defer, later.one_pass.defer) == (Use.ON, Use.OFF)


def test_a_bet_that_was_lost_is_not_made_again():
    bets = Site().one_pass
    bets.step_ended(lambda: True)
    assert (bets.defer, bets.early) == (Use.ON, Use.ON)
    bets.placeholders_were_no_use(), bets.forbid_early()
    bets.step_ended(lambda: True), bets.backward_started(True, None)
    assert (bets.defer, bets.early) == (Use.NEVER, Use.NEVER)
