"""TRL's GRPOTrainer, which samples completions with generate() and then trains on them."""

# %% setup
import torch
from datasets import Dataset
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import GRPOConfig, GRPOTrainer

torch.manual_seed(0)
import trl.trainer.utils

trl.trainer.utils._CHUNKED_LOGPROB_CHUNK_SIZE = (
    512  # TRL's tile of the vocabulary, scaled down with the model
)
from tokenizers import Tokenizer, models, pre_tokenizers

V = 1000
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
    padding_side="left",
    model_input_names=["input_ids", "attention_mask"],
)


def text(low, high):
    return " ".join(
        f"w{i}" for i in torch.randint(3, V, (int(torch.randint(low, high, ())),)).tolist()
    )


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
data = Dataset.from_list([{"prompt": text(5, 25)} for _ in range(16)])


def sevens(completions, **_):
    return [float(c.count("7")) for c in completions]


args = GRPOConfig(
    output_dir="out",
    report_to="none",
    save_strategy="no",
    disable_tqdm=True,
    use_cpu=device == "cpu",
    logging_steps=1,
    learning_rate=1e-3,
    per_device_train_batch_size=16,
    num_generations=4,
    max_completion_length=16,
    max_steps=3,
    bf16=False,
)
trainer = GRPOTrainer(
    model=model, reward_funcs=sevens, args=args, train_dataset=data, processing_class=tokenizer
)

# %% train
trainer.train()

# %% check
observed = {
    key: [row[key] for row in trainer.state.log_history if key in row]
    for key in {k for row in trainer.state.log_history for k in row}
    if not any(s in key for s in ("time", "second"))
}
