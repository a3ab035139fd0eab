"""Trainer.evaluate with compute_metrics on a causal LM: the logits of all batches pile up, which
preprocess_logits_for_metrics cures by hand.
"""

# %% setup
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

torch.manual_seed(0)
V = 1000
model = LlamaForCausalLM(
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
data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(3, V, (96, 24))]


def accuracy(p):
    return {
        "accuracy": float((p.predictions.argmax(-1)[:, :-1] == p.label_ids[:, 1:]).mean()),
        "top": float(p.predictions.max()),
    }


args = TrainingArguments(
    output_dir="out",
    report_to="none",
    save_strategy="no",
    disable_tqdm=True,
    use_cpu=device == "cpu",
    logging_steps=1,
    learning_rate=1e-3,
    per_device_eval_batch_size=8,
)
trainer = Trainer(model=model, args=args, eval_dataset=data, compute_metrics=accuracy)

# %% train
trainer.evaluate()

# %% check
observed = {
    key: [row[key] for row in trainer.state.log_history if key in row]
    for key in {k for row in trainer.state.log_history for k in row}
    if not any(s in key for s in ("time", "second"))
}
