"""A 3D U-Net whose Dice loss is a module, with one-hot targets that only the loss holds."""

# %% setup
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(11)
CLASSES = 6
scans = [(torch.randn(8, 1, 8, 8, 8), torch.randint(CLASSES, (8, 8, 8, 8))) for _ in range(4)]


def block(before, after):
    return nn.Sequential(nn.Conv3d(before, after, 3, padding=1), nn.GroupNorm(2, after), nn.GELU())


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.bottom, self.up = block(1, 8), block(8, 8), block(16, 8)
        self.head = nn.Conv3d(8, CLASSES, 1)

    def forward(self, x):
        skip = self.down(x)
        low = F.interpolate(self.bottom(F.max_pool3d(skip, 2)), scale_factor=2)
        return self.head(self.up(torch.cat([skip, low], 1)))


class DiceLoss(nn.Module):
    def forward(self, logits, labels):
        target = F.one_hot(labels, CLASSES).movedim(-1, 1).to(logits.dtype)
        shares, axes = logits.softmax(1), (0, 2, 3, 4)
        overlap = (shares * target).sum(axes)
        return 1 - (2 * overlap / (shares + target).sum(axes)).mean()


model, criterion = UNet().to(device), DiceLoss()
optimizer = torch.optim.SGD(model.parameters(), 0.1)

# %% train
losses = []
for volumes, labels in scans:
    optimizer.zero_grad()
    loss = criterion(model(volumes.to(device)), labels.to(device))
    loss.backward()
    optimizer.step()
    losses.append(loss.item())

# %% check
observed = {"losses": losses}
