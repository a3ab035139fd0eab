"""Whole jobs, from loading to saving, with the real allocator and a host as small as Colab's.

README.md beside this file describes their form.
"""

import gc
import os
import re
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

from tests.fitting.processes import in_a_process, in_processes
from tests.support import card

pytestmark = pytest.mark.card

HERE = Path(__file__).parent
MIB = 2**20
SLACK = 32 * MIB
SIZES = re.compile(r"# card (\d+) MiB, host (\d+) MiB, cards (\d)")


def execute(source, is_fitted):
    """What the job has observed, and what it has printed."""
    head, *parts = re.split(r"^# %% (.*)\n", source, flags=re.MULTILINE)
    size, host_size, cards = map(int, SIZES.search(head).groups())
    os.environ |= {"CARD_COUNT": str(cards), "TQDM_DISABLE": "1", "XDG_CACHE_HOME": os.getcwd()}
    import torch
    from IPython.core.interactiveshell import InteractiveShell
    from torch.optim.optimizer import register_optimizer_step_post_hook

    shell, simulated, host = InteractiveShell.instance(), card.inherited(), None
    shell.user_ns["observed"], used = {}, []
    shell.run_cell("%load_ext jupyter_gpu\n" + head).raise_error()
    gc.freeze()
    with ExitStack() as stack:
        for name, cell in zip(parts[::2], parts[1::2], strict=True):
            magic = "%%fitbatch\n" if is_fitted and name.endswith(" fit") else ""
            shell.run_cell(magic + cell, store_history=True).raise_error()
            gc.collect()
            if name == "setup" and is_fitted:
                torch.cuda.empty_cache()
                for index in range(cards):
                    simulated.resize(size * MIB, index)
                host = stack.enter_context(simulated.small_host(host_size * MIB))
                register_optimizer_step_post_hook(lambda *_, host=host: used.append(host.used()))
            if host:
                used.append(host.used())
                assert max(used) < host_size * MIB + SLACK, f"{max(used) / MIB} MiB in {name}"
    return {key: np.asarray(value, float) for key, value in shell.user_ns["observed"].items()}


def assert_right(source):
    plain, fitted = in_a_process(execute, source, False), in_processes(execute, (source, True))[0]
    assert not fitted.code, fitted.stderr
    assert plain and plain.keys() == fitted.value.keys()
    for key, value in plain.items():
        np.testing.assert_allclose(fitted.value[key], value, rtol=1e-4, atol=1e-6, err_msg=key)
    return fitted.stderr


@pytest.mark.parametrize("job", sorted(HERE.glob("jobs/*.py")), ids=lambda job: job.stem)
def test_a_job_is_right(job):
    assert_right(job.read_text())


# A 7B model takes 1.8 times a T4 in float32, and Colab's host has 0.85 times the card.
PRETRAINED = """
# card 174 MiB, host 148 MiB, cards 1
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

# %% setup
name = "distilbert/distilgpt2"
AutoModelForCausalLM.from_pretrained(name)
tokenizer = AutoTokenizer.from_pretrained(name)
pipeline("text-generation", name, device="cpu")("Hello", max_new_tokens=1)

# %% always
%fitbatch on

# %% write
writer = pipeline("text-generation", name, device=0)
text = writer("The graphics card", max_new_tokens=4, do_sample=False)[0]["generated_text"]
observed["tokens"] = tokenizer(text).input_ids

# %% train
torch.manual_seed(0)
model = get_peft_model(writer.model, LoraConfig(fan_in_fan_out=True)).eval()
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-3)
ids, observed["losses"] = tokenizer(text, return_tensors="pt").input_ids.cuda(), []
for _ in range(3):
    optimizer.zero_grad()
    (loss := model(ids, labels=ids).loss).backward()
    optimizer.step()
    observed["losses"].append(loss.item())
"""


@pytest.mark.hub
def test_a_pretrained_model_writes_and_learns_on_a_card_of_half_its_size():
    said = assert_right(PRETRAINED)
    assert "each step of PeftModel fetches" in said, said
