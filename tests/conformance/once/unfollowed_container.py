"""The model counts steps in the notebook's own dataclass(slots=True)."""

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
data = [(torch.randn(64, 8, 16), torch.randint(0, 4, (64,))) for _ in range(10)]
from dataclasses import dataclass


@dataclass(slots=True)
class State:
    step: int = 0


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.inp, self.out = nn.Linear(16, 48), nn.Linear(48, 4)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(48, 48), nn.Tanh()) for _ in range(6))
        self.state = State()

    def forward(self, x):
        h = self.inp(x)
        self.state.step += 1
        scale = min(1.0, self.state.step / 20)
        for layer in self.layers:
            h = h + scale * layer(h)
        return self.out(h.mean(1))


model = Net().to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.05)

# %% train
losses = []
for step, (x, y) in enumerate(data):
    x, y = x.to(device), y.to(device)
    optimizer.zero_grad()
    out = model(x)
    loss = F.cross_entropy(out, y)
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

# %% check
observed = {"losses": losses, "counter": model.state.step}
