"""Sandwich rule: after a warm-up, a shallow and a full pass, chosen by an imported config."""

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
data = [(torch.randn(64, 8, 16), torch.randint(0, 4, (64,))) for _ in range(10)]
import pathlib
import sys

pathlib.Path("config.py").write_text("depth = 6\n")
sys.path.insert(0, ".")
import config


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.inp, self.out = nn.Linear(16, 48), nn.Linear(48, 4)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(48, 48), nn.Tanh()) for _ in range(6))

    def forward(self, x):
        h = self.inp(x)
        for layer in self.layers[: config.depth]:
            h = h + layer(h)
        return self.out(h.mean(1))


model = Net().to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.05)

# %% train
losses = []
for step, (x, y) in enumerate(data):
    x, y = x.to(device), y.to(device)
    optimizer.zero_grad()
    extra = 0
    if step >= 4:
        config.depth = 3
        small = model(x)
        config.depth = 6
        extra = F.cross_entropy(small, y)
    out = model(x)
    loss = F.cross_entropy(out, y) + extra
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

# %% check
observed = {"losses": losses}
