"""DETR, whose loss matches boxes on the host."""

# %% setup
import torch
from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

torch.manual_seed(0)
backbone = ResNetConfig(
    embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1], out_features=["stage2"]
)
config = DetrConfig(
    backbone_config=backbone,
    d_model=32,
    encoder_layers=2,
    decoder_layers=2,
    encoder_attention_heads=2,
    decoder_attention_heads=2,
    encoder_ffn_dim=64,
    decoder_ffn_dim=64,
    num_queries=6,
    num_labels=3,
)
model = DetrForObjectDetection(config).to(device).train()
optimizer = torch.optim.SGD(model.parameters(), 1e-4)


def target(count):
    boxes = 0.2 + 0.3 * torch.rand(count, 4)
    return {"class_labels": torch.randint(3, (count,)).to(device), "boxes": boxes.to(device)}


data = [(torch.randn(12, 3, 64, 64), [target(1 + i % 3) for i in range(12)]) for _ in range(4)]

# %% train
log = []
for pictures, labels in data:
    optimizer.zero_grad()
    loss = model(pixel_values=pictures.to(device), labels=labels).loss
    loss.backward()
    optimizer.step()
    log.append(loss.item())

# %% check
observed = {"log": log}
