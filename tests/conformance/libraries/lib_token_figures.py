"""Log-probabilities, entropy and accuracy from logits, the last after the weights have moved."""

# %% setup
import torch

torch.manual_seed(0)
from transformers import LlamaConfig, LlamaForCausalLM

model = LlamaForCausalLM(
    LlamaConfig(
        vocab_size=2000,
        hidden_size=32,
        intermediate_size=96,
        num_hidden_layers=6,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=512,
        pad_token_id=0,
        eos_token_id=1,
        bos_token_id=None,
    )
)
model.to(device)
optimizer = torch.optim.SGD(model.parameters(), 0.5)
batches = torch.randint(3, 2000, (4, 8, 32)).to(device)

# %% train
log = []
for ids in batches:
    logits, wanted = model(ids).logits[:, :-1], ids[:, 1:]
    log_probs = logits.log_softmax(-1)
    chosen = log_probs.gather(-1, wanted.unsqueeze(-1)).squeeze(-1)
    entropy = -(log_probs.exp() * log_probs).sum(-1)
    mask = wanted % 5 > 0
    loss = -(chosen * mask).sum() / mask.sum() - 0.1 * entropy[mask].mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    log.append(
        [loss.item(), logits.argmax(-1).float().mean().item(), logits.max(-1).values.mean().item()]
    )

# %% check
observed = {"log": log, "logits": logits[0, :2]}
