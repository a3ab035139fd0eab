"""Trainer's defaults on a model in the proportions of a 1B Llama to a T4, with a checkpoint and a
resume.
"""

# card 410 MiB, host 328 MiB, cards 1
import gc

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

# %% setup
torch.manual_seed(0)
rows = [{"input_ids": (x := torch.randint(12000, (8,))), "labels": x} for _ in range(16)]


def make():
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=12000,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=7,
        num_attention_heads=9,
        tie_word_embeddings=True,
    )
    arguments = TrainingArguments(
        "out",
        per_device_train_batch_size=2,
        max_steps=3,
        save_steps=2,
        logging_steps=1,
        report_to="none",
    )
    return Trainer(LlamaForCausalLM(config), arguments, train_dataset=rows)


trainer = make()

# %% train fit
trainer.train()
observed["losses"] = [row["loss"] for row in trainer.state.log_history if "loss" in row]

# %% fresh
del trainer
gc.collect()
trainer = make()

# %% resume fit
trainer.train(resume_from_checkpoint="out/checkpoint-2")
observed["resumed"] = [row["loss"] for row in trainer.state.log_history if "loss" in row]
