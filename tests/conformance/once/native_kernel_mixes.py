"""A Function whose kernel takes its addresses below Python, as a pybind extension does, and mixes
the samples.
"""

# %% setup
import torch
import torch.nn as nn
import torch.nn.functional as F

torch.manual_seed(0)
import ctypes

import numpy as np


def memory(tensor):
    address = torch._C.TensorBase.data_ptr(tensor)
    return np.ctypeslib.as_array(
        ctypes.cast(address, ctypes.POINTER(ctypes.c_double)), tuple(tensor.shape)
    )


def centred(x):
    x, out = x.contiguous(), torch.empty_like(x, memory_format=torch.contiguous_format)
    memory(out)[:] = memory(x) - memory(x).mean(0)
    return out


class Centre(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: centred(x))
    backward = staticmethod(lambda ctx, g: centred(g))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(32, 32) for _ in range(12))

    def forward(self, x):
        for layer in self.layers:
            x = Centre.apply(layer(x)).tanh()
        return x


data = [
    (torch.randn(512, 32) + torch.linspace(-3, 3, 512)[:, None], torch.randint(32, (512,)))
    for _ in range(4)
]
model = Net().to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.05)

# %% train
for step, (x, y) in enumerate(data):
    optimizer.zero_grad()
    F.cross_entropy(model(x.to(device)), y.to(device)).backward()
    optimizer.step()

# %% check
observed = {}
