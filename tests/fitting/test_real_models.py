"""Libraries' models in the precisions that people train in, on a card where cudaMalloc fails.

Rounding differs from card to card, so the yardstick is measured: the gradient under `fitbatch` must
be as close to one in full float32 as the plain gradient is.
"""

from contextlib import contextmanager, nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import jupyter_gpu
from tests.fitting.harness import apart, flat
from tests.support import card
from tests.support.cuda import filled_but_for, peak_of

pytestmark = [pytest.mark.gpu, pytest.mark.card_too]

SMALL = bool(card.inherited())
AUTOCAST = {"float16": torch.float16, "bfloat16": torch.bfloat16, "tf32": None}


def resnet(training):
    from torchvision import models

    if SMALL:
        blocks = [models.resnet.BasicBlock(4, 4) for _ in range(12)]
        head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 10)
        model, rows, side = nn.Sequential(nn.Conv2d(3, 4, 3), *blocks, *head), 48, 32
    else:
        model, rows, side = models.resnet50(num_classes=10), 128, 224
    model.train(training).cuda()
    x, y = torch.randn(rows, 3, side, side).cuda(), torch.randint(10, (rows,)).cuda()
    return model, lambda: F.cross_entropy(model(x), y)


def bert():
    from transformers import BertConfig, BertForSequenceClassification

    small = {
        "hidden_size": 24,
        "intermediate_size": 96,
        "num_attention_heads": 1,
        "vocab_size": 999,
    }
    config = BertConfig(
        hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, **(small if SMALL else {})
    )
    model = BertForSequenceClassification(config).train().cuda()
    rows, length = (64, 32) if SMALL else (64, 384)
    mask = (torch.arange(length) < torch.randint(8, length + 1, (rows, 1))).long().cuda()
    x, y = torch.randint(1, 999, (rows, length)).cuda() * mask, torch.randint(2, (rows,)).cuda()
    return model, lambda: model(input_ids=x, attention_mask=mask, labels=y).loss


def gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    small = {"n_embd": 16, "n_head": 1, "vocab_size": 100}
    config = GPT2Config(
        resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, bos_token_id=0, eos_token_id=0,
        **(small if SMALL else {}),
    )  # fmt: skip
    model = GPT2LMHeadModel(config).train().cuda()
    x = torch.randint(config.vocab_size, (32, 64) if SMALL else (24, 1024)).cuda()
    return model, lambda: model(input_ids=x, labels=x).loss


# The model, the options, and the remedy that it must get.
JOBS = {
    "resnet_with_frozen_batchnorm": (lambda: resnet(False), {}, "split"),
    "resnet": (lambda: resnet(True), {}, "recompute"),
    "bert": (bert, {}, "split"),
    "gpt2": (gpt2, {}, "split"),
}


@contextmanager
def tf32(allowed):
    backends = torch.backends.cuda.matmul, torch.backends.cudnn
    before = [backend.allow_tf32 for backend in backends]
    try:
        for backend in backends:
            backend.allow_tf32 = allowed
        yield
    finally:
        for backend, value in zip(backends, before, strict=True):
            backend.allow_tf32 = value


def gradient(model, loss, dtype=None):
    scale = 256.0 if dtype is torch.float16 else 1.0
    with torch.autocast("cuda", dtype) if dtype else nullcontext():
        value = loss()
    (value * scale).backward()
    found = flat(weight.grad for weight in model.parameters()) / scale
    model.zero_grad()
    return found


@pytest.mark.parametrize("precision", AUTOCAST)
@pytest.mark.parametrize("name", JOBS)
def test_a_model_trains_through_failures_of_cuda_malloc(name, precision):
    build, options, remedy = JOBS[name]
    torch.manual_seed(0)
    job, plain = build(), []
    with tf32(False):
        reference = gradient(*job)
    with tf32(precision == "tf32"):
        need = peak_of(lambda: plain.append(gradient(*job, AUTOCAST[precision])))
        with filled_but_for(0.75 * need), jupyter_gpu.fitbatch(**options) as fit:
            fitted = [gradient(*job, AUTOCAST[precision]) for _ in range(3 if SMALL else 5)]
    errors = [apart(each, reference) for each in (*plain, *fitted)]
    methods = sorted({size.method for size in fit.report.sizes})
    print(f"MEASURED {name} | {precision} | {len(fit.report.ooms)} | {', '.join(methods)}", end="")
    print(f" | {errors[0]:.1e} | {max(errors[1:]):.1e}")
    assert fit.report.ooms and fit.report.exact
    assert fit.report.paged_bytes < 10 * need, "what else fills the card stays there"
    assert fit.report.sizes[-1].method == remedy, fit.report
    assert max(errors[1:]) < 2 * errors[0] + 1e-3
