"""Recurrent layers, attention with dropout and CTC, which are recorded as one operator each."""

import gc
import time
import types
from contextlib import nullcontext
from types import MappingProxyType

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

import jupyter_gpu
from jupyter_gpu.fitting.layers import attention
from tests.fitting import harness
from tests.fitting.harness import CLASSES, FEATURES, ROUNDING, WIDTH, Job, apart, flat

pytestmark = pytest.mark.card_too


class OneCall(nn.Module):
    def __init__(self, kind, packs):
        super().__init__()
        self.rnn, self.packs = kind(FEATURES, WIDTH, 2, bidirectional=True), packs
        self.head = nn.Linear(2 * WIDTH, CLASSES)

    def forward(self, x):
        x = x.transpose(0, 1)
        if not self.packs:
            return self.head(self.rnn(x)[0].mean(0))
        lengths = torch.arange(x.shape[1], device="cpu") % 7 + len(x) - 6
        out, _ = self.rnn(pack_padded_sequence(x, lengths, enforce_sorted=False))
        return self.head(pad_packed_sequence(out)[0].mean(0))


@pytest.mark.parametrize("share", [0.4, 0.8])
@pytest.mark.parametrize(("kind", "packs"), [(nn.LSTM, False), (nn.GRU, True), (nn.RNN, False)])
def test_one_recurrent_call_that_is_too_large_gets_through(capped, kind, packs, share):
    plain, job = (Job(lambda: OneCall(kind, packs), rows=128, length=12) for _ in range(2))
    need = harness.peak_of(capped, plain.run)
    with harness.room(capped, share * need), jupyter_gpu.fitbatch() as fit:
        job.run()
    assert fit.report.ooms and fit.report.exact and job.distance(plain) < ROUNDING


def test_a_recurrent_layer_has_its_second_derivative():
    class Penalised(Job):
        def forward(self, x, y):
            with torch.backends.cudnn.flags(enabled=False):
                out = self.model(x := x.clone().requires_grad_())
                (slope,) = torch.autograd.grad(out.sum(), x, create_graph=True)
            return F.cross_entropy(out, y) + slope.square().sum()

    if harness.DEVICE == "cuda":
        pytest.skip("the simulated card's RNNs are always cuDNN's, which has none")
    plain, job = (Penalised(harness.Recurrent, length=4) for _ in range(2))
    with jupyter_gpu.fitbatch(micro_batch=8):
        job.run(1)
    assert job.distance(plain.run(1)) < ROUNDING


class Attending(nn.Module):
    def __init__(self, run=lambda block, x: block(x), hidden=64):
        super().__init__()
        self.first, self.run = nn.Linear(FEATURES, WIDTH), run
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 2, hidden, 0.3, batch_first=True) for _ in range(6)
        )

    def forward(self, x):
        x = self.first(x)
        for block in self.blocks:
            x = self.run(block, x)
        return x[..., :CLASSES].mean(1)


@pytest.mark.card
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("host", [nullcontext, harness.full_host])
def test_a_checkpoint_gets_the_masks_of_its_forward_whenever_recording_starts(
    card, reentrant, host
):
    runs = []

    def checkpointed(block, x):
        def noting(x):
            out = block(x)
            runs.append(out.detach().sum())
            return out.sin()  # so that the second run does not stop before the note

        return checkpoint(noting, x, use_reentrant=reentrant)

    job = Job(lambda: Attending(checkpointed, hidden=256), dtype=torch.float32)
    for block in job.model.blocks:
        block.dropout.p = 0  # to draw the widest mask takes about all that a checkpoint leaves
    need = harness.peak_of(card, job.step)
    with harness.room(card, 0.7 * need), host(), jupyter_gpu.fitbatch() as fit:
        for _ in range(2):
            runs.clear()
            job.step()
            assert apart(flat(runs[:6]), flat(runs[:5:-1])) < 1e-4
    assert fit.report.ooms


@pytest.mark.card
def test_a_state_of_the_generator_gives_the_same_masks_watched_and_recorded(card):
    """As gradient caching needs, whose first pass has no graph and may fit."""
    job = Job(Attending, dtype=torch.float32)
    need = harness.peak_of(card, job.step)
    with harness.room(card, 0.4 * need), jupyter_gpu.fitbatch():
        for _ in range(3):
            for trains in (False, True), (True, False):
                state, outputs = torch.cuda.get_rng_state(), []
                for has_a_graph in trains:
                    torch.cuda.set_rng_state(state)
                    with torch.set_grad_enabled(has_a_graph):
                        out = job.model(job.x)
                    if has_a_graph:
                        out.sum().backward()
                    outputs.append(flat([out]))
                assert apart(*outputs) < 1e-4


