"""Temporary changes are taken back, in order, however their block ends."""

import threading
from types import SimpleNamespace

import pytest

from jupyter_gpu import patching
from jupyter_gpu.patching import Patched, Replaced, Undo


def test_leaving_a_block_ends_those_that_an_interrupt_left_open_inside_it():
    done, depth = [], patching.depth()
    with Undo(lambda: done.append("outer")):
        Undo(lambda: done.append("inner")).__enter__()
    assert done == ["inner", "outer"] and patching.depth() == depth


def test_an_action_that_is_interrupted_is_run_again_and_one_that_fails_is_not():
    errors, depth = [KeyboardInterrupt, ValueError], patching.depth()

    def action():
        raise errors.pop(0)

    with pytest.raises(KeyboardInterrupt), Undo(action):
        pass
    with pytest.raises(ValueError):
        patching.settle(depth)
    assert patching.depth() == depth


def test_replaced_values_come_back_unless_they_were_overwritten():
    home = {"a": 1, "b": 2}
    with Replaced([(home, key, object()) for key in "abc"]):
        home["b"] = "theirs"
    assert home == {"a": 1, "b": "theirs"}


def test_an_inherited_attribute_is_inherited_again_afterwards():
    class Child(SimpleNamespace):
        pass

    with Patched([(Child, "__repr__", lambda self: "patched")]):
        assert repr(Child()) == "patched"
    assert "__repr__" not in vars(Child)


def test_one_threads_undo_never_runs_anothers():
    def work():
        with Undo(lambda: done.append("theirs")):
            entered.set()
            may_end.wait()

    done, entered, may_end = [], threading.Event(), threading.Event()
    thread = threading.Thread(target=work)
    with Undo(lambda: done.append("ours")):
        thread.start()
        entered.wait()
    early = list(done)
    may_end.set()
    thread.join()
    assert early == ["ours"] and done == ["ours", "theirs"]
