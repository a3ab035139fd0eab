"""wav2vec2 under its CTC loss, with its masks of time steps."""

# %% setup
import numpy as np
import torch
from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

torch.manual_seed(0)
np.random.seed(0)
config = Wav2Vec2Config(
    hidden_size=32,
    intermediate_size=128,
    num_hidden_layers=3,
    num_attention_heads=2,
    conv_dim=(16, 16, 16),
    conv_stride=(4, 2, 2),
    conv_kernel=(8, 3, 3),
    num_conv_pos_embeddings=16,
    num_conv_pos_embedding_groups=2,
    attention_dropout=0.0,
    layerdrop=0.0,
)
model = Wav2Vec2ForCTC(config).to(device).train()
optimizer = torch.optim.SGD(model.parameters(), 1e-5)
data = [(torch.randn(16, 1024), torch.randint(1, 32, (16, 8))) for _ in range(4)]

# %% train
log = []
for sound, labels in data:
    optimizer.zero_grad()
    loss = model(sound.to(device), labels=labels.to(device)).loss
    loss.backward()
    optimizer.step()
    log.append(loss.item())

# %% check
observed = {"log": log}
