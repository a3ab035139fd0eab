"""A label for each node, in batches of graphs."""

# %% setup
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import (
    GATConv,
)

graphs = [
    Data(
        x=torch.randn(n, 16),
        edge_index=torch.randint(n, (2, 5 * n)),
        edge_attr=torch.randn(5 * n, 32),
        y=torch.tensor([n % 3]),
        kind=torch.randint(3, (n,)),
    )
    for n in torch.randint(20, 40, (96,)).tolist()
]
loader = DataLoader(graphs, 32)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = GATConv(16, 16, heads=4), GATConv(64, 3, heads=8, concat=False)

    def forward(self, data):
        return self.second(F.elu(self.first(data.x, data.edge_index)), data.edge_index)


model = Net().to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.01)

# %% train
log = []
for data in loader:
    data = data.to(device)
    optimizer.zero_grad()
    loss = F.cross_entropy(model(data), data.kind)
    loss.backward()
    optimizer.step()
    log.append(loss.item())

# %% check
observed = {"log": log}
