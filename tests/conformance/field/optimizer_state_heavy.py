"""Weights, gradients and AdamW's state are nearly all of the memory."""

# %% setup
import torch
import torch.nn as nn

torch.manual_seed(0)
model = nn.Sequential(
    *[m for _ in range(12) for m in (nn.Linear(96, 96), nn.LayerNorm(96), nn.GELU())]
).to(device)
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
x = torch.randn(8, 96).to(device)


def step():
    optimizer.zero_grad()
    (model(x) - x).square().mean().backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()


# %% train
for _ in range(4):
    step()

# %% check
step()  # a later cell without the magic goes on from the same state
observed = {"weight": model[0].weight, "state": optimizer.state_dict()["state"][0]["exp_avg"]}
