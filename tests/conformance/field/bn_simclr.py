"""SimCLR: two views concatenated, a BatchNorm encoder and projection head, and the InfoNCE loss."""

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F
from torchvision.models.resnet import BasicBlock

torch.set_default_device(device)
torch.manual_seed(0)
model = nn.Sequential(
    nn.Conv2d(3, 8, 3, 1, 1),
    *[BasicBlock(8, 8) for _ in range(4)],
    nn.AdaptiveAvgPool2d(1),
    nn.Flatten(),
    nn.Linear(8, 16),
    nn.BatchNorm1d(16),
    nn.ReLU(),
    nn.Linear(16, 8),
)
optimizer = torch.optim.SGD(model.parameters(), 0.05)
loader = torch.utils.data.DataLoader(torch.randn(48, 3, 12, 12), 16)
torch.set_default_device(None)

# %% train
log = []
for x in loader:
    z = F.normalize(model(torch.cat([x + 0.1 * torch.randn_like(x), x.flip(-1)]).to(device)), dim=1)
    sim = z @ z.T / 0.2
    sim.masked_fill_(torch.eye(len(z), dtype=torch.bool, device=device), -9e15)
    loss = F.cross_entropy(sim, torch.arange(len(z), device=device).roll(len(x)))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    log.append(loss.item())

# %% check
observed = {"log": log}
