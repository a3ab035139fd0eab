"""Models of their real sizes on a GPU, in half of the memory that their batch needs.

The baseline is what a person would write: accumulation in the fewest micro-batches that fit, or for
BatchNorm a checkpoint on every block. Both run in one process, under the same limit.
"""

from __future__ import annotations

import contextlib
import functools
import io
import math
import statistics
import sys
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import jupyter_gpu
from benchmarks import tables
from benchmarks.devices import allocator, capped, clock, freeze_heap, settled

STEPS, SETTLED = 9, 5  # the last of them are the settled ones
ROOM = 0.5  # of what a step needs beyond weights and optimizer state


class Job(NamedTuple):
    model: nn.Module
    batch: tuple[Tensor, ...]
    loss: Callable[..., Tensor]
    blocks: tuple[nn.Module, ...] = ()  # to checkpoint, where accumulation would change the result


def _causal(model: nn.Module, rows: int, length: int) -> Job:
    x = torch.randint(model.config.vocab_size, (rows, length))
    return Job(model, (x,), lambda x: model(input_ids=x, labels=x).loss)


def llama_1b_lora() -> Job:
    from peft import LoraConfig, get_peft_model
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_key_value_heads": 8}
    config = LlamaConfig(vocab_size=128256, num_hidden_layers=16, use_cache=False, **sizes)
    model = LlamaForCausalLM(config).bfloat16()
    return _causal(get_peft_model(model, LoraConfig(target_modules="all-linear")), 8, 1024)


def gpt2() -> Job:
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(use_cache=False))
    model.loss_type = "ForCausalLM"  # what it falls back to anyway, with a warning
    return _causal(model, 32, 1024)


def bert_base() -> Job:
    from transformers import BertConfig, BertForSequenceClassification

    model = BertForSequenceClassification(BertConfig())
    batch = torch.randint(1, 30000, (64, 512)), torch.randint(2, (64,))
    return Job(model, batch, lambda x, y: model(input_ids=x, labels=y).loss)


def _classifier(model: nn.Module, blocks: tuple[nn.Module, ...] = ()) -> Job:
    batch = torch.randn(256, 3, 224, 224), torch.randint(1000, (256,))
    return Job(model, batch, lambda x, y: F.cross_entropy(model(x), y), blocks)


def vit_base() -> Job:
    from torchvision import models

    return _classifier(models.vit_b_16())


def resnet50() -> Job:
    from torchvision import models

    model = models.resnet50()
    return _classifier(model, (*model.layer1, *model.layer2, *model.layer3, *model.layer4))


JOBS = llama_1b_lora, gpt2, bert_base, vit_base, resnet50


def _step(job: Job, optimizer: torch.optim.Optimizer, parts: int = 1) -> float:
    start = clock("cuda")
    size = math.ceil(len(job.batch[0]) / parts)
    for part in zip(*(tensor.split(size) for tensor in job.batch), strict=True):
        with torch.autocast("cuda", torch.bfloat16):
            loss = job.loss(*part) * (len(part[0]) / len(job.batch[0]))
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return clock("cuda") - start


def _by_hand(job: Job, optimizer: torch.optim.Optimizer) -> tuple[str, list[float]]:
    for block in job.blocks:
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)
    for parts in [1] if job.blocks else range(2, len(job.batch[0]) + 1):
        with contextlib.suppress(torch.OutOfMemoryError):
            times = [_step(job, optimizer, parts) for _ in range(STEPS)]
            break
        optimizer.zero_grad()
    for block in job.blocks:
        del block.forward
    return "checkpoints" if job.blocks else f"{parts} micro-batches", times


def _measure(build: Callable[[], Job]) -> None:
    torch.manual_seed(0)
    with torch.device("cuda"):
        job = build()
    job.model.train()
    optimizer = torch.optim.AdamW([w for w in job.model.parameters() if w.requires_grad], 1e-5)
    _step(job, optimizer)
    base = settled("cuda")
    plain = min(_step(job, optimizer) for _ in range(3))
    limit = base + int(ROOM * (allocator("cuda").peak() - base))
    freeze_heap()
    with capped("cuda", limit):
        method, by_hand = _by_hand(job, optimizer)
        torch.cuda.empty_cache()
        with contextlib.redirect_stderr(io.StringIO()), jupyter_gpu.fitbatch() as fit:
            ours = [_step(job, optimizer) for _ in range(STEPS)]
    baseline, step = (statistics.median(times[-SETTLED:]) for times in (by_hand, ours))
    size = fit.report.sizes[-1]
    tables.row(
        *(build.__name__, f"{limit / 2**30:.1f} GiB", f"{1000 * plain:.0f} ms"),
        *(f"{method}: {1000 * baseline:.0f} ms",),
        f"{size.micro_batches} micro-batches" if size.method == "split" else size.method,
        *(f"{step / baseline:.2f}×", f"{sum(ours) - STEPS * step:.1f} s", len(fit.report.ooms)),
    )


def compare(names: list[str] | None = None) -> None:
    if not torch.cuda.is_available():
        print("\nNo figures at full size: that needs a GPU.")
        return
    columns = "Memory", "With enough", "By hand", "fitbatch", "Settled step", "Once", "OOMs"
    tables.header("Models at full size, under bfloat16 autocast", "Model", *columns)
    for build in JOBS:
        if not names or build.__name__ in names:
            _measure(build)


if __name__ == "__main__":
    compare(sys.argv[1:])
