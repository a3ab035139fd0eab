"""timm's SAM ViT folds windows and heads into one dimension before fused attention with a learned
bias, in float32. Right: split, with the plain gradients. Refused with --scenarios tight.
"""

# %% setup
import timm
import torch
import torch.nn.functional as F

torch.manual_seed(0)
model = timm.models.VisionTransformerSAM(
    img_size=32,
    embed_dim=32,
    depth=2,
    num_heads=4,
    window_size=14,
    use_rel_pos=True,
    neck_chans=16,
    num_classes=4,
).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
data = [(torch.randn(16, 3, 32, 32).to(device), torch.randn(16, 4).to(device)) for _ in range(4)]

# %% train
for x, y in data:
    optimizer.zero_grad()
    F.mse_loss(model(x), y).backward()
    optimizer.step()

# %% check
observed = {}
