"""The training step that the sections measure, plain or with accumulation written by hand."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from benchmarks import workloads

LOSSES = {"built-in": "loss", "other": "other_loss"}


@dataclass(frozen=True)
class Settings:
    device: str
    models: tuple[str, ...]
    pairs: int  # timed steps of each contender
    scale: float  # multiplies every batch size but the tiny MLP's


class Training:
    def __init__(self, settings: Settings, model: str, loss: str = "built-in") -> None:
        torch.manual_seed(0)
        work = getattr(workloads, model)(settings.device)
        scale = 1 if model == "tiny_mlp" else settings.scale
        self.model, self.loss = work.model, getattr(work, LOSSES[loss])
        samples = torch.arange(int(scale * len(work.x))) % len(work.x)
        self.x, self.y = work.x[samples], work.y[samples]
        self.batch = len(self.x)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4)

    def checkpoint_blocks(self) -> None:
        """As one would by hand: each layer of a transformer, or each stage of a conv net."""
        layers = [m for m in self.model.modules() if isinstance(m, nn.TransformerEncoderLayer)]
        for block in layers or [m for m in self.model.children() if isinstance(m, nn.Sequential)]:
            block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False)

    def step(self, micro_batch: int | None = None) -> None:
        self.optimizer.zero_grad()
        if micro_batch is None:
            self.loss(self.model, self.x, self.y).backward()
        else:
            for x, y in zip(self.x.split(micro_batch), self.y.split(micro_batch), strict=True):
                (self.loss(self.model, x, y) * (len(x) / self.batch)).backward()
        self.optimizer.step()
