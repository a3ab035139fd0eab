"""LoRA on a frozen model that is larger than the card and the host together, so that its file has
to back it.
"""

# card 120 MiB, host 96 MiB, cards 1
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

# %% setup
torch.manual_seed(0)
LlamaForCausalLM(
    LlamaConfig(
        vocab_size=2000,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=16,
        num_attention_heads=9,
    )
).save_pretrained("saved")
batches = torch.randint(3, 2000, (3, 2, 16)).cuda()

# %% load fit
model = AutoModelForCausalLM.from_pretrained("saved").to("cuda")
model = get_peft_model(
    model, LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
)
optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-3)

# %% train fit
for x in batches:
    optimizer.zero_grad()
    model(x, labels=x).loss.backward()
    optimizer.step()

# %% save
model.save_pretrained("adapter")
observed["adapter"] = [
    float(t.norm()) for _, t in sorted(load_file("adapter/adapter_model.safetensors").items())
]
