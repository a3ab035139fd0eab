"""Gradient reversal reads a notebook variable, set just before backward()."""

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
data = [(torch.randn(64, 8, 16), torch.randint(0, 4, (64,))) for _ in range(10)]
lam = 0.0


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, g):
        return -lam * g


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.inp, self.out = nn.Linear(16, 48), nn.Linear(48, 4)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(48, 48), nn.Tanh()) for _ in range(6))

    def forward(self, x):
        h = self.inp(x)
        for layer in self.layers:
            h = h + layer(h)
        h = Reverse.apply(h)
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
    lam = step / 10
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

# %% check
observed = {"losses": losses}
