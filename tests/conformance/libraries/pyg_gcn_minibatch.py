"""PyG graph classification: GCN layers and mean pooling on mini-batches of 32 small graphs."""

# %% setup
import torch
import torch.nn.functional as F
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader
from torch_geometric.nn import GCNConv, global_mean_pool

torch.manual_seed(0)
loader = DataLoader(
    [
        Data(
            x=torch.randn(30 + i % 9, 32),
            edge_index=torch.randint(0, 30, (2, 200)),
            y=torch.tensor([i % 3]),
        )
        for i in range(96)
    ],
    32,
)


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.convs = torch.nn.ModuleList([GCNConv(32, 32) for _ in range(3)])
        self.head = torch.nn.Linear(32, 3)

    def forward(self, data):
        x = data.x
        for conv in self.convs:
            x = conv(x, data.edge_index).relu()
        return F.log_softmax(self.head(global_mean_pool(x, data.batch)), dim=1)


model = Net().to(device)
optimizer = torch.optim.Adam(model.parameters(), 0.01, weight_decay=5e-4)

# %% train
log = []
for data in loader:
    data = data.to(device)
    optimizer.zero_grad()
    loss = F.nll_loss(model(data), data.y)
    loss.backward()
    optimizer.step()
    log.append(loss.item())

# %% check
observed = {"log": log}
