"""Which errors count as running out of memory, and that all others pass through.

The messages in oom-messages.jsonl carry their `origin`. Their `action` is model-labelled.
"""

import json
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _push_mode

import jupyter_gpu
from jupyter_gpu import oom
from jupyter_gpu.fitting.utils import errors, internals
from tests.fitting import harness
from tests.fitting.harness import CANNOT, ROUNDING, Job, Net

LINES = Path(__file__).with_name("oom-messages.jsonl").read_text(encoding="utf-8").splitlines()
RECORDS = [json.loads(line) for line in LINES]
CUDA_OOM = RECORDS[0]["message"]


def error_of(record):
    """Classes that need a GPU or a library are made up, with their names and their bases."""
    module, _, name = record["type"].rpartition(".")
    known = {
        "OutOfMemoryError": torch.OutOfMemoryError,
        "RuntimeError": RuntimeError,
        "MemoryError": MemoryError,
        "ValueError": ValueError,
    }
    base = {"_ArrayMemoryError": MemoryError, "OutOfResources": Exception}.get(name, RuntimeError)
    return (known.get(name) or type(name, (base,), {"__module__": module}))(record["message"])


def first(action):
    return next(record for record in RECORDS if record["action"] == action)


@pytest.mark.parametrize("record", RECORDS, ids=lambda record: record["action"])
def test_a_known_message_is_classified(record):
    assert oom.classify(error_of(record)) == record["action"]


def test_the_figures_of_a_message_are_read():
    figures = errors.Figures.of(torch.OutOfMemoryError(CUDA_OOM))
    read = [figures.requested, figures.free, figures.capacity, figures.ours]
    assert [size / 2**30 for size in read] == pytest.approx([7.45, 3.24, 14.56, 8.40 + 2.80])


def test_under_a_limit_only_what_it_leaves_is_free():
    native = (
        "CUDA out of memory. Tried to allocate 128.00 MiB. GPU 0 has a total capacity of 1024.00 "
        "MiB of which 930.00 MiB is free. 100.00 MiB allowed; Of the allocated memory 90.00 MiB "
        "is allocated by PyTorch, and 4.00 MiB is reserved by PyTorch but unallocated."
    )
    asynchronous = (
        "Allocation on device 0 would exceed allowed memory. (out of memory)\n"
        "Currently allocated     : 94.00 MiB\nRequested               : 128.00 MiB\n"
        "Device limit            : 1024.00 MiB\nFree (according to CUDA): 930.00 MiB\n"
        "PyTorch limit (set by user-supplied memory fraction)\n     : 100.00 MiB"
    )
    for text in (native, asynchronous):
        figures = errors.Figures.of(torch.OutOfMemoryError(text))
        assert [n >> 20 for n in (figures.free, figures.limit, figures.total)] == [6, 100, 1024]


class Raising(TorchDispatchMode):
    """An operator on more than half of a job's batch raises, as its kernel would."""

    def __init__(self, make_error):
        super().__init__()
        self._make_error = make_error

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.gelu.default and len(args[0]) > 16:
            raise self._make_error()
        return func(*args, **(kwargs or {}))


def assert_survived(monkeypatch, make_error):
    job = Job()
    monkeypatch.setattr(internals, "insert_dispatch_mode", _push_mode)  # above the one that raises
    with Raising(make_error), jupyter_gpu.fitbatch() as fit:
        job.run()
    assert fit.report.ooms and job.distance(Job().run()) < ROUNDING


@pytest.mark.parametrize("library", ["CUBLAS", "CUDNN"])
def test_a_library_that_had_no_room_for_its_handle_is_survived(monkeypatch, library):
    text = f"CUDA error: {library}_STATUS_NOT_INITIALIZED when calling `create(handle)`"
    assert_survived(monkeypatch, lambda: RuntimeError(text))


class Failing(Net):
    def __init__(self, make_error):
        super().__init__()
        raised = []
        self.make_error, self.raised = make_error, lambda: raised

    def forward(self, x):
        self.raised().append(self.make_error())
        raise self.raised()[-1]


@pytest.mark.parametrize("action", ["retry", "probe", "ambiguous"])
def test_a_memory_error_of_any_wording_is_survived(monkeypatch, action):
    assert_survived(monkeypatch, lambda: error_of(first(action)))


@pytest.mark.parametrize(
    "make_error",
    [lambda: error_of(first("never")), lambda: ValueError("out of memory"), KeyboardInterrupt],
    ids=["device_assert", "value_error", "interrupt"],
)
@pytest.mark.parametrize("options", [{}, {"batch_size": 8}], ids=["splitting", "whole_block"])
def test_another_error_passes_untouched(capsys, make_error, options):
    job, before = Job(lambda: Failing(make_error)), harness.torch_state()
    with pytest.raises(type(make_error())) as caught:
        for attempt in jupyter_gpu.fitbatch(**options):
            with attempt:
                job.run()
    assert job.model.raised() == [caught.value]
    assert caught.value.__context__ is None and not vars(caught.value)
    assert "x" in caught.traceback[-1].locals, "%debug needs the frames' variables"
    assert capsys.readouterr().err == ""
    assert not attempt.report.ooms and not attempt.report.refusal
    assert not harness.changes(before, harness.torch_state())


@pytest.mark.parametrize("micro_batch", [None, 4])
def test_a_shape_error_reads_as_it_does_plainly(capsys, micro_batch):
    job = Job()
    job.y = job.y[:-1]
    with pytest.raises(ValueError) as plain:
        job.step()
    with pytest.raises(ValueError) as fitted, jupyter_gpu.fitbatch(micro_batch=micro_batch):
        job.step()
    assert str(fitted.value) == str(plain.value)
    assert CANNOT not in capsys.readouterr().err


def test_a_bug_in_the_model_reads_as_it_does_plainly_when_asked_to_split(capsys):
    job = Job()
    job.x = job.x[..., :3]
    with pytest.raises(RuntimeError) as plain:
        job.step()
    with pytest.raises(RuntimeError) as fitted, jupyter_gpu.fitbatch(micro_batch=4):
        job.step()
    assert str(fitted.value) == str(plain.value)
    assert CANNOT not in capsys.readouterr().err


@pytest.mark.parametrize("action", ["retry", "probe", "ambiguous"])
def test_a_forward_that_raises_an_oom_itself_is_not_run_again(capped, action):
    job = Job(lambda: Failing(lambda: error_of(first(action))), rows=256, length=2)
    with pytest.raises(RuntimeError) as caught, jupyter_gpu.fitbatch() as fit:
        job.run()
    assert job.model.raised() == [caught.value]
    assert bool(fit.report.refusal) == (action != "ambiguous"), "that one may not be about memory"


@pytest.mark.parametrize(("action", "words"), [("host", "RAM"), ("loader", "DataLoader")])
def test_a_shortage_that_splitting_cannot_help_is_explained_and_not_retried(capped, action, words):
    job = Job(lambda: Failing(lambda: error_of(first(action))))
    with pytest.raises((RuntimeError, MemoryError)) as caught, jupyter_gpu.fitbatch() as fit:
        job.run()
    assert job.model.raised() == [caught.value]
    assert fit.report.refusal.startswith(CANNOT) and words in fit.report.refusal
