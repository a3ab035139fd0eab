"""`generate()` in chunks of prompts."""

import pytest
import torch
import transformers as hf

import jupyter_gpu
from tests.fitting import harness

pytestmark = pytest.mark.card_too

WORDS, PROMPTS = 40, 12


def llama(**options):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=WORDS, num_hidden_layers=2, **sizes, **options)
    return hf.LlamaForCausalLM(config)


def t5():
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = hf.T5Config(vocab_size=WORDS, decoder_start_token_id=0, **sizes)
    return hf.T5ForConditionalGeneration(config)


def writer(build=llama, **options):
    torch.manual_seed(0)
    model = build().to(harness.DEVICE, torch.float64).eval()
    ids = torch.randint(3, WORDS, (PROMPTS, 5)).to(harness.DEVICE)
    mask = torch.ones_like(ids)
    mask[::3, :2] = 0
    options = {"max_new_tokens": 12, "eos_token_id": list(range(5, 15))} | options

    def write():
        torch.manual_seed(1)
        return model.generate(ids, attention_mask=mask, **options)

    return write


def splits(report):
    return [size.micro_batch for size in report.sizes if size.method == "split"]


@pytest.mark.parametrize("build", [llama, t5])
@pytest.mark.parametrize("pad", [None, 0, 2])
@pytest.mark.parametrize("beams", [{}, {"num_beams": 3, "num_return_sequences": 2}], ids=len)
def test_chunks_that_end_early_are_padded_as_the_whole_batch_is(build, pad, beams):
    write = writer(build, **beams, **({} if pad is None else {"pad_token_id": pad}))
    with jupyter_gpu.fitbatch(micro_batch=2) as fit:
        got = write()
    assert got.tolist() == write().tolist()
    assert splits(fit.report) == [2] and fit.report.exact


def under_pressure(write, **options):
    device = harness.allocator()
    write()
    need = harness.peak_of(device, write)
    with harness.room(device, 0.6 * need), jupyter_gpu.fitbatch(**options) as fit:
        got = [write().tolist() for _ in range(2)]
    return got, fit.report


LONG = {"max_new_tokens": 60, "eos_token_id": None}


def test_the_size_that_fitted_is_kept_for_the_next_call(capsys):
    write = writer(**LONG)
    got, report = under_pressure(write)
    assert got == [write().tolist()] * 2
    assert len(report.ooms) == 1 and not report.paged_bytes
    assert (
        "so they run as 2 micro-batches of 6. You get the same tokens." in capsys.readouterr().err
    )


def test_sampling_is_reported_and_under_exact_is_not_split():
    write = writer(do_sample=True, **LONG)
    assert under_pressure(write)[1].differences == ("random draws",)
    got, report = under_pressure(write, exact=True)
    assert got[0] == write().tolist() and report.exact and report.paged_bytes


class UntilTheFirstPromptEnds(hf.StoppingCriteria):
    def __call__(self, ids, scores, **_):
        return (ids[0, -1] % 3 == 0).expand(len(ids))


def test_a_criterion_of_the_users_sees_the_whole_batch():
    write = writer(stopping_criteria=[UntilTheFirstPromptEnds()])
    with jupyter_gpu.fitbatch(micro_batch=2):
        got = write()
    assert got.tolist() == write().tolist()


def test_positions_that_scale_with_the_longest_prompt_are_not_chunked(capsys):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    write = writer(
        lambda: llama(max_position_embeddings=8, rope_parameters=rope), eos_token_id=None
    )
    with jupyter_gpu.fitbatch(micro_batch=2):
        got = write()
    assert got.tolist() == write().tolist()
    assert "prompts" not in capsys.readouterr().err
