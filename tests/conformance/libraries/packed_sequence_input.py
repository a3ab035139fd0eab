"""An LSTM that is given a PackedSequence made outside the model."""

# %% setup
import random

import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_default_device(device)
torch.manual_seed(0)
random.seed(0)
np.random.seed(0)


def mlp(i, o, h=96):
    return nn.Sequential(
        nn.Linear(i, h),
        nn.Tanh(),
        nn.Linear(h, h),
        nn.Tanh(),
        nn.Linear(h, h),
        nn.Tanh(),
        nn.Linear(h, h),
        nn.Tanh(),
        nn.Linear(h, o),
    )


B, T, D, C, STEPS = 32, 24, 16, 5, 6


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = mlp(D, D), nn.Linear(D, C)
        self.e = nn.Embedding(50, D)
        self.rnn = nn.GRU(D, D, batch_first=True)

    def forward(self, p):
        return self.head(self.rnn(p._replace(data=self.body(p.data)))[1][-1])


def batch(lo=4):
    n = torch.randint(lo, T + 1, (B,))
    ids = torch.randint(1, 50, (B, T)) * (torch.arange(T) < n[:, None])
    return (ids, n), torch.randint(0, C, (B,))


data = [batch() for _ in range(STEPS)]
model = Net()
opt = torch.optim.SGD([p for p in model.parameters() if p.requires_grad], lr=0.05)
torch.set_default_device(None)

# %% train
losses = []
for i, (x, y) in enumerate(data):
    opt.zero_grad()
    loss = F.cross_entropy(
        model(
            nn.utils.rnn.pack_padded_sequence(
                model.e(x[0]), x[1].cpu(), batch_first=True, enforce_sorted=False
            )
        ),
        y,
    )
    loss.backward()
    opt.step()
    losses.append(loss.item())


# %% check
observed = {"losses": losses}
