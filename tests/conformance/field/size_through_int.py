"""The forward treats a full batch differently, and the size passes through int()."""

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(1)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(6, 48)
        self.rest = nn.Sequential(
            *[m for _ in range(5) for m in (nn.Tanh(), nn.Linear(48, 48))], nn.Linear(48, 5)
        )

    def forward(self, x):
        h = self.first(x)
        if int(x.shape[0]) == 48:
            h = 1.5 * h
        return self.rest(h)


model = Net().to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
data = [
    (torch.randn(48, 40, 6).to(device), torch.randint(5, (48, 40)).to(device)) for _ in range(5)
]

# %% train
for x, y in data:
    optimizer.zero_grad()
    F.cross_entropy(model(x).flatten(0, 1), y.flatten()).backward()
    optimizer.step()

# %% check
observed = {}
