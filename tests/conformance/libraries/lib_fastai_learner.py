"""fastai Learner.fit on TensorImage batches with a plain convnet that has no BatchNorm or
dropout.
"""

# %% setup
import torch
from fastai.vision.all import *

torch.set_default_dtype(torch.float32)
set_seed(3, reproducible=True)
items = [(TensorImage(torch.randn(3, 24, 24) + i % 2), TensorCategory(i % 2)) for i in range(80)]
dls = DataLoaders.from_dsets(items[:64], items[64:], bs=32, num_workers=0, device=device)
model = nn.Sequential(
    *[nn.Sequential(nn.Conv2d(a, 8, 3, 1, 1), nn.GELU()) for a in (3, 8, 8, 8, 8)],
    nn.AdaptiveAvgPool2d(1),
    nn.Flatten(),
    nn.Linear(8, 2),
)
learn = Learner(dls, model, loss_func=CrossEntropyLossFlat(), opt_func=SGD, metrics=accuracy)

# %% train
with learn.no_bar(), learn.no_logging():
    learn.fit(2, 0.1)

# %% check
observed = {"values": [list(v) for v in learn.recorder.values]}
