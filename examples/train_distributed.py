"""DistributedDataParallel through out-of-memory errors, with a different budget on each rank.

    torchrun --nproc-per-node 2 examples/train_distributed.py

It uses nccl if every rank can have a GPU, and gloo on the CPU otherwise. The budgets stand in for
unequal cards, such as one that also drives a display: in your own script, `fitbatch()` is enough.
"""

import copy
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parameters_to_vector

import jupyter_gpu

BUDGETS = "300MB", "150MB"  # a step needs about 400 MB
STEPS = 3


def train(model: nn.Module, points: torch.Tensor, labels: torch.Tensor, name: str) -> torch.Tensor:
    """An ordinary DDP loop. Returns the weights."""
    parallel = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(parallel.parameters(), lr=0.05)
    for step in range(1, STEPS + 1):
        optimizer.zero_grad()
        loss = cross_entropy(parallel(points), labels)
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0:
            print(f"{name}, step {step} of {STEPS}: loss {loss.item():.5f}", flush=True)
    return parameters_to_vector(model.parameters()).detach()


def main() -> None:
    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank = dist.get_rank()

    torch.manual_seed(rank)  # each rank has its own data, and DDP copies the weights of rank 0
    points = torch.randn(32768, 2, device=device)
    labels = (points.prod(dim=1) > 0).long()
    blocks = [nn.Sequential(nn.Linear(128, 128), nn.LayerNorm(128), nn.GELU()) for _ in range(8)]
    model = nn.Sequential(nn.Linear(2, 128), *blocks, nn.Linear(128, 2)).to(device)

    plain = train(copy.deepcopy(model), points, labels, "plain")
    budget = BUDGETS[rank % len(BUDGETS)]
    with jupyter_gpu.fitbatch(max_memory=budget) as fit:
        weights = train(model, points, labels, "fitbatch")

    difference = (weights - plain).abs().max().item()
    print(
        f"Rank {rank}, with {budget}: {fit.report}\n"
        f"  Largest difference from the plain weights: {difference:.0e}\n",
        end="",
        flush=True,
    )
    dist.destroy_process_group()
    assert difference < 1e-4


if __name__ == "__main__":
    if "LOCAL_RANK" not in os.environ:
        raise SystemExit(f"Start this with: torchrun --nproc-per-node 2 {__file__}")
    main()
