"""AdamW as CUDA runs it by default, on a model whose weights and state are much of the memory."""

# %% setup
import torch
from transformers import LlamaConfig, LlamaForCausalLM

torch.set_default_device(device)
torch.manual_seed(0)
V = 256
model = LlamaForCausalLM(
    LlamaConfig(
        vocab_size=V,
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=256,
        pad_token_id=0,
        eos_token_id=1,
        bos_token_id=None,
    )
)
batches = torch.randint(3, V, (3, 28, 24))
optimizer = torch.optim.AdamW(
    model.parameters(), lr=1e-3, foreach=True
)  # what CUDA picks by default
torch.set_default_device(None)

# %% train
losses = []
for ids in batches:
    outputs = model(input_ids=ids, labels=ids)
    outputs.loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(outputs.loss.item())

# %% check
observed = {"losses": losses}
