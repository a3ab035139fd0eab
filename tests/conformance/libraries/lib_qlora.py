"""QLoRA as on Colab: 4-bit weights with double quantization, LoRA, and an 8-bit optimizer."""

# %% setup
import os
import tempfile

import bitsandbytes
import torch
from bitsandbytes.backends.cpu.ops import _optimizer_update_8bit_blockwise_cpu as update
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, LlamaConfig, LlamaForCausalLM

if "SIMULATED_CARD" in os.environ:  # it has only the kernels that are written in plain torch
    torch.compiler.set_stance("force_eager")
    torch.library.register_kernel("bitsandbytes::optimizer_update_8bit_blockwise", "cuda", update)
torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=128,
    hidden_size=64,
    intermediate_size=256,
    num_hidden_layers=6,
    num_attention_heads=2,
    use_cache=False,
)
quantization = BitsAndBytesConfig(
    load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
)
with tempfile.TemporaryDirectory() as folder:
    LlamaForCausalLM(config).float().save_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=quantization, device_map={"": 0}
    )
model = prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
lora = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
model = get_peft_model(model, lora).train()
trained = [weight for weight in model.parameters() if weight.requires_grad]
optimizer = bitsandbytes.optim.AdamW8bit(trained, 1e-4, min_8bit_size=64)
data = torch.randint(128, (4, 8, 12)).to(device)

# %% train
log = []
for ids in data:
    optimizer.zero_grad()
    loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    optimizer.step()
    log.append(loss.item())

# %% check
observed = {"log": log}
