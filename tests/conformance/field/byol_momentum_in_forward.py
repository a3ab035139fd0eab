"""BYOL: the forward moves the target network towards the online one through .data, then compares
the two views.
"""

# %% setup
import copy

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_default_device(device)
torch.manual_seed(0)


def convnet(norm=nn.Identity):
    return nn.Sequential(
        *[nn.Sequential(nn.Conv2d(a, 8, 3, 1, 1), norm(8), nn.GELU()) for a in (3, 8, 8, 8, 8, 8)]
    )


class Byol(nn.Module):
    def __init__(self):
        super().__init__()
        self.online = nn.Sequential(
            convnet(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 8)
        )
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        self.predict = nn.Linear(8, 8)

    def forward(self, one, other):
        with torch.no_grad():
            for fast, slow in zip(self.online.parameters(), self.target.parameters()):
                slow.data = slow.data * 0.9 + fast.data * 0.1
            goal = self.target(other)
        return self.predict(self.online(one)), goal


model = Byol()
loader = torch.utils.data.DataLoader(torch.randn(96, 3, 10, 10) + torch.randn(96, 3, 1, 1), 32)
optimizer = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], 0.3)
torch.set_default_device(None)

# %% train
log = []
for x in loader:
    x = x.to(device)
    loss = -F.cosine_similarity(*model(x, x.flip(-1))).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    log.append(loss.item())

# %% check
observed = {"log": log}
