"""Trainer in float16."""

# %% setup
import torch

torch.manual_seed(0)
from transformers import LlamaConfig, LlamaForCausalLM

model = LlamaForCausalLM(
    LlamaConfig(
        vocab_size=2000,
        hidden_size=32,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=512,
        pad_token_id=0,
        eos_token_id=1,
        bos_token_id=None,
    )
)
from transformers import Trainer, TrainingArguments

data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(3, 300, (12, 64))]
trainer = Trainer(
    model=model,
    args=TrainingArguments(
        output_dir="out",
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=device == "cpu",
        logging_steps=1,
        learning_rate=1e-3,
        max_steps=3,
        per_device_train_batch_size=4,
        fp16=True,
    ),
    train_dataset=data,
)

# %% train
trainer.train()

# %% check
observed = {
    key: [row[key] for row in trainer.state.log_history if key in row]
    for key in {k for row in trainer.state.log_history for k in row}
    if not any(s in key for s in ("time", "second"))
}
