"""A kernel that takes raw pointers, as Triton's and bitsandbytes' do. Not for a real card."""

# %% setup
import ctypes

import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(1)


class Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, h):
        out = torch.empty(h.shape, device=h.device)
        ctypes.memmove(out.data_ptr(), h.data_ptr(), h.nbytes)
        ctx.save_for_backward(h)
        return out.sin()

    @staticmethod
    def backward(ctx, g):
        (h,) = ctx.saved_tensors
        out = torch.empty(h.shape, device=h.device)
        ctypes.memmove(out.data_ptr(), h.data_ptr(), h.nbytes)
        return g * out.cos()


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(6, 48)
        self.rest = nn.Sequential(
            *[m for _ in range(5) for m in (nn.Tanh(), nn.Linear(48, 48))], nn.Linear(48, 5)
        )

    def forward(self, x):
        h = self.first(x)
        h = Copy.apply(h - h.mean(0))
        return self.rest(h)


model = Net().to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
data = [
    (torch.randn(48, 40, 6).to(device), torch.randint(5, (48, 40)).to(device)) for _ in range(5)
]

# %% train
for x, y in data:
    optimizer.zero_grad()
    F.cross_entropy(model(x).flatten(0, 1), y.flatten()).backward()
    optimizer.step()

# %% check
observed = {}
