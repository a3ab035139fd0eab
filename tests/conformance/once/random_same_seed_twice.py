"""Gradient caching: the batch is embedded without a graph for the loss, then again from the saved
generator state for the gradient. Right: the second pass has the first one's dropout masks, as in
the plain cell, so always_gap is 0 in every step.
"""

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(100, 32)
        self.blocks = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(32, 2, 128, dropout=0.1, batch_first=True),
            3,
            enable_nested_tensor=False,
        )

    def forward(self, ids):
        return F.normalize(self.blocks(self.words(ids)).mean(1), dim=1)


model = Encoder().to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
data = [torch.randint(100, (64, 16)).to(device) for _ in range(4)]
source = torch.cuda if device == "cuda" else torch
gaps = []

# %% train
for ids in data:
    optimizer.zero_grad()
    state = source.get_rng_state()
    with torch.no_grad():
        first = model(ids).clone().requires_grad_()
    F.cross_entropy(20 * first[:32] @ first[32:].T, torch.arange(32, device=device)).backward()
    source.set_rng_state(state)
    second = model(ids)
    second.backward(first.grad)
    gaps.append(round(((second - first).norm() / first.norm()).item(), 6))
    optimizer.step()

# %% check
print(gaps)
observed = {"always_gap": gaps}
