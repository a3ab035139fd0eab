"""Each block keeps its last attention map, which a later cell plots."""

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.attention = nn.Linear(32, 32), nn.Linear(32, 32), None
        self.mlp = nn.Sequential(nn.Linear(32, 128), nn.GELU(), nn.Linear(128, 32))

    def forward(self, h):
        p = (self.q(h) @ self.k(h).mT).softmax(-1)
        self.attention = p.detach()
        return h + self.mlp(p @ h)


data = [(torch.randn(32, 24, 32), torch.randint(5, (32,))) for _ in range(5)]
model = nn.Sequential(*(Block() for _ in range(8)), nn.Flatten(), nn.Linear(24 * 32, 5)).to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.001)

# %% train
for step, (x, y) in enumerate(data):
    optimizer.zero_grad()
    F.cross_entropy(model(x.to(device)), y.to(device)).backward()
    optimizer.step()

# %% check
observed = {"maps": [block.attention.square().sum() for block in model[:8]]}
