"""Pretrained models under a cap, against their uncapped gradients. `-rP` shows the errors."""

import gc

import pytest
import torch

import jupyter_gpu
from tests.fitting import harness
from tests.fitting.harness import ROUNDING, apart
from tests.fitting.processes import in_a_process

pytestmark = pytest.mark.hub

STEPS = 3
FLOAT32 = 1e-4


def compare(model, batch, share, steps=STEPS, **options):
    """Trains plainly, then again from the same state with a share of the memory that took."""
    capped, weights = harness.allocator(), [w for w in model.parameters() if w.requires_grad]
    optimizer, start = torch.optim.SGD(weights, lr=1e-4), harness.flat(model.parameters())
    buffers = [buffer.numpy().copy() for buffer in model.buffers()]

    def train(results):
        for _ in range(steps):
            loss = model(**batch).loss
            loss.backward()
            results.append((loss.item(), harness.flat(w.grad for w in weights)))
            optimizer.step()
            optimizer.zero_grad()
        results.append([buffer.numpy().copy() for buffer in model.buffers()])

    plain, fitted = [], []
    need = harness.peak_of(capped, lambda: train(plain))
    values = torch.from_numpy(start).split([w.numel() for w in model.parameters()])
    with torch.no_grad():
        for tensor, value in zip([*model.parameters()], values, strict=True):
            tensor.copy_(value.view_as(tensor))
        for buffer, value in zip(model.buffers(), buffers, strict=True):
            buffer.copy_(torch.from_numpy(value))
    gc.collect()
    with harness.room(capped, share * need), jupyter_gpu.fitbatch(**options) as fit:
        train(fitted)
    statistics = list(map(apart, fitted.pop(), plain.pop()))
    return {
        "gradient": max(apart(got[1], want[1]) for got, want in zip(fitted, plain, strict=True)),
        "loss": apart([got[0] for got in fitted], [want[0] for want in plain]),
        "buffers": max(statistics, default=0),
        "plain peak": need,
        "report": fit.report,
    }


def distilgpt2():
    from transformers import AutoModelForCausalLM

    harness.allocator()
    no_dropout = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), 0.0)
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", **no_dropout).train()
    for frozen in (model.transformer.wte, model.transformer.h[:3]):
        frozen.requires_grad_(False)
    for block in model.transformer.h[3:]:
        block.mlp.requires_grad_(False)
    torch.manual_seed(0)
    ids = torch.randint(5000, (8, 24))
    mask = torch.arange(24) < torch.randint(4, 25, (8, 1))
    labels = ids.masked_fill(~mask, -100)
    return compare(model, {"input_ids": ids, "attention_mask": mask.long(), "labels": labels}, 0.7)


def resnet(training, share, steps, dtype):
    from transformers import AutoModelForImageClassification

    harness.allocator()
    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").train(training)
    # The last stages have most of the weights, whose gradients would outweigh a small batch.
    model.to(dtype).resnet.encoder.stages[3 if training else 2 :].requires_grad_(False)
    torch.manual_seed(0)
    images = torch.randn((12, 3, 96, 96) if training else (8, 3, 64, 64), dtype=dtype)
    batch = {"pixel_values": images, "labels": torch.randint(1000, (len(images),))}
    return compare(model, batch, share, steps, exact=training)


def assert_right(result, tolerance=FLOAT32):
    print(*(f"{key}: {value}" for key, value in result.items()), sep="\n")
    assert result["report"].ooms and result["report"].exact
    assert result["gradient"] < tolerance
    assert result["loss"] < tolerance
    assert result["buffers"] < tolerance


@pytest.mark.long
def test_distilgpt2_with_padded_labels():
    assert_right(in_a_process(distilgpt2))


@pytest.mark.long
def test_resnet_with_batchnorm_in_eval_mode():
    """In float64: float32's rounding grows to some 1e-3 in this model's gradient."""
    assert_right(in_a_process(resnet, False, 0.6, 2, torch.float64), ROUNDING)


def test_resnet_in_train_mode_is_exact_with_half_the_memory():
    assert_right(in_a_process(resnet, True, 0.5, 2, torch.float32))
