"""A context manager from an imported module damps the branches for one pass, every fourth step."""

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
data = [(torch.randn(64, 8, 16), torch.randint(0, 4, (64,))) for _ in range(10)]
import pathlib
import sys

pathlib.Path("config.py").write_text(
    "import contextlib\nscale = 1.0\n@contextlib.contextmanager\n"
    "def damped(value):\n    global scale\n    old, scale = scale, value\n"
    "    yield\n    scale = old\n"
)
sys.path.insert(0, ".")
import config


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.inp, self.out = nn.Linear(16, 48), nn.Linear(48, 4)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(48, 48), nn.Tanh()) for _ in range(6))

    def forward(self, x):
        h = self.inp(x)
        for layer in self.layers:
            h = h + config.scale * layer(h)
        return self.out(h.mean(1))


model = Net().to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.05)

# %% train
losses = []
for step, (x, y) in enumerate(data):
    x, y = x.to(device), y.to(device)
    optimizer.zero_grad()
    with config.damped(0.5 if step % 4 == 3 else 1.0):
        out = model(x)
    loss = F.cross_entropy(out, y)
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

# %% check
observed = {"losses": losses}
