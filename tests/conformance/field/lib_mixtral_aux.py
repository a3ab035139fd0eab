"""Mixtral in a manual loop with its load-balancing loss."""

# %% setup
import torch
from transformers import MixtralConfig, MixtralForCausalLM

torch.set_default_device(device)
torch.manual_seed(0)
V = 200
model = MixtralForCausalLM(
    MixtralConfig(
        vocab_size=V,
        hidden_size=32,
        intermediate_size=96,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=256,
        pad_token_id=0,
        eos_token_id=1,
        bos_token_id=None,
        num_local_experts=4,
        output_router_logits=True,
        router_aux_loss_coef=0.1,
        experts_implementation="eager",
    )
)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
batches = [
    {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids)}
    for ids in torch.randint(3, V, (4, 16, 40))
]
torch.set_default_device(None)

# %% train
model.train()
losses = []
for batch in batches:
    loss = model(**batch).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())

# %% check
observed = {"losses": losses}
