"""A vector quantizer whose frozen codebook follows the batch, assigned to .data in the forward."""

# %% setup
import random

import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_default_device(device)
torch.manual_seed(0)
random.seed(0)
np.random.seed(0)


def mlp(i, o, h=96):
    return nn.Sequential(
        nn.Linear(i, h),
        nn.Tanh(),
        nn.Linear(h, h),
        nn.Tanh(),
        nn.Linear(h, h),
        nn.Tanh(),
        nn.Linear(h, h),
        nn.Tanh(),
        nn.Linear(h, o),
    )


B, T, D, C, STEPS = 32, 24, 16, 5, 6


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = mlp(D, D), nn.Linear(D, C)
        self.emb = nn.Parameter(torch.randn(8, D) * 0.05, requires_grad=False)

    def forward(self, x):
        z = self.body(x)
        flat = z.reshape(-1, D)
        one = F.one_hot(torch.cdist(flat, self.emb).argmin(1), 8).to(z.dtype)
        q = (one @ self.emb).view_as(z)
        if self.training:
            self.emb.data = (
                0.9 * self.emb.data
                + 0.1 * (one.t() @ flat.detach()) / one.sum(0).clamp(min=1)[:, None]
            )
        return self.head((z + (q - z).detach()).mean(1)), F.mse_loss(z, q.detach())


data = [(torch.randn(B, T, D) + 0.3, torch.randint(0, C, (B,))) for _ in range(STEPS)]
model = Net()
opt = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.05)
torch.set_default_device(None)

# %% train
losses = []
for i, (x, y) in enumerate(data):
    opt.zero_grad()
    out, commit = model(x)
    loss = F.cross_entropy(out, y) + 0.25 * commit
    loss.backward()
    opt.step()
    losses.append(loss.item())


# %% check
observed = {"losses": losses}
