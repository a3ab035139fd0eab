import time

import pytest

from jupyter_gpu.monitor.sampler import Sampler
from tests.support.kernel import wait_until


@pytest.fixture
def sampler(local_nvml):
    sampler = Sampler()
    yield sampler
    local_nvml.hang(False)
    sampler.close()


def test_a_sample_is_fresh(sampler, local_nvml):
    for degrees in (50, 60):
        local_nvml.set(temperature_c=degrees)
        assert sampler.sample().gpus[0].temperature == degrees


def test_it_samples_only_while_someone_subscribes(sampler, local_nvml):
    seen = []
    stops = [sampler.subscribe(lambda _: 1 / 0, 0.01), sampler.subscribe(seen.append)]
    wait_until(lambda: len(seen) >= 3)
    for stop in stops:
        stop()
    sampler.sample()
    local_nvml.record()
    time.sleep(0.2)
    assert local_nvml.calls() == []


def test_a_driver_that_hangs_is_waited_for_once(sampler, local_nvml):
    local_nvml.hang()
    assert sampler.sample(timeout=0.1) is None
    assert sampler.sample(timeout=1000) is None
    local_nvml.hang(False)
    assert wait_until(sampler.sample).gpus[0].name == "Tesla T4"
