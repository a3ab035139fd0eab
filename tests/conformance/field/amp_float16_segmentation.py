"""Mixed precision on dense outputs, whose sums pass float16's range."""

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
model = nn.Sequential(
    nn.Conv2d(1, 4, 1),
    *[m for _ in range(5) for m in (nn.GELU(), nn.Conv2d(4, 4, 1))],
    nn.Conv2d(4, 1, 1),
).to(device)
nn.init.constant_(model[-1].bias, -5)
images, masks = (
    torch.randn(8, 1, 128, 128).to(device),
    (torch.rand(8, 1, 128, 128) < 0.1).float().to(device),
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
scaler = torch.amp.GradScaler(device, init_scale=256)

# %% train
for _ in range(3):
    optimizer.zero_grad()
    with torch.autocast(device, torch.float16):
        loss = F.binary_cross_entropy_with_logits(model(images), masks)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()

# %% check
observed = {"loss": loss.item()}
