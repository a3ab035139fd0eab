"""Opacus DP-SGD: make_private adds per-sample gradient hooks, clipping and noise to a
plain loop.
"""

# %% setup
import torch
import torch.nn as nn
from opacus import PrivacyEngine

torch.manual_seed(0)
model = nn.Sequential(
    nn.Conv2d(1, 8, 3, padding=1),
    nn.ReLU(),
    *[m for _ in range(3) for m in (nn.Conv2d(8, 8, 3, padding=1), nn.Tanh())],
    nn.AdaptiveAvgPool2d(2),
    nn.Flatten(),
    nn.Linear(32, 3),
).to(device)
y = torch.randint(0, 3, (120,))
x = torch.randn(120, 1, 14, 14) + 0.3 * y.view(-1, 1, 1, 1)
engine = PrivacyEngine()
model, optimizer, loader = engine.make_private(
    module=model,
    optimizer=torch.optim.SGD(model.parameters(), 0.1),
    noise_multiplier=0.1,
    max_grad_norm=1.0,
    data_loader=torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x, y), 40),
)

# %% train
log = []
for images, labels in loader:
    optimizer.zero_grad()
    loss = nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
    loss.backward()
    optimizer.step()
    log.append(loss.item())

# %% check
observed = {"log": log}
