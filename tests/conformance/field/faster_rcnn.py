"""torchvision Faster R-CNN: lists of images and targets in, a dict of losses out."""

# %% setup
import torch
import torch.nn as nn
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.rpn import AnchorGenerator
from torchvision.ops import FrozenBatchNorm2d, MultiScaleRoIAlign

torch.set_default_device(device)
torch.manual_seed(0)


def block(a, b, stride):
    return nn.Sequential(nn.Conv2d(a, b, 3, stride, 1), FrozenBatchNorm2d(b), nn.ReLU())


backbone = nn.Sequential(
    block(3, 8, 1), block(8, 8, 1), block(8, 8, 1), block(8, 8, 2), block(8, 8, 2), block(8, 8, 2)
)
backbone.out_channels = 8
anchors = AnchorGenerator(((16, 32),), ((1.0,),))
model = FasterRCNN(
    backbone,
    min_size=64,
    max_size=80,
    rpn_anchor_generator=anchors,
    box_roi_pool=MultiScaleRoIAlign(["0"], 3, 2),
    box_head=TwoMLPHead(72, 16),
    box_predictor=FastRCNNPredictor(16, 2),
    box_batch_size_per_image=16,
    rpn_batch_size_per_image=32,
)


def sample(i):
    corner = torch.rand(1 + i % 3, 2) * 20
    return torch.rand(3, 56 + 8 * (i % 2), 64), {
        "boxes": torch.cat([corner, corner + 24], 1),
        "labels": torch.ones(len(corner), dtype=torch.int64),
    }


loader = torch.utils.data.DataLoader(
    [sample(i) for i in range(24)], 8, collate_fn=lambda b: tuple(zip(*b))
)
optimizer = torch.optim.SGD(model.parameters(), lr=0.005, momentum=0.9)
torch.set_default_device(None)

# %% train
log = []
model.train()
for images, targets in loader:
    images = [image.to(device) for image in images]
    targets = [{k: v.to(device) for k, v in t.items()} for t in targets]
    loss_dict = model(images, targets)
    losses = sum(loss for loss in loss_dict.values())
    optimizer.zero_grad()
    losses.backward()
    optimizer.step()
    log.append(losses.item())
model.eval()
with torch.no_grad():
    found = model(images)

# %% check
observed = {"log": log, "images": float(len(found))}
