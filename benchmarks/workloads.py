"""The models that the benchmarks train, each with one batch of random data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass
class Workload:
    model: nn.Module
    x: Tensor
    y: Tensor
    loss: Callable[[nn.Module, Tensor, Tensor], Tensor]  # a built-in mean loss
    other_loss: Callable[[nn.Module, Tensor, Tensor], Tensor]  # a mean that no library knows


def _builtin(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return F.cross_entropy(model(x).flatten(0, -2), y.flatten())


def focal(logits: Tensor, y: Tensor) -> Tensor:
    picked = logits.log_softmax(-1).gather(-1, y.unsqueeze(-1))
    return -((1 - picked.exp()) ** 2 * picked).mean()


def transformer(
    device: str = "cpu", batch: int = 32, depth: int = 4, width: int = 128, tokens: int = 64
) -> Workload:
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True)
    body = nn.TransformerEncoder(layer, depth, enable_nested_tensor=False)
    model = nn.Sequential(nn.Embedding(256, width), body, nn.Linear(width, 256)).to(device)
    x, y = torch.randint(256, (2, batch, tokens), device=device)
    return Workload(model, x, y, _builtin, lambda m, x, y: focal(m(x), y))


def small_transformer(device: str = "cpu") -> Workload:
    return transformer(device, depth=3, width=96, tokens=48)


def conv_net(device: str = "cpu", batch: int = 64) -> Workload:
    def stage(inputs: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, 32, 3, padding=1), nn.GroupNorm(4, 32), nn.ReLU())

    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)
    model = nn.Sequential(stage(3), *(stage(32) for _ in range(5)), *head).to(device)
    x, y = torch.randn(batch, 3, 32, 32, device=device), torch.randint(10, (batch,), device=device)
    return Workload(model, x, y, _builtin, lambda m, x, y: focal(m(x), y))


def hugging_face(device: str = "cpu", batch: int = 32) -> Workload:
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=256, n_positions=64, n_embd=128, n_layer=4, n_head=4,
        resid_pdrop=0.0, embd_pdrop=0.0, attn_pdrop=0.0, bos_token_id=0, eos_token_id=0,
    )  # fmt: skip
    x = torch.randint(256, (batch, 64), device=device)
    model = GPT2LMHeadModel(config).to(device)
    model.loss_type = "ForCausalLM"  # what it falls back to anyway, with a warning
    return Workload(
        model,
        x,
        x.clone(),
        lambda m, x, y: m(input_ids=x, labels=y).loss,
        lambda m, x, y: focal(m(input_ids=x).logits, y),
    )


def tiny_mlp(device: str = "cpu", batch: int = 32) -> Workload:
    layers = nn.Linear(4, 100), nn.ReLU(), nn.Linear(100, 100), nn.ReLU(), nn.Linear(100, 1)
    return Workload(
        nn.Sequential(*layers).to(device),
        torch.randn(batch, 4, device=device),
        torch.randn(batch, 1, device=device),
        lambda m, x, y: F.mse_loss(m(x), y),
        lambda m, x, y: (m(x) - y).cosh().log().mean(),
    )


def batchnorm_net(device: str = "cpu", batch: int = 32) -> Workload:
    """Not one of WORKLOADS: accumulation changes its gradient, so it is for recomputation."""

    def stage(inputs: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU())

    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)
    blocks = (nn.Sequential(stage(32), stage(32)) for _ in range(8))
    model = nn.Sequential(stage(3), *blocks, *head).to(device)
    x, y = torch.randn(batch, 3, 24, 24, device=device), torch.randint(10, (batch,), device=device)
    return Workload(model, x, y, _builtin, lambda m, x, y: focal(m(x), y))


WORKLOADS = {build.__name__: build for build in (transformer, conv_net, hugging_face, tiny_mlp)}
