"""Beam search, and a pipeline, on many prompts that end at different lengths."""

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


from transformers import LlamaConfig, LlamaForCausalLM

model = LlamaForCausalLM(
    LlamaConfig(
        vocab_size=V,
        hidden_size=32,
        intermediate_size=96,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=512,
        pad_token_id=0,
        eos_token_id=1,
        bos_token_id=None,
    )
)
from transformers import pipeline

tokenizer.padding_side = "left"
model.to(device).eval()
model.generation_config.eos_token_id = list(range(1, 200))
prompts = [text(3, 9) for _ in range(24)]
write = pipeline("text-generation", model=model, tokenizer=tokenizer, device=device)

# %% train
inputs = tokenizer(prompts, return_tensors="pt", padding=True).to(device)
beams = model.generate(**inputs, max_new_tokens=20, num_beams=3, num_return_sequences=2)
texts = write(prompts * 8, batch_size=192, max_new_tokens=20, do_sample=False)

# %% check
observed = {"beams": beams, "texts": [sum(text[0]["generated_text"].encode()) for text in texts]}
