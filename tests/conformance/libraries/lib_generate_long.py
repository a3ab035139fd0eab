"""model.generate on a large batch of short prompts: the key-value cache outgrows memory."""

# %% setup
import torch
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

torch.manual_seed(0)
from tokenizers import Tokenizer, models, pre_tokenizers

V = 300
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
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=256,
        pad_token_id=0,
        eos_token_id=1,
        bos_token_id=None,
    )
)
model.to(device).eval()
prompts = [text(3, 6) for _ in range(32)]

# %% train
inputs = tokenizer(prompts, return_tensors="pt", padding=True).to(device)
out = model.generate(**inputs, max_new_tokens=60, do_sample=False)

# %% check
observed = {"tokens": out}
