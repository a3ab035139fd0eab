"""MONAI validation: sliding_window_inference on a MetaTensor volume, decollate_batch and
DiceMetric.
"""

# %% setup
import torch
from monai.data import MetaTensor, decollate_batch
from monai.inferers import sliding_window_inference
from monai.metrics import DiceMetric
from monai.networks.nets import UNet
from monai.transforms import AsDiscrete

torch.set_default_dtype(torch.float32)
torch.manual_seed(0)
volume = MetaTensor(torch.randn(1, 1, 32, 32, 32))
label = (volume > 0).float().to(device)
model = UNet(3, 1, 2, channels=(16, 16, 16), strides=(1, 2), num_res_units=2).to(device).eval()
metric = DiceMetric(include_background=False)

# %% train
with torch.no_grad():
    out = sliding_window_inference(volume.to(device), (20, 20, 20), 8, model)
    metric(
        [AsDiscrete(argmax=True, to_onehot=2)(o) for o in decollate_batch(out)],
        [AsDiscrete(to_onehot=2)(t) for t in decollate_batch(label)],
    )

# %% check
observed = {
    "out": out.as_tensor(),
    "dice": metric.aggregate().item(),
    "is_meta": float(isinstance(out, MetaTensor)),
}
