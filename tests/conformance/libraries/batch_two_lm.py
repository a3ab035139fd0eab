"""A plain PyTorch language model at batch 2, where one row fits and two do not."""

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_default_device(device)
torch.manual_seed(0)


class LM(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(2000, 16), nn.Linear(16, 2000)
        self.body = nn.TransformerEncoderLayer(16, 2, 64, dropout=0.0, batch_first=True)

    def forward(self, ids):
        return self.head(self.body(self.embed(ids)))


model = LM()
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
batches = torch.randint(2000, (3, 2, 129))
torch.set_default_device(None)

# %% train
losses = []
for ids in batches:
    loss = F.cross_entropy(model(ids[:, :-1]).flatten(0, 1), ids[:, 1:].flatten())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())

# %% check
observed = {"losses": losses}
