"""Weights, gradients and AdamW's state are 1.25 times the card. A later plain cell saves the
optimizer.
"""

# card 400 MiB, host 260 MiB, cards 1
import torch
from torch import nn

# %% setup
torch.manual_seed(0)
layers = [nn.Linear(576, 1728) if i % 2 == 0 else nn.Linear(1728, 576) for i in range(26)]
model = nn.Sequential(nn.Embedding(12000, 576), *layers).cuda()
del layers
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
batches = torch.randint(12000, (3, 4)).cuda()


def train():
    for x in batches:
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
    return loss.item()


# %% train fit
observed["loss"] = train()

# %% save
torch.save(optimizer.state_dict(), "optimizer.pt")
observed["state"] = [
    float(s["exp_avg"].norm())
    for s in torch.load("optimizer.pt", "cpu", mmap=True)["state"].values()
]

# %% again fit
observed["later"] = train()
