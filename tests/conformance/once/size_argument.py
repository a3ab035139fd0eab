"""The model is given a torch.Size, as ProphetNet's position embeddings are. Right: split, with the
plain gradients.
"""

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)


def layers():
    return nn.Sequential(
        nn.Linear(8, 48),
        *[m for _ in range(4) for m in (nn.Tanh(), nn.Linear(48, 48))],
        nn.Linear(48, 4),
    )


data = [(torch.randn(48, 30, 8).to(device), torch.randn(48, 30, 4).to(device)) for _ in range(4)]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = layers()

    def forward(self, x, shape):
        return self.layers(x).view(-1, *shape)


model = Net().to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

# %% train
for x, y in data:
    optimizer.zero_grad()
    F.mse_loss(model(x, y.shape[1:]), y).backward()
    optimizer.step()

# %% check
observed = {}
