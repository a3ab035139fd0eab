"""A tagger that packs its input, and pads its LSTM's output to the longest sequence."""

# %% setup
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn, self.head = (
            nn.Embedding(50, 16),
            nn.LSTM(16, 16, 2, batch_first=True, bidirectional=True),
            nn.Linear(48, 3),
        )

    def forward(self, ids, lengths):
        packed = pack_padded_sequence(
            self.embed(ids), lengths.cpu(), batch_first=True, enforce_sorted=False
        )
        out, (hidden, _) = self.rnn(packed)
        padded, _ = pad_packed_sequence(out, batch_first=True)
        return self.head(torch.cat([padded.mean(1), hidden[-1]], 1))


model = Net().to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
data = [
    (
        torch.randint(50, (48, 24)).to(device),
        torch.randint(2, 20 + i, (48,)),
        torch.randint(3, (48,)).to(device),
    )
    for i in range(4)
]

# %% train
log = []
for ids, lengths, y in data:
    optimizer.zero_grad()
    loss = F.cross_entropy(model(ids, lengths), y)
    loss.backward()
    optimizer.step()
    log.append(loss.item())

# %% check
observed = {"log": log}
