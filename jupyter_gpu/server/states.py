"""Each notebook's state, from the record of runs and from what the server sees of its kernel."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from jupyter_gpu.monitor import clock
from jupyter_gpu.runs import store
from jupyter_gpu.runs.database import Database, RecordError
from jupyter_gpu.runs.owner import this_machine
from jupyter_gpu.runs.run import UNDER_WAY, Run
from jupyter_gpu.server.kernels import Kernel
from jupyter_gpu.views.runs import details, took

_DAY_S = 86400
_MOST_READ = 300
_MOST_RUNS = 10  # of a notebook
_ORDER = "died", "failed", "paused", "running", "interrupted", "finished", "idle"


def read(kernels: Iterable[Kernel], root: str) -> dict[str, object]:
    """The notebooks with a kernel, and those under `root` that ran something in the last day."""
    try:
        runs, problem = store.latest(Database(), most=_MOST_READ), None
    except RecordError as error:
        runs, problem = [], f"The record cannot be read. {error}"
    open_ones = {kernel.notebook: kernel for kernel in kernels if kernel.notebook}
    by_path: defaultdict[str, list[Run]] = defaultdict(list, {path: [] for path in open_ones})
    for run in runs:
        path = _path(run, open_ones, root)
        kernel = open_ones.get(path or "")
        # What its kernel ran on Friday is still a notebook's state on Monday.
        is_of_its_kernel = kernel and kernel.name == Path(run.kernel or "").name
        if path and (is_of_its_kernel or clock.now() - run.seen < _DAY_S):
            by_path[path].append(run)
    notebooks = [_notebook(path, own, open_ones.get(path)) for path, own in by_path.items()]
    notebooks.sort(key=lambda each: (_ORDER.index(str(each["state"])), str(each["path"])))
    return {"notebooks": notebooks, "problem": problem}


def _path(run: Run, open_ones: dict[str, Kernel], root: str) -> str | None:
    """As the server names it. The runs of other servers' folders are not this one's to show."""
    if run.owner and run.owner.machine == this_machine():
        for path, kernel in open_ones.items():
            if kernel.pid == run.owner.pid and kernel.name == Path(run.kernel or "").name:
                return path  # it may have been renamed since
    if run.notebook and Path(run.notebook).is_relative_to(root):
        return Path(run.notebook).relative_to(root).as_posix()
    return None


def _notebook(path: str, runs: Sequence[Run], kernel: Kernel | None) -> dict[str, object]:
    runs = sorted(runs, key=lambda run: run.state not in UNDER_WAY)  # otherwise newest first
    latest = runs[0] if runs else None
    is_under_way = latest is not None and latest.state in UNDER_WAY
    # A busy kernel may be in a short cell, or may not have loaded the extension.
    is_unrecorded = kernel and kernel.is_busy and (latest is None or kernel.since > latest.seen)
    if latest and (is_under_way or not is_unrecorded):
        state, since = str(latest.state), latest.since
    else:
        assert kernel  # a notebook is listed for a run or for a kernel
        state, since = "running" if kernel.is_busy else "idle", kernel.since
    is_idle = kernel and not kernel.is_busy and not is_under_way
    return {
        "path": path,
        "state": state,
        "since": since,
        "idle_since": kernel.since if kernel and is_idle else None,
        "runs": list(map(_run, runs[:_MOST_RUNS])),
    }


def _run(run: Run) -> dict[str, object]:
    return {
        "key": run.key,
        "number": run.number,
        "cell": run.cell,
        "source": run.source,
        "state": run.state,
        "since": run.since,
        "seconds": run.seconds,
        "took": took(run),
        "details": details(run),
        "notes": run.notes,
    }
