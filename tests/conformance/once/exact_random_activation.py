"""RReLU draws, though it is tagged as pointwise, and here it follows a layer that looks like a
head.
"""

# %% setup
import torch
import torch.nn as nn

torch.manual_seed(0)
data = [(torch.randn(512, 16), None) for _ in range(5)]
model = nn.Sequential(
    nn.Linear(16, 2048),
    nn.RReLU(),
    nn.Unflatten(1, (8, 256)),
    nn.Conv1d(8, 8, 3, padding=1),
    nn.BatchNorm1d(8),
    nn.Tanh(),
).to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.05)

# %% train
for step, (x, y) in enumerate(data):
    optimizer.zero_grad()
    (model(x.to(device)) - 0.5).square().mean().backward()
    optimizer.step()

# %% check
observed = {}
