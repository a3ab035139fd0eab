"""The memory that optimizers need, found by a step on tensors that have shapes but no data."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer

from jupyter_gpu.advice.scale.tracing import Tracer
from jupyter_gpu.advice.variables import bytes_by_device


@dataclass(frozen=True)
class OptimizerMemory:
    name: str
    assumed: bool  # the user has no optimizer for this model, or one that cannot be measured
    state: int
    scratch: int  # alive only during step()


def optimizer_memory(
    optimizers: list[Optimizer], weights: list[Tensor], on_gpu: bool
) -> OptimizerMemory:
    """Of all the model's optimizers together, or of Adam if it has none."""
    each = [_memory_of(optimizer, on_gpu) for optimizer in optimizers]
    if not each:
        return _assumed(weights, on_gpu)
    counts = Counter(sorted(memory.name for memory in each))
    names = [name if count == 1 else f"{count} × {name}" for name, count in counts.items()]
    return OptimizerMemory(
        name=" and ".join(names),
        assumed=any(memory.assumed for memory in each),
        state=sum(memory.state for memory in each),
        scratch=max(memory.scratch for memory in each),  # they step one after another
    )


def _memory_of(optimizer: Optimizer, on_gpu: bool) -> OptimizerMemory:
    name = type(optimizer).__name__
    try:
        return OptimizerMemory(name, False, *_dry_step(optimizer, on_gpu))
    except Exception:  # it needs a closure, real values, or kernels of its own
        if held := bytes_by_device(list(optimizer.state.values())).total():
            return OptimizerMemory(name, False, held, 0)
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    return _assumed(weights, on_gpu)


def _assumed(weights: list[Tensor], on_gpu: bool) -> OptimizerMemory:
    adam = torch.optim.Adam([torch.empty_like(w, device="meta") for w in weights], lr=1e-3)
    for twin, weight in zip(adam.param_groups[0]["params"], weights, strict=True):
        twin.requires_grad = weight.requires_grad
    return OptimizerMemory("Adam", True, *_dry_step(adam, on_gpu))


def _dry_step(optimizer: Optimizer, on_gpu: bool) -> tuple[int, int]:
    groups, fused = [], False
    for original in optimizer.param_groups:
        group = dict(original)
        group.pop("param_names", None)
        trained = (weight for weight in original["params"] if weight.requires_grad)
        group["params"] = [torch.empty_like(weight, device="meta") for weight in trained]
        for weight in group["params"]:
            weight.grad = torch.empty_like(weight)
        fused = fused or bool(group.get("fused"))
        group.update({flag: False for flag in ("fused", "capturable") if flag in group})
        if on_gpu and group.get("foreach", False) is None:
            group["foreach"] = True  # torch's default on CUDA, which updates all weights at once
        groups.append(group)

    twin = object.__new__(type(optimizer))
    Optimizer.__init__(twin, groups, dict(optimizer.defaults))
    twin.state = defaultdict(dict)
    with Tracer() as tracer:
        twin.step()
    return tracer.live.now, 0 if fused else max(tracer.timeline, default=0) - tracer.live.now
