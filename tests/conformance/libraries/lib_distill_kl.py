"""Distillation of a causal LM with a KL divergence on logits that are much larger than the
activations.
"""

# %% setup
import torch
import torch.nn.functional as F
from transformers import LlamaConfig, LlamaForCausalLM

torch.set_default_device(device)
torch.manual_seed(0)
V = 1500
teacher = LlamaForCausalLM(
    LlamaConfig(
        vocab_size=V,
        hidden_size=32,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=256,
        pad_token_id=0,
        eos_token_id=1,
        bos_token_id=None,
    )
)
student = LlamaForCausalLM(
    LlamaConfig(
        vocab_size=V,
        hidden_size=16,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=256,
        pad_token_id=0,
        eos_token_id=1,
        bos_token_id=None,
    )
)
teacher.eval()
optimizer = torch.optim.AdamW(student.parameters(), lr=1e-3)
batches = torch.randint(3, V, (4, 16, 24))
torch.set_default_device(None)

# %% train
losses, T = [], 2.0
for ids in batches:
    with torch.no_grad():
        wanted = teacher(input_ids=ids).logits
    out = student(input_ids=ids, labels=ids)
    soft = (
        F.kl_div(
            F.log_softmax(out.logits / T, dim=-1),
            F.softmax(wanted / T, dim=-1),
            reduction="batchmean",
        )
        * T
        * T
    )
    loss = 0.5 * out.loss + 0.5 * soft
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    losses.append(loss.item())

# %% check
observed = {"losses": losses}
