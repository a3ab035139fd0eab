"""Glow-style ActNorm, which sets its shift and scale from the first batch through .data."""

# %% setup

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_default_device(device)
torch.manual_seed(0)


def convnet(norm=nn.Identity):
    return nn.Sequential(
        *[nn.Sequential(nn.Conv2d(a, 8, 3, 1, 1), norm(8), nn.GELU()) for a in (3, 8, 8, 8, 8, 8)]
    )


class ActNorm(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.shift, self.scale = (
            nn.Parameter(torch.zeros(1, c, 1, 1)),
            nn.Parameter(torch.ones(1, c, 1, 1)),
        )
        self.register_buffer("ready", torch.tensor(0))

    def forward(self, x):
        if self.ready.item() == 0:
            with torch.no_grad():
                self.shift.data.copy_(-x.mean((0, 2, 3), keepdim=True))
                self.scale.data.copy_(1 / (x.std((0, 2, 3), keepdim=True) + 1e-6))
            self.ready.fill_(1)
        return self.scale * (x + self.shift)


model = nn.Sequential(convnet(ActNorm), nn.Conv2d(8, 3, 1))
loader = torch.utils.data.DataLoader(torch.randn(96, 3, 10, 10) + torch.randn(96, 3, 1, 1), 32)
optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.3)
torch.set_default_device(None)

# %% train
log = []
for x in loader:
    x = x.to(device)
    loss = 0.1 * F.mse_loss(model(x), x)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    log.append(loss.item())

# %% check
observed = {"log": log}
