from __future__ import annotations

from jupyter_gpu.monitor.host import HostMeter
from jupyter_gpu.server import reader


def test_without_a_gpu_the_page_is_told_why(local_nvml):
    local_nvml.load("t4", copies=0)
    overview = reader.overview({}, HostMeter())
    assert (reader.gpus(), overview["processes"]) == ([], [])
    assert overview["problem"].startswith("No GPU")
