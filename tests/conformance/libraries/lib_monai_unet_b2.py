"""MONAI 3D UNet with DiceCELoss on MetaTensor volumes from its own transforms, batch 2."""

# %% setup
import torch
from monai.data import DataLoader, Dataset
from monai.losses import DiceCELoss
from monai.networks.nets import UNet
from monai.transforms import Compose, EnsureChannelFirstd, ScaleIntensityd

torch.set_default_dtype(torch.float32)
torch.manual_seed(0)
volumes = [torch.randn(24, 24, 24) for _ in range(3 * 2)]
items = [{"image": v, "label": (v > 0.5).float()} for v in volumes]
prepare = Compose(
    [EnsureChannelFirstd(["image", "label"], channel_dim="no_channel"), ScaleIntensityd("image")]
)
loader = DataLoader(Dataset(items, prepare), batch_size=2)  # yields MetaTensor
# PReLU has a kink, at which rounding alone can change a float32 gradient by 1e-3.
model = UNet(3, 1, 2, channels=(8, 8, 16), strides=(1, 2), num_res_units=2, act="gelu").to(device)
criterion = DiceCELoss(to_onehot_y=True, softmax=True)
optimizer = torch.optim.SGD(model.parameters(), 0.05)

# %% train
log = []
for batch in loader:
    inputs, labels = batch["image"].to(device), batch["label"].to(device)
    optimizer.zero_grad()
    loss = criterion(model(inputs), labels)
    loss.backward()
    optimizer.step()
    log.append(loss.item())

# %% check
observed = {"log": log}
