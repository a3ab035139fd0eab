"""The main thread runs a bare loop, and a second thread plays the weather and watches it."""

from __future__ import annotations

import _thread
import itertools
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from jupyter_gpu.advice import cooling
from jupyter_gpu.advice.cooling import Cooling, parse_temperature
from jupyter_gpu.monitor.sampler import Sampler
from tests.support.fake_nvml import NOT_SUPPORTED
from tests.support.kernel import wait_until


class Loop:
    def __init__(self):
        self.steps, self.said = 0, []
        self.sampler = Sampler()
        self.sampler.subscribe(lambda sample: None, 0.02)
        self.cooling = Cooling(80, self.sampler, self.said.append)

    def run(self, script):
        def guarded():
            try:
                script()
            except BaseException:
                self.sampler.close()  # or the loop would stay paused, and hide the failure
                raise

        with ThreadPoolExecutor(1) as pool, self.cooling:
            finished = []
            outcome = pool.submit(guarded)
            outcome.add_done_callback(finished.append)
            while not finished:
                self.steps += 1
        outcome.result()

    def is_waiting(self):
        frame = sys._current_frames()[threading.main_thread().ident]
        return frame.f_code.co_name == "_wait"

    def take_samples(self):
        for _ in range(4):
            self.sampler.sample()

    def assert_runs(self):
        self.take_samples()
        steps = self.steps
        wait_until(lambda: self.steps > steps, "the loop to run")

    def assert_paused(self):
        wait_until(self.is_waiting, "a pause")
        steps = self.steps
        self.take_samples()
        time.sleep(0.15)
        assert self.steps == steps


@pytest.fixture
def loop(local_nvml):
    local_nvml.load("t4", copies=2)
    made = Loop()
    yield made
    local_nvml.hang(False)
    made.sampler.close()


def test_it_pauses_above_the_limit_and_resumes_five_below(loop, local_nvml):
    def script():
        for degrees, check in [
            (80, loop.assert_runs),
            (81, loop.assert_paused),
            (76, loop.assert_paused),
            (75, loop.assert_runs),
            (79, loop.assert_runs),
            (90, loop.assert_paused),
            (60, loop.assert_runs),
        ]:
            local_nvml.set(1, temperature_c=degrees)
            check()

    loop.run(script)
    assert loop.said[:2] == ["Paused: GPU 1 is at 81 °C, resuming at 75 °C.", "Resumed."]
    kinds = itertools.groupby(mark.kind for mark in loop.sampler.history.marks())
    assert [kind for kind, _ in kinds] == ["pause", "resume"] * 2
    assert "2 times" in loop.cooling.summary()


def test_a_hot_card_that_this_process_cannot_see_does_not_pause_it(loop, local_nvml, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    local_nvml.set(1, temperature_c=95)
    loop.take_samples()
    loop.run(loop.assert_runs)
    assert loop.cooling.summary() is None


@pytest.mark.parametrize("fault", ["fails", "hangs"])
def test_a_sensor_that_stops_answering_ends_the_pause(loop, local_nvml, monkeypatch, fault):
    def script():
        local_nvml.set(0, temperature_c=90)
        loop.assert_paused()
        steps = loop.steps
        if fault == "hangs":
            monkeypatch.setattr(cooling, "_STALE_S", 0.5)
            loop.take_samples()
            local_nvml.hang()
        else:
            local_nvml.fail(NOT_SUPPORTED, gpu=0)
        wait_until(lambda: loop.steps > steps, "the loop to run")

    loop.run(script)
    assert [mark.kind for mark in loop.sampler.history.marks()][-1] == "resume"


@pytest.fixture
def interruptible():
    """A shell starts its background jobs with interrupts ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_an_interrupt_gets_through_a_pause(loop, local_nvml, interruptible):
    def script():
        local_nvml.set(0, temperature_c=90)
        loop.assert_paused()
        _thread.interrupt_main()  # as on Windows, where no signal is sent

    with pytest.raises(KeyboardInterrupt):
        loop.run(script)
    loop.take_samples()
    assert not loop.cooling.paused


def test_another_thread_cannot_be_paused(loop):
    with ThreadPoolExecutor(1) as pool, pytest.raises(ValueError, match="main thread"):
        pool.submit(loop.cooling.__enter__).result()


def test_a_script_needs_neither_ipython_nor_signals(nvml):
    script = """
import signal, sys, threading
for name in ("signal", "setitimer", "pthread_kill", "SIGALRM", "SIGUSR1"):
    delattr(signal, name)
from jupyter_gpu.advice.cooling import Cooling
with Cooling("80C") as cooling:
    while not cooling.pauses:
        pass
print(threading.active_count(), "IPython" in sys.modules, "torch" in sys.modules)
"""
    nvml.set(temperature_c=85)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], env=nvml.env, **pipes) as child:
        try:
            assert child.stderr.readline().startswith("Paused: GPU 0 is at 85")
            nvml.set(temperature_c=70)
            assert child.communicate(timeout=60)[0] == "1 False False\n"
        finally:
            child.kill()


@pytest.mark.parametrize("text", ["80", "80C", "80c", "80 °C", "80.0", 80])
def test_ways_to_write_a_limit(text):
    assert parse_temperature(text) == 80


@pytest.mark.parametrize("text", ["hot", "176F", "176", "8", "-80", "nan", "", True])
def test_bad_limits(text):
    with pytest.raises(ValueError, match=f"{text!r} is not a temperature limit: .* 80 or 80C"):
        parse_temperature(text)
