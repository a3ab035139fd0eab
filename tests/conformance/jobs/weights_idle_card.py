"""Two cards, as on Kaggle. The job is on the first, and needs more than that card and the host
hold.
"""

# card 260 MiB, host 24 MiB, cards 2
import torch
from torch import nn

# %% setup
torch.manual_seed(0)
model = nn.Sequential(*(m for _ in range(24) for m in (nn.Linear(1024, 1024), nn.Tanh()))).cuda()
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
batches = torch.randn(3, 4, 1024).cuda()

# %% train fit
for x in batches:
    optimizer.zero_grad()
    model(x).square().mean().backward()
    optimizer.step()
observed["weights"] = [p.norm().item() for p in model.parameters()]
