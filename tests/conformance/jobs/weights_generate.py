"""A saved language model of 1.3 times the card is loaded, and prompted in two cells."""

# card 160 MiB, host 128 MiB, cards 1
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM

# %% setup
torch.manual_seed(0)
LlamaForCausalLM(
    LlamaConfig(
        vocab_size=2000,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=13,
        num_attention_heads=9,
    )
).save_pretrained("saved")
prompt = torch.randint(3, 2000, (2, 8)).cuda()

# %% load fit
model = AutoModelForCausalLM.from_pretrained("saved").to("cuda")

# %% generate fit
observed["tokens"] = model.generate(prompt, max_new_tokens=4, do_sample=False).tolist()

# %% later
with torch.no_grad():
    observed["loss"] = model(prompt, labels=prompt).loss.item()
