"""Grad-CAM on a batch: a forward hook and a full backward hook on the last convolution block."""

# %% setup
import torch
import torch.nn as nn

torch.set_default_dtype(torch.float32)
torch.set_default_device(device)
torch.manual_seed(0)
model = nn.Sequential(
    *[nn.Sequential(nn.Conv2d(a, 8, 3, 1, 1), nn.GELU()) for a in (3, *[8] * 8)],
    nn.AdaptiveAvgPool2d(1),
    nn.Flatten(),
    nn.Linear(8, 4),
).eval()
images, seen = torch.randn(32, 3, 24, 24), {}
model[8].register_forward_hook(lambda m, i, o: seen.update(features=o.detach()))
model[8].register_full_backward_hook(lambda m, gi, go: seen.update(slopes=go[0].detach()))
torch.set_default_device(None)

# %% train
scores = model(images.to(device))
scores.max(1).values.sum().backward()
cam = (seen["slopes"].mean((2, 3), keepdim=True) * seen["features"]).sum(1)

# %% check
observed = {"cam": cam}
