"""As in the fast neural style example of pytorch/examples: after the call, the loop scales the
input in place to use it as a target. Plain PyTorch accepts that, since the first layer pads a copy.
Right: the plain gradients.
"""

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
model = nn.Sequential(
    nn.ReflectionPad2d(1),
    nn.Conv2d(3, 8, 3),
    *[m for _ in range(4) for m in (nn.Tanh(), nn.Conv2d(8, 8, 3, padding=1))],
    nn.Conv2d(8, 3, 1),
).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
data = [torch.rand(16, 3, 16, 16) * 4 for _ in range(4)]

# %% train
for x in data:
    x = x.to(device, copy=True)
    optimizer.zero_grad()
    y = model(x)
    F.mse_loss(y, x.div_(4)).backward()
    optimizer.step()

# %% check
observed = {}
