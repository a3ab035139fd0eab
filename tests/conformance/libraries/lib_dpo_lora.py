"""TRL's DPOTrainer with LoRA, whose reference is the model without its adapter."""

# %% setup
import torch

torch.manual_seed(0)
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

V = 2000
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
    model_input_names=["input_ids", "attention_mask"],
)


def text(low, high):
    return " ".join(
        f"w{i}" for i in torch.randint(3, V, (int(torch.randint(low, high, ())),)).tolist()
    )


import trl.trainer.utils
from datasets import Dataset
from peft import LoraConfig

trl.trainer.utils._CHUNKED_LOGPROB_CHUNK_SIZE = (
    512  # TRL's tile of the vocabulary, scaled down with the model
)
from transformers import Qwen2Config, Qwen2ForCausalLM

model = Qwen2ForCausalLM(
    Qwen2Config(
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
from trl import DPOConfig, DPOTrainer

data = Dataset.from_list(
    [
        {"prompt": text(5, 12), "chosen": " " + text(10, 30), "rejected": " " + text(10, 30)}
        for _ in range(24)
    ]
)
args = DPOConfig(
    output_dir="out",
    report_to="none",
    save_strategy="no",
    disable_tqdm=True,
    use_cpu=device == "cpu",
    logging_steps=1,
    learning_rate=1e-3,
    per_device_train_batch_size=8,
    max_steps=3,
    bf16=False,
)
trainer = DPOTrainer(
    model=model,
    args=args,
    train_dataset=data,
    processing_class=tokenizer,
    peft_config=LoraConfig(
        r=4, target_modules="all-linear", task_type="CAUSAL_LM", init_lora_weights=False
    ),
)

# %% train
trainer.train()

# %% check
observed = {
    key: [row[key] for row in trainer.state.log_history if key in row]
    for key in {k for row in trainer.state.log_history for k in row}
    if not any(s in key for s in ("time", "second"))
}
