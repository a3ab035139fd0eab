"""SentenceTransformerTrainer with MatryoshkaLoss around MultipleNegativesRankingLoss."""

# %% setup
import torch
from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.losses import (
    MatryoshkaLoss,
    MultipleNegativesRankingLoss,
)
from transformers import BertConfig, BertModel, PreTrainedTokenizerFast

torch.manual_seed(0)
from tokenizers import Tokenizer, models, pre_tokenizers

V = 200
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


model = BertModel(
    BertConfig(
        vocab_size=V,
        hidden_size=32,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=128,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
    )
)
model.save_pretrained("tiny"), tokenizer.save_pretrained("tiny")
model = SentenceTransformer("tiny", device=device)
data = Dataset.from_list([{"anchor": text(5, 20), "positive": text(10, 48)} for _ in range(128)])
args = SentenceTransformerTrainingArguments(
    output_dir="out",
    report_to="none",
    save_strategy="no",
    disable_tqdm=True,
    use_cpu=device == "cpu",
    logging_steps=1,
    learning_rate=1e-3,
    per_device_train_batch_size=32,
    max_steps=4,
)
trainer = SentenceTransformerTrainer(
    model=model,
    args=args,
    train_dataset=data,
    loss=MatryoshkaLoss(model, MultipleNegativesRankingLoss(model), [32, 16, 8]),
)

# %% train
trainer.train()

# %% check
observed = {
    key: [row[key] for row in trainer.state.log_history if key in row]
    for key in {k for row in trainer.state.log_history for k in row}
    if not any(s in key for s in ("time", "second"))
}