@pytest.mark.card
@pytest.mark.parametrize("exact", [False, True])
@pytest.mark.parametrize("length", [64, 7])  # with 7, only every other sample can start a chunk
def test_attention_with_dropout_is_split_with_the_plain_masks(exact, length):
    plain = Job(Attending, dtype=torch.float32, length=length).run(2)
    with jupyter_gpu.fitbatch(micro_batch=6, exact=exact) as fit, harness.kernels("relu") as rows:
        job = Job(Attending, dtype=torch.float32, length=length).run(2)
    assert fit.report.exact and max(rows) == 6 and job.distance(plain) < 1e-4


@pytest.mark.card
@pytest.mark.parametrize(("kernel", "options"), [("flash", ()), ("cudnn", (None, True))])
def test_attention_kernels_that_also_return_numbers_are_split(kernel, options):
    attend = getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}_attention")

    class Fused(nn.Module):
        def forward(self, x):
            heads = x[:, None].bfloat16()
            out, *_ = attend(heads, heads, heads, *options)
            return x + out[:, 0]

    plain, job = (Job(lambda: harness.Net(Fused, 2), dtype=torch.float32) for _ in range(2))
    with jupyter_gpu.fitbatch(micro_batch=8), harness.kernels(attend.__name__) as rows:
        job.run(3)
    assert max(rows) == 8 and job.distance(plain.run(3)) < 0.01


@pytest.mark.card
def test_under_a_kernel_that_draws_otherwise_masks_do_not_depend_on_the_size(monkeypatch):
    def run(size):
        with jupyter_gpu.fitbatch(micro_batch=size) as fit, harness.kernels("relu") as rows:
            job = Job(Attending, dtype=torch.float32).run(2)
        assert fit.report.differences == ("random draws",) and max(rows) == size
        return job

    monkeypatch.setattr(attention, "_draws_in_order", lambda *_: False)
    assert run(8).distance(run(5)) < 1e-4


class Speech(Job):
    form = "rows"
    options = MappingProxyType({})

    def forward(self, x, y):
        log_probs = self.model.blocks(self.model.first(x)).log_softmax(-1).transpose(0, 1)
        rows = torch.arange(len(x), device="cpu")
        frames, lengths = 64 - rows % 9, rows % 6
        frames[3] = 2  # too few for its labels
        labels = (y[:, None] + torch.arange(5, device=y.device)) % 7 + 1
        if self.form != "rows":
            labels = labels[torch.arange(5, device="cpu") < lengths[:, None]]
        if self.form == "tuples":
            frames, lengths = tuple(frames.tolist()), tuple(lengths.tolist())
        losses = F.ctc_loss(log_probs, labels, frames, lengths, zero_infinity=True, **self.options)
        if self.form == "rows":
            frames -= 1
        return losses.square().mean() / 1e4


@pytest.mark.parametrize(
    ("form", "reduction"), [("rows", "mean"), ("joined", "sum"), ("tuples", "none")]
)
def test_a_ctc_loss_is_split(form, reduction):
    plain, job = Speech(), Speech()
    for each in (plain, job):
        each.form, each.options = form, {"reduction": reduction}
    with jupyter_gpu.fitbatch(micro_batch=8), harness.kernels("gelu") as rows:
        job.run(1)
    passes = 1 if reduction == "none" else 2  # the square of a sum needs that sum first
    assert rows == [8] * 16 * passes and job.distance(plain.run(1)) < ROUNDING


def test_a_ctc_loss_with_its_lengths_on_the_host_is_the_plain_one_while_it_is_watched():
    plain, job = Speech(), Speech()
    with jupyter_gpu.fitbatch():
        job.run()
    assert job.distance(plain.run()) == 0


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("size", [None, 8])
def test_an_operator_that_takes_a_function_runs_on_the_whole_batch(size):
    from torch.nn.attention.flex_attention import flex_attention

    class Flex(nn.Module):
        def forward(self, x):
            heads = x.detach()[:, None]  # it has no backward on the CPU
            x = x + flex_attention(heads, heads, heads, lambda score, *_: score / 2)[:, 0]
            return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))

    plain, job = (Job(lambda: harness.Net(Flex, 2), dtype=torch.float32) for _ in range(2))
    with jupyter_gpu.fitbatch(micro_batch=size):
        job.run(2)
    assert job.distance(plain.run(2)) < 1e-4


def test_a_kernel_may_import_a_module_from_a_written_out_program():
    """PyTorch's C++ does so at a first use, as `strptime` does at each."""
    with jupyter_gpu.fitbatch(micro_batch=8):
        Job().run(2)
        functions = [x for x in gc.get_objects() if type(x) is types.FunctionType]
        written = next(x for x in functions if x.__code__.co_filename.endswith("(written out)"))
    code = (lambda parse: parse("2", "%d")).__code__
    assert types.FunctionType(code, written.__globals__)(time.strptime).tm_mday == 2
