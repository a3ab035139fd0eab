"""Seq2SeqTrainer on T5, with predict_with_generate in the evaluation at the end of training."""

# %% setup
import torch
from transformers import (
    DataCollatorForSeq2Seq,
    PreTrainedTokenizerFast,
    Seq2SeqTrainer,
    Seq2SeqTrainingArguments,
    T5Config,
    T5ForConditionalGeneration,
)

torch.manual_seed(0)
from tokenizers import Tokenizer, models, pre_tokenizers

V = 500
words = Tokenizer(
    models.WordLevel(
        {"<pad>": 0, "<eos>": 1, "<unk>": 2} | {f"w{i}": i for i in range(3, V)}, unk_token="<unk>"
    )
)
words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
tokenizer = PreTrainedTokenizerFast(
    tokenizer_object=words,
    pad_token="<pad>",
    eos_token="<eos>",
    unk_token="<unk>",
    padding_side="right",
    model_input_names=["input_ids", "attention_mask"],
)


def text(low, high):
    return " ".join(
        f"w{i}" for i in torch.randint(3, V, (int(torch.randint(low, high, ())),)).tolist()
    )


def row(low, high):
    ids = torch.randint(3, V, (int(torch.randint(low, high, ())),)).tolist()
    return {"input_ids": ids, "attention_mask": [1] * len(ids)}


model = T5ForConditionalGeneration(
    T5Config(
        vocab_size=V,
        d_model=32,
        d_kv=8,
        d_ff=128,
        num_layers=2,
        num_heads=4,
        dropout_rate=0.0,
        decoder_start_token_id=0,
    )
)
data = [row(20, 64) | {"labels": row(4, 12)["input_ids"]} for _ in range(48)]
args = Seq2SeqTrainingArguments(
    output_dir="out",
    report_to="none",
    save_strategy="no",
    disable_tqdm=True,
    use_cpu=device == "cpu",
    logging_steps=1,
    learning_rate=1e-3,
    per_device_train_batch_size=16,
    max_steps=3,
    predict_with_generate=True,
    generation_max_length=12,
    per_device_eval_batch_size=16,
)
trainer = Seq2SeqTrainer(
    model=model,
    args=args,
    train_dataset=data,
    eval_dataset=data[:32],
    data_collator=DataCollatorForSeq2Seq(tokenizer, model=model),
    compute_metrics=lambda p: {"checksum": float(p.predictions.sum())},
)

# %% train
trainer.train()
trainer.evaluate()

# %% check
observed = {
    key: [row[key] for row in trainer.state.log_history if key in row]
    for key in {k for row in trainer.state.log_history for k in row}
    if not any(s in key for s in ("time", "second"))
}
