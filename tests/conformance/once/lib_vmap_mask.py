"""transformers builds an attention mask under torch.vmap when a model adds a mask function
(T5Gemma2 here), and indexes the padding mask through a custom autograd Function. Right: the plain
gradients, bit for bit while memory suffices.
"""

# %% setup
import torch
from transformers import T5Gemma2Config, T5Gemma2ForConditionalGeneration

torch.manual_seed(0)
text = {
    "vocab_size": 100,
    "hidden_size": 16,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 8,
}
vision = {
    "hidden_size": 8,
    "intermediate_size": 8,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "image_size": 32,
    "patch_size": 8,
}
model = T5Gemma2ForConditionalGeneration(
    T5Gemma2Config(
        encoder={"text_config": text, "vision_config": vision, "mm_tokens_per_image": 4},
        decoder=text,
    )
).to(device)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
data = [
    {
        "input_ids": torch.randint(3, 100, (16, 24)),
        "attention_mask": (torch.arange(24) < torch.randint(8, 25, (16, 1))).long(),
        "labels": torch.randint(3, 100, (16, 12)),
    }
    for _ in range(4)
]

# %% train
for batch in data:
    optimizer.zero_grad()
    model(**{key: value.to(device) for key, value in batch.items()}).loss.backward()
    optimizer.step()

# %% check
observed = {}
