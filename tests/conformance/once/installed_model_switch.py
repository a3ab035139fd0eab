"""A model from an installed package begins to centre its features over the batch in mid-run."""

# %% setup
import torch
import torch.nn.functional as F

torch.manual_seed(0)
import pathlib
import sys

pathlib.Path("site-packages").mkdir()
pathlib.Path("site-packages/their_model.py").write_text("""
import types
from torch import nn
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.cfg, self.head = types.SimpleNamespace(centre=False), nn.Linear(16, 5)
        self.body = nn.Sequential(
            nn.Linear(4, 16), *[m for _ in range(5) for m in (nn.GELU(), nn.Linear(16, 16))]
        )
    def forward(self, x):
        h = self.body(x).mean(1)
        return self.head(h - h.mean(0) if self.cfg.centre else h)
""")
sys.path.insert(0, str(pathlib.Path("site-packages").resolve()))
from their_model import Net

data = [(torch.randn(32, 64, 4) + torch.randn(32, 1, 4), torch.randint(5, (32,))) for _ in range(8)]
model = Net().to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.05)

# %% train
for step, (x, y) in enumerate(data):
    optimizer.zero_grad()
    model.cfg.centre = step >= 5
    F.cross_entropy(model(x.to(device)), y.to(device)).backward()
    optimizer.step()

# %% check
observed = {}
