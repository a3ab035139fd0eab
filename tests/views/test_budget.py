"""A day of the live view in a real kernel, fed with scripted samples and counted on the wire."""

import json
from itertools import pairwise

import pytest

# Noisy curves, with an OOM or a change of pause in every update: the dearest day there can be.
DAY = """
import random
from jupyter_gpu.monitor import clock
from jupyter_gpu.monitor.history import History
from jupyter_gpu.monitor.readings import Gpu, Host, Sample
from jupyter_gpu.views import live, screens

class Scripted:
    history, time = History(), 0
    def sample(self, timeout=None):
        gpus = tuple(
            Gpu(n, "NVIDIA RTX 4000 SFF Ada Generation", memory_used=random.randrange(2**36),
                memory_total=2**36, utilization=random.randrange(101), temperature=70, power=300)
            for n in range({gpus}))
        return Sample(self.time, gpus, Host(random.randrange(101), random.randrange(2**35), 2**36))
    def subscribe(self, callback, period):
        self.callback = callback
        return lambda: None

random.seed(0)
sampler = Scripted()
clock.now = lambda: sampler.time
screen = screens.choose(get_ipython(), {view!r}, follows_cells=False)
view = live.LiveView(sampler, sampler.sample(), screen, {interval})
update = screen.update
def announced(scene, whole=False):
    kernel = get_ipython().kernel
    kernel.session.send(kernel.iopub_socket, "tick", {{"time": sampler.time}})
    return update(scene, whole)
screen.update = announced
view.open()
for sampler.time in {times}:
    if {eventful}:
        sampler.history.mark(random.choice(["oom", "pause", "resume"]))
    sampler.callback(sampler.sample())
announced(live.compose(view._trace, live=True))
view.rest()
"""


def day(kernel, view, gpus=1, interval=None, eventful=True, times=None):
    """The number of messages, and the time and bytes of each update."""
    times = times or f"[*range(1, 1200), *range(1200, 86401, {10 if gpus == 1 else 40})]"
    options = {"view": view, "gpus": gpus, "interval": interval, "eventful": eventful}
    run = kernel.run(DAY.format(times=times, **options))
    count, updates = 0, []
    for message in run.messages:
        if message["msg_type"] == "tick":
            updates.append([message["content"]["time"], 0])
        elif message["msg_type"] not in ("status", "execute_input"):
            count += 1
            if updates:
                text = json.dumps(message["content"], ensure_ascii=False, separators=",:")
                updates[-1][1] += len(text.encode()) + sum(map(len, message["buffers"]))
    return count, updates[:-1]


@pytest.mark.parametrize(
    ("view", "gpus", "eventful"),
    [
        ("chart", 1, False),
        ("chart", 1, True),
        ("chart", 8, True),
        ("picture", 1, True),
        ("picture", 8, True),
        ("text", 1, True),
    ],
)
def test_a_day_stays_within_the_budget(kernel, record_property, view, gpus, eventful):
    count, updates = day(kernel, view, gpus, eventful=eventful)
    times, sizes = zip(*updates, strict=True)
    record_property("budget", f"{count} messages, {max(sizes)} bytes in the largest update")
    assert 500 < count <= 2000
    assert max(sizes) <= (7500 if gpus == 1 else 30000)
    gaps = [(a, b - a) for a, b in zip((0, *times), times, strict=False)]
    assert max(gap for time, gap in gaps if time < 240) <= 2
    assert max(gap for _, gap in gaps) <= 12 * 60


def test_an_interval_overrides_the_pace(kernel):
    _, updates = day(kernel, "picture", interval=600, eventful=False)
    assert [time for time, _ in updates] == list(range(600, 86401, 600))


@pytest.mark.parametrize("variable", ["COLAB_RELEASE_TAG", "KAGGLE_KERNEL_RUN_TYPE"])
def test_on_a_hosted_notebook_no_wait_exceeds_five_seconds(start_kernel, nvml, variable):
    kernel = start_kernel(nvml.env | {variable: "1"})
    _, updates = day(kernel, "picture", eventful=False, times="range(36000, 36060)")
    times = [time for time, _ in updates]
    assert len(times) > 10
    assert max(b - a for a, b in pairwise(times)) < 5
