"""An attention decoder called once per time step, with teacher forcing at random."""

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.set_default_dtype(torch.float32)
torch.manual_seed(0)
import random

random.seed(0)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.emb, self.rnn = nn.Embedding(60, 24), nn.GRU(24, 24, batch_first=True)

    def forward(self, x):
        return self.rnn(self.emb(x))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.emb, self.W, self.U, self.v, self.rnn, self.out = (
            nn.Embedding(60, 24),
            nn.Linear(24, 24),
            nn.Linear(24, 24),
            nn.Linear(24, 1),
            nn.GRU(48, 24, batch_first=True),
            nn.Linear(24, 60),
        )

    def forward(self, token, h, keys):
        w = (
            self.v(torch.tanh(self.W(h.permute(1, 0, 2)) + self.U(keys)))
            .squeeze(2)
            .softmax(-1)
            .unsqueeze(1)
        )
        o, h = self.rnn(torch.cat([self.emb(token), w.bmm(keys)], 2), h)
        return F.log_softmax(self.out(o[:, 0]), -1), h, w


encoder, decoder = Encoder().to(device), Decoder().to(device)
opt = torch.optim.SGD([*encoder.parameters(), *decoder.parameters()], 0.5)
data = torch.randint(1, 60, (4, 64, 16))
log = []

# %% train
for x in data:
    x = x.to(device)
    opt.zero_grad()
    keys, h = encoder(x)
    token, loss = torch.zeros(len(x), 1, dtype=torch.long, device=device), 0
    for t in range(x.size(1)):
        out, h, _ = decoder(token, h, keys)
        loss += F.nll_loss(out, x[:, t])
        token = x[:, t : t + 1] if random.random() < 0.5 else out.topk(1)[1].detach()
    (loss / x.size(1)).backward()
    opt.step()
    log.append(loss.item())

# %% check
observed = {"log": log}
