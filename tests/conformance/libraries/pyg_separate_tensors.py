"""Graph attention and other layers, given a batch's tensors one by one."""

# %% setup
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import (
    GATConv,
    GINEConv,
    GraphConv,
    SAGEConv,
    global_add_pool,
    global_max_pool,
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
        self.attend, self.sage, self.graph = (
            GATConv(16, 8, heads=4),
            SAGEConv(32, 32),
            GraphConv(32, 32),
        )
        self.gin, self.head = (
            GINEConv(nn.Sequential(nn.Linear(32, 32), nn.ReLU())),
            nn.Linear(64, 3),
        )

    def forward(self, x, edge_index, edge_attr, batch):
        for conv in (self.attend, self.sage, self.graph):
            x = conv(x, edge_index).tanh()
        x = self.gin(x, edge_index, edge_attr)
        return self.head(torch.cat([global_add_pool(x, batch) / 30, global_max_pool(x, batch)], 1))


model = Net().to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.01)

# %% train
log = []
for data in loader:
    data = data.to(device)
    optimizer.zero_grad()
    loss = F.cross_entropy(model(data.x, data.edge_index, data.edge_attr, data.batch), data.y)
    loss.backward()
    optimizer.step()
    log.append(loss.item())

# %% check
observed = {"log": log}
