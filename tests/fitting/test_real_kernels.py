"""Kernels that the simulated card lacks or only imitates: attention's, Triton's, bitsandbytes'."""

import functools
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import jupyter_gpu
from tests.fitting.harness import apart, flat
from tests.support.cuda import peak_of, room

pytestmark = pytest.mark.gpu

ROWS, LENGTH, WIDTH, WORDS = 32, 512, 512, 1024
SIZES = {
    "vocab_size": WORDS,
    "hidden_size": WIDTH,
    "intermediate_size": 2 * WIDTH,
    "num_hidden_layers": 6,
    "num_attention_heads": 8,
    "use_cache": False,
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def compared(model, loss, share=0.6, **options):
    """The largest distance of a gradient from the plain one, and the reports after each step."""

    def gradient(seed):
        torch.manual_seed(seed)
        loss().backward()
        found = flat(weight.grad.float() for weight in model.parameters() if weight.requires_grad)
        model.zero_grad()
        return found

    plain, fitted, reports = [gradient(0)], [], []
    need = peak_of(lambda: plain.extend([gradient(1), gradient(2)]))
    with room(share * need), jupyter_gpu.fitbatch(**options) as fit:
        for seed in range(3):
            fitted.append(gradient(seed))
            reports.append(fit.report)
    print(max(map(apart, fitted, plain)), fit.report)
    return max(map(apart, fitted, plain)), reports


def is_split_and_stays(reports):
    *_, before, last = reports
    return last.sizes[-1].method == "split" and last.paged_bytes == before.paged_bytes


def causal(model):
    ids = torch.randint(WORDS, (ROWS, LENGTH)).cuda()
    return model.cuda().train(), lambda: model(input_ids=ids, labels=ids).loss


class Attending(nn.Module):
    def __init__(self, heads, **options):
        super().__init__()
        self.heads, self.options = heads, options
        self.layers = nn.ModuleList(nn.Linear(32 * heads, 96 * heads) for _ in range(6))

    def forward(self, x):
        for layer in self.layers:
            parts = layer(x).unflatten(2, (3, self.heads, 32)).permute(2, 0, 3, 1, 4)
            out = F.scaled_dot_product_attention(*parts, dropout_p=0.5, **self.options)
            x = out.transpose(1, 2).flatten(2) + 0.1 * x
        return x


@pytest.mark.parametrize(("heads", "length"), [(8, 512), (3, 333)])
@pytest.mark.parametrize(
    ("backend", "dtype", "mask"),
    [
        ("FLASH_ATTENTION", torch.float16, "causal"),
        ("FLASH_ATTENTION", torch.bfloat16, None),
        ("EFFICIENT_ATTENTION", torch.float32, None),
        ("EFFICIENT_ATTENTION", torch.float16, "padding"),
    ],
)
def test_attention_with_dropout_has_the_plain_masks(backend, dtype, mask, heads, length):
    if backend == "FLASH_ATTENTION" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this card has no flash attention")
    is_there = torch.arange(length) < torch.randint(9, length, (128, 1, 1, 1))
    options = {"causal": {"is_causal": True}, "padding": {"attn_mask": is_there.cuda()}, None: {}}
    model = Attending(heads, **options[mask]).to("cuda", dtype)
    x, y = torch.randn(2, 128, length, 32 * heads, device="cuda", dtype=dtype)
    with sdpa_kernel(getattr(SDPBackend, backend)):
        distance, reports = compared(model, lambda: (model(x) * y).float().sum() / 256)
    assert reports[-1].exact and is_split_and_stays(reports)
    assert distance < {torch.float32: 1e-4, torch.float16: 0.005, torch.bfloat16: 0.03}[dtype]


@pytest.mark.parametrize("fuses_the_loss", [False, True])
def test_ligers_kernels_are_split(fuses_the_loss):
    liger = pytest.importorskip("liger_kernel.transformers")
    from transformers.models.llama import modeling_llama as llama

    before, forward = dict(vars(llama)), llama.LlamaForCausalLM.forward
    try:
        liger.apply_liger_kernel_to_llama(fused_linear_cross_entropy=fuses_the_loss)
        distance, reports = compared(*causal(llama.LlamaForCausalLM(llama.LlamaConfig(**SIZES))))
    finally:
        vars(llama).update(before)
        llama.LlamaForCausalLM.forward = forward
    assert distance < 1e-4 and is_split_and_stays(reports)


@pytest.mark.parametrize(("dtype", "rounding"), [(torch.float32, 0.01), (torch.bfloat16, 0.1)])
def test_a_mixture_of_experts_is_split(dtype, rounding):
    """Rounding may tip a token to another expert."""
    from transformers import MixtralConfig, MixtralForCausalLM

    model = MixtralForCausalLM(MixtralConfig(num_local_experts=4, **SIZES))
    distance, reports = compared(*causal(model.to(dtype)))
    assert distance < rounding and is_split_and_stays(reports)


def test_qlora_is_split(tmp_path):
    pytest.importorskip("bitsandbytes")
    from peft import LoraConfig, get_peft_model
    from transformers import BitsAndBytesConfig, LlamaConfig, LlamaForCausalLM

    LlamaForCausalLM(LlamaConfig(**SIZES)).save_pretrained(tmp_path)
    four_bits = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_use_double_quant=True, bnb_4bit_compute_dtype=torch.float16
    )
    model = LlamaForCausalLM.from_pretrained(tmp_path, quantization_config=four_bits, device_map=0)
    model = get_peft_model(model, LoraConfig(target_modules="all-linear", init_lora_weights=False))
    model, loss = causal(model)
    # Scaled as by a GradScaler, or its float16 gradients would be subnormal, and mostly rounding.
    distance, reports = compared(model, lambda: 4096 * loss())
    assert distance < 0.02 and is_split_and_stays(reports)


@pytest.mark.parametrize("autocast", [nullcontext, functools.partial(torch.autocast, "cuda")])
def test_a_packed_lstm_gets_through(autocast):
    model = nn.LSTM(WIDTH, WIDTH, 2, batch_first=True, bidirectional=True).cuda()
    x, lengths = torch.randn(256, 256, WIDTH).cuda(), torch.randint(64, 257, (256,))

    def loss():
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False)
        with autocast():
            return model(packed)[1][0].float().square().sum()

    distance, reports = compared(model, loss)
    assert distance < 0.01 and reports[0].ooms
    if autocast is nullcontext:  # under autocast, its backward still pages in the third step
        assert reports[-1].paged_bytes == reports[-2].paged_bytes


def test_a_model_that_inductor_has_compiled_gets_through():
    layers = [
        nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.GELU()) for _ in range(6)
    ]
    model = torch.compile(nn.Sequential(*layers).cuda())
    x = torch.randn(128, LENGTH, WIDTH).cuda()
    distance, reports = compared(model, lambda: model(x).square().mean())
    assert distance < 1e-4 and reports[0].ooms and is_split_and_stays(reports)
