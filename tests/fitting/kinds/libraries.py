"""Small models and loops from transformers, PEFT and torchmetrics, and PyTorch's own tooling."""

import tempfile

import torch
from torch import nn

from tests.fitting.kinds.job import B, C, Net, batch, by_default, kind, mlp
from tests.fitting.kinds.losses import ce

LENGTH, WORDS = 12, 20
FLOAT32_INSIDE = 2e-4
SIZES = {
    "hidden_size": 8,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
TEXT = SIZES | {"vocab_size": WORDS, "max_position_embeddings": 32, "pad_token_id": 0}
DECODER = TEXT | {"num_key_value_heads": 1, "bos_token_id": 1, "eos_token_id": 2}
BERT = TEXT | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
VISION = SIZES | {"image_size": 8, "patch_size": 2, "num_channels": 1}
EXPERTS = DECODER | {"num_local_experts": 3, "experts_implementation": "eager"}
T5 = {"vocab_size": WORDS, "d_model": 8, "d_kv": 4, "d_ff": 32, "num_layers": 1, "num_heads": 2}
T5 |= {"dropout_rate": 0.0, "decoder_start_token_id": 0}


def build(name, **settings):
    import transformers

    model_class = getattr(transformers, name)
    return model_class(model_class.config_class(**settings)).to(torch.get_default_dtype()).train()


def text():
    lengths = torch.randint(2, LENGTH + 1, (B,))
    lengths[:8] = LENGTH  # a micro-batch without padding takes another path through attention
    mask = torch.arange(LENGTH) < lengths[:, None]
    return {"input_ids": torch.randint(3, WORDS, (B, LENGTH)) * mask, "attention_mask": mask.long()}


def labelled_text():
    inputs = text()
    labels = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
    labels[:8] = -100
    return inputs | {"labels": labels}


def pictures():
    return {"pixel_values": torch.randn(B, 1, 8, 8)}


def classes(count=2):
    return torch.randint(count, (B,))


def architecture(name, model_class, settings, inputs, prepare=None):
    @kind(name=f"hf_{name}", tolerance=FLOAT32_INSIDE)
    def run(job):
        model = build(model_class, **settings)
        model = (prepare and prepare(model)) or model
        for _ in job.steps(model, count=4):
            out = model(**inputs())
            job.learn(out.loss)
            job.see(second=out[1])


def with_lora(model):
    import peft

    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM")
    return peft.get_peft_model(model, config)


def with_prefix(model):
    import peft

    config = peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    return peft.get_peft_model(model, config)


def with_checkpointed_lora(model):
    model.gradient_checkpointing_enable({"use_reentrant": True})
    model.enable_input_require_grads()
    return with_lora(model)


LLAMA = "LlamaForCausalLM", DECODER, labelled_text
architecture("llama", *LLAMA)
architecture("llama_checkpointed", *LLAMA, lambda model: model.gradient_checkpointing_enable())
architecture("llama_lora", *LLAMA, with_lora)
architecture("llama_prefix", *LLAMA, with_prefix)
architecture("llama_checkpointed_lora", *LLAMA, with_checkpointed_lora)
architecture(
    "llama_hidden_states",
    *LLAMA[:2],
    lambda: labelled_text() | {"output_hidden_states": True},
)
architecture(
    "llama_classifier",
    "LlamaForSequenceClassification",
    DECODER,
    lambda: text() | {"labels": classes()},
)
architecture("mixtral", "MixtralForCausalLM", EXPERTS, labelled_text)
architecture(
    "mixtral_balanced",
    "MixtralForCausalLM",
    EXPERTS | {"output_router_logits": True, "router_aux_loss_coef": 1.0},
    labelled_text,
)
architecture("t5", "T5ForConditionalGeneration", T5, labelled_text)
architecture("bert_masked", "BertForMaskedLM", BERT, labelled_text)
architecture(
    "bert_answers",
    "BertForQuestionAnswering",
    BERT,
    lambda: text() | {"start_positions": classes(LENGTH + 4), "end_positions": classes(LENGTH + 4)},
)
architecture(
    "bert_regression",
    "BertForSequenceClassification",
    BERT | {"num_labels": 1},
    lambda: text() | {"labels": torch.randn(B)},
)
architecture(
    "bert_choices",
    "BertForMultipleChoice",
    BERT,
    lambda: {"input_ids": torch.randint(1, WORDS, (B, 2, LENGTH)), "labels": classes()},
)
architecture("vit", "ViTForImageClassification", VISION, lambda: pictures() | {"labels": classes()})
architecture(
    "clip",
    "CLIPModel",
    {"text_config": DECODER, "vision_config": VISION, "projection_dim": 4},
    lambda: text() | pictures() | {"return_loss": True},
)


@kind(tolerance=FLOAT32_INSIDE)
def hf_generate(job):
    model = build("LlamaForCausalLM", **DECODER).eval()
    for _ in job.steps(model, count=3):
        job.see(words=model.generate(**text(), max_new_tokens=3, do_sample=False))


@kind(tolerance=FLOAT32_INSIDE)
def hf_generate_between_steps(job):
    model = build("LlamaForCausalLM", **DECODER)
    for _ in job.steps(model, count=3):
        job.learn(model(**labelled_text()).loss)
        job.see(words=model.generate(text()["input_ids"][:8, :4], max_new_tokens=2))


def trainer(name, **arguments):
    @kind(name=f"hf_trainer_{name}", tolerance=FLOAT32_INSIDE)
    def run(job):
        import transformers

        class Watch(transformers.TrainerCallback):
            def on_step_begin(self, args, state, control, **_):
                if state.global_step:
                    job.begin_step(state.global_step)

            def on_pre_optimizer_step(self, args, state, control, **_):
                job.see_gradients()

            def on_log(self, args, state, control, logs, **_):
                job.see(**{k: v for k, v in logs.items() if k.endswith(("loss", "mean"))})

        model, data = build("LlamaForCausalLM", **DECODER), labelled_text()
        rows = [{key: value[row] for key, value in data.items()} for row in range(B)]
        with tempfile.TemporaryDirectory() as folder, by_default("cpu", model.dtype):
            settings = transformers.TrainingArguments(
                folder, per_device_train_batch_size=B, per_device_eval_batch_size=B, max_steps=3,
                optim="sgd", logging_steps=1, eval_strategy="steps", eval_steps=2,
                use_cpu=model.device.type == "cpu", dataloader_pin_memory=False,
                save_strategy="no", report_to=[], disable_tqdm=True, **arguments,
            )  # fmt: skip
            loop = transformers.Trainer(
                model, settings, train_dataset=rows * 2, eval_dataset=rows, callbacks=[Watch()],
                compute_metrics=lambda result: {"mean": result.predictions.mean()},
            )  # fmt: skip
            job.start(model)
            loop.train()


trainer("accumulating", gradient_accumulation_steps=2)
trainer("smoothing", label_smoothing_factor=0.1)


@kind
def torchmetrics_between(job):
    import torchmetrics

    model, accuracy = mlp(), torchmetrics.Accuracy("multiclass", num_classes=C)
    for _ in job.steps(model):
        x, y = batch()
        out = model(x)
        loss = ce(out, y)
        job.see(now=accuracy(out.mT, y), so_far=accuracy.compute(), rows=accuracy.tp + accuracy.fn)
        job.learn(loss)


@kind
def torchmetrics_inside(job):
    import torchmetrics

    def run(self, x, y):
        out = self.body(x)
        self.accuracy.update(out.mT, y)
        return ce(out, y)

    model = Net(run, accuracy=torchmetrics.Accuracy("multiclass", num_classes=C))
    for _ in job.steps(model):
        job.learn(model(*batch()))
        job.see(rows=model.accuracy.tp + model.accuracy.fn, updates=model.accuracy.update_count)


def mixed_precision(name, dtype, scale, inside=False):
    @kind(name=name, tolerance=0.05)
    def run(job):
        model = (Net(lambda self, x, y: ce(self.body(x), y)) if inside else mlp()).float()
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        device = next(model.parameters()).device.type
        scaler = torch.amp.GradScaler(device, init_scale=scale, growth_interval=2)
        for _ in job.steps(model, count=6):
            x, y = batch()
            with torch.autocast(device, dtype):
                loss = model(x.float(), y) if inside else ce(model(x.float()), y)
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            if all(weight.grad.isfinite().all() for weight in model.parameters()):
                job.see_gradients()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            job.see(loss=loss, scale=scaler.get_scale(), bytes=loss.element_size())


mixed_precision("autocast_bfloat16", torch.bfloat16, 1.0)
mixed_precision("autocast_float16", torch.float16, 2.0**14)
mixed_precision("autocast_float16_inside", torch.float16, 2.0**14, inside=True)
mixed_precision("autocast_float16_overflowing", torch.float16, 2.0**60)


def wrapped(name, wrap, **options):
    @kind(name=name, **options)
    def run(job):
        model = wrap(mlp())
        for _ in job.steps(model):
            x, y = batch()
            job.learn(ce(model(x), y))


wrapped("compiled", lambda model: torch.compile(model, backend="eager"))
if hasattr(torch.jit, "trace"):  # gone in torch 2.16
    wrapped("traced", lambda model: torch.jit.trace(model, batch()[0]))
wrapped("fx_graph", torch.fx.symbolic_trace)
wrapped("data_parallel", nn.DataParallel)


@kind(tolerance=FLOAT32_INSIDE)
def hf_clip_hidden_states(job):
    model = build("CLIPModel", text_config=DECODER, vision_config=VISION, projection_dim=4)
    for name, weight in model.named_parameters():
        weight.requires_grad_("k_proj.bias" not in name)  # its gradient is nothing but rounding
    for _ in job.steps(model, count=3):
        out = model(**text(), **pictures(), return_loss=True, output_hidden_states=True)
        job.learn(out.loss)
        job.see(states=torch.stack(out.vision_model_output.hidden_states)[..., 0])
