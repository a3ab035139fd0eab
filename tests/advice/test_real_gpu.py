"""The questions on a CUDA card. Each test has a kernel of its own, and so a fresh CUDA."""

from __future__ import annotations

import json
import re

import pytest

pytestmark = pytest.mark.gpu
card_too = pytest.mark.card_too

MODEL = """
import torch
from torch import nn
model = nn.Sequential(nn.Linear(1024, 4096), nn.GELU(), nn.Dropout(), nn.Linear(4096, 1024)).cuda()
opt, xb = torch.optim.AdamW(model.parameters()), torch.randn(64, 1024, device="cuda")
"""


@pytest.fixture
def kernel(start_cuda_kernel):
    return start_cuda_kernel()


def test_use_gives_torch_the_chosen_card_and_knows_when_it_is_too_late(kernel, start_cuda_kernel):
    last = json.loads(kernel.run("%gpu --json").stdout)[-1]
    kernel.run("import torch")
    kernel.run(f"%gpu use {last['index']}")
    assert kernel.value("torch.cuda.device_count()") == 1
    assert kernel.value("str(torch.cuda.get_device_properties(0).uuid)") == last["uuid"][4:]

    late = start_cuda_kernel()
    late.run("import torch; torch.cuda.is_available()")
    assert "too late" in late.run("%gpu use auto", check=False).stderr


@card_too
def test_scale_times_both_devices_and_predicts_the_allocators_peak(kernel):
    kernel.run(MODEL + "state = torch.cuda.get_rng_state()")
    text = kernel.run("%gpu scale model(xb)").text
    assert "GPU samples/s" in text
    assert "Not timed" not in text
    assert "break-even" in text.lower()
    assert kernel.value("torch.equal(state, torch.cuda.get_rng_state())")
    kernel.run("""
from jupyter_gpu.advice.scale.measure import measure
predicted = measure("model(xb)", globals(), timed=False).memory.peak(8192)
torch.cuda.reset_peak_memory_stats()
for _ in range(2):
    opt.zero_grad()
    x, y = torch.randn(8192, 1024, device="cuda"), torch.randint(9, (8192,), device="cuda")
    nn.functional.cross_entropy(model(x), y).backward()
    opt.step()
""")
    assert kernel.value("predicted / torch.cuda.max_memory_allocated()") == pytest.approx(1, 0.15)


@card_too
def test_scale_steps_into_the_fused_transformer(kernel):
    kernel.run(MODEL + "layer = nn.TransformerEncoderLayer(64, 4, batch_first=True).cuda()")
    text = kernel.run("%gpu scale --inference layer(xb.view(64, 16, 64))").text
    assert "GPU samples/s" in text


@card_too
def test_an_oom_is_recorded_and_free_returns_its_memory(kernel):
    kernel.run(MODEL)
    kernel.run("def step():\n    a = torch.empty(2**28, device='cuda')\n    a.new_empty(2**40)")
    assert "OutOfMemoryError" in kernel.run("step()", check=False).traceback
    assert re.search(
        r"step\(\) .* 1\.\d GiB +\+1\.0 GiB .* 1$", kernel.run("%gpu cells").text, re.M
    )
    assert re.search(r"\(last traceback\) +cuda:0 +1.0 GiB", kernel.run("%gpu vars").text)
    assert "Freed 1.0 GiB on cuda:0" in kernel.run("%gpu free").text
    assert kernel.value("torch.cuda.memory_reserved()") < 2**28


def test_ps_accounts_for_this_kernel(kernel):
    kernel.run(MODEL)
    assert "this kernel" in kernel.run("%gpu ps").text


@card_too
def test_no_question_but_scale_starts_cuda(kernel):
    kernel.run("import torch; x = torch.ones(3)")
    for command in ("ps", "vars", "free", "cells", "use auto"):
        kernel.run(f"%gpu {command}")
    kernel.run("from jupyter_gpu.advice.choosing import cuda_has_started")
    assert kernel.value("cuda_has_started()") is False


def test_verdicts_tell_a_model_on_the_cpu_from_a_busy_card(kernel):
    kernel.run(
        "import time, torch; layer = torch.nn.Linear(4096, 4096); x = torch.ones(2048, 4096)"
    )
    loop = (
        "%%gpu --view text\nend = time.time() + 8\nwhile time.time() < end: layer(x).sum().item()"
    )
    assert "was not used" in kernel.run(loop).text
    kernel.run("layer, x = layer.cuda(), x.cuda()")
    assert not re.search("not used|too small|waited|grew", kernel.run(loop).text)
