"""The monitor on a real driver."""

import csv
import json
import os
import subprocess
from dataclasses import asdict

import pytest

from jupyter_gpu.monitor.snapshot import read_gpus

pytestmark = pytest.mark.gpu

MIB = 2**20

# Asks CUDA's driver whether anyone has started it, which asking does not do.
CUDA_STARTED = """
import ctypes, sys
def cuda_started():
    driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    return driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != 3  # NOT_INITIALIZED
"""


@pytest.fixture
def kernel(start_cuda_kernel):
    return start_cuda_kernel(**{k: v for k, v in os.environ.items() if k == "CUDA_VISIBLE_DEVICES"})


def test_readings_agree_with_nvidia_smi():
    fields = "index,name,uuid,memory.total,memory.used,temperature.gpu"
    command = ["nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader,nounits"]
    ours = [asdict(gpu) for gpu in read_gpus()]
    lines = subprocess.check_output(command, text=True).splitlines()
    for gpu, row in zip(ours, csv.reader(lines, skipinitialspace=True), strict=True):
        assert [str(gpu["index"]), gpu["name"], gpu["uuid"]] == row[:3]
        checks = [("memory_total", MIB, 1), ("memory_used", MIB, 64), ("temperature", 1, 5)]
        for (key, unit, slack), text in zip(checks, row[3:], strict=True):
            if text.isdigit():
                assert gpu[key] / unit == pytest.approx(int(text), abs=slack)
            else:
                assert gpu[key] is None


@pytest.mark.card_too
def test_monitoring_does_not_start_cuda(kernel):
    kernel.run(CUDA_STARTED + "import torch")
    for cell in ("%gpu", "%gpu watch", "%%gpu --view chart\nimport time; time.sleep(2)"):
        kernel.run(cell)
    assert kernel.value("(cuda_started(), torch.cuda.is_initialized())") == (False, False)


@pytest.mark.card_too
def test_this_kernels_tensors_are_on_the_right_card_and_no_other_gets_a_context(kernel):
    kernel.run("import torch\nn = torch.cuda.device_count() - 1")
    run = kernel.run("%%gpu\nx = torch.ones(2**28, dtype=torch.uint8, device=f'cuda:{n}')")
    assert "peak tensors 256 MiB" in run.text
    (gpu,) = [g for g in json.loads(kernel.run("%gpu --json").stdout) if g["kernel_tensors"]]
    assert (gpu["cuda_index"], gpu["kernel_tensors"]) == (kernel.value("n"), 2**28)
    assert not kernel.value("any(torch._C._cuda_hasPrimaryContext(i) for i in range(n))")
