"""A recurrent cell called once for each time step, with the losses summed for one backward."""

# %% setup
import torch
from torch import nn

torch.manual_seed(6)


class Cell(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix, self.carry, self.out = nn.Linear(4, 32), nn.Linear(64, 32), nn.Linear(32, 1)

    def forward(self, x, edges, h):
        own = self.mix(x).tanh()
        heard = torch.zeros_like(own).index_add(0, edges[1], (own + h)[edges[0]].tanh())
        h = self.carry(torch.cat([own, heard / 6], 1)).tanh()
        return self.out(h).squeeze(1), h


net = Cell().to(device)
optimizer = torch.optim.SGD(net.parameters(), 1e-2)
edges, frames, targets = (
    t.to(device)
    for t in (torch.randint(100, (2, 600)), torch.randn(30, 100, 4), torch.randn(30, 100))
)

# %% train
costs = []
for epoch in range(3):
    cost, h = 0, torch.zeros(100, 32, device=device)
    for x, y in zip(frames, targets):
        guess, h = net(x, edges, h)
        cost = cost + (guess - y).square().mean()
    cost.backward()
    optimizer.step()
    optimizer.zero_grad()
    costs.append(cost.item())

# %% check
observed = {"costs": costs}
