"""What differs on CUDA: 16-bit ranges, the device thread, the allocator, cuDNN and graphs."""

import gc
import os
from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import jupyter_gpu
from tests.fitting import harness
from tests.fitting.harness import CLASSES, FEATURES, ROUNDING, Job, Net, Recurrent, apart, flat
from tests.fitting.processes import in_a_process
from tests.support import cuda
from tests.support.cuda import MIB

pytestmark = pytest.mark.card


def methods(fit):
    return {size.method for size in fit.report.sizes}


def scaled_gradients(model, loss, steps=3):
    """Under float16 autocast and a loss scale, as with GradScaler."""
    found = []
    for _ in range(steps):
        with torch.autocast("cuda", torch.float16):
            value = loss()
        (value * 1024).backward()
        found.append(flat(weight.grad for weight in model.parameters()))
        model.zero_grad()
    return found


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.low = nn.Conv2d(1, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1)
        self.up = nn.Conv2d(8, 1, 3, padding=1)

    def forward(self, x):
        skip = self.down(x).relu()
        low = F.interpolate(self.low(F.max_pool2d(skip, 2)).relu(), scale_factor=2)
        return self.up(torch.cat([skip, low], 1))


def segmentation(loss):
    model, x = UNet().cuda(), torch.randn(8, 1, 192, 192).cuda()
    nn.init.constant_(model.up.bias, 0.6)
    return model, lambda: loss(model(x), (x > 0).float())


def long_text():
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(
        vocab_size=64,
        n_embd=16,
        n_layer=1,
        n_head=1,
        resid_pdrop=0.0,
        embd_pdrop=0.0,
        attn_pdrop=0.0,
    )
    model, x = GPT2LMHeadModel(config).cuda(), torch.randint(4, (6, 1024)).cuda()
    return model, lambda: model(input_ids=x, labels=x).loss


def dice(logits, mask):
    return 1 - (logits.sigmoid() * mask).sum() / (logits.sigmoid() + mask).sum()


DENSE_OUTPUTS = {
    "unet": lambda: segmentation(F.binary_cross_entropy_with_logits),
    "unet_dice": lambda: segmentation(dice),
    "gpt2": long_text,
}


@pytest.mark.parametrize("name", DENSE_OUTPUTS)
def test_sums_beyond_the_range_of_float16_do_not_stop_a_split(name):
    torch.manual_seed(0)
    job = DENSE_OUTPUTS[name]()
    (plain,) = scaled_gradients(*job, steps=1)
    with jupyter_gpu.fitbatch(micro_batch=2) as fit:
        fitted = scaled_gradients(*job)
    assert methods(fit) == {"split"}
    assert max(apart(each, plain) for each in fitted) < 0.01


class WeakMixing(nn.Module):
    def __init__(self, first):
        super().__init__()
        self.first, self.head = first, nn.Linear(16, CLASSES)

    def forward(self, x):
        h = self.first(x)
        h = h + 0.001 * h[torch.arange(len(h), device=h.device) - 1]
        return self.head(h.mean(1))


def test_mixing_that_is_weaker_than_rounding_is_kept():
    plain, job = (Job(lambda: WeakMixing(nn.Linear(FEATURES, 16))) for _ in range(2))
    with jupyter_gpu.fitbatch(micro_batch=8):
        job.run()
    assert job.distance(plain.run()) < ROUNDING


class Vocabulary(nn.Module):
    """A row's logits take 8 MiB."""

    def __init__(self, arrange):
        super().__init__()
        self.head, self.arrange = nn.Linear(FEATURES, 2**15), arrange

    def forward(self, x):
        return self.arrange(self.head(x))


def large_outputs(arrangement):
    arrange = {
        "batch_first": lambda out: out,
        "time_major": lambda out: out.transpose(0, 1),
        "mixing": lambda out: (out + out[torch.arange(len(out), device=out.device) - 1]).cumsum(1),
    }[arrangement]
    plain, job = (
        Job(
            lambda: Vocabulary(arrange),
            lambda out, y: out.tanh().mean(),
            rows=6,
            dtype=torch.float32,
        )
        for _ in range(2)
    )
    with jupyter_gpu.fitbatch(micro_batch=2) as fit:
        job.run(1)
    return fit.report.paged_bytes, job.distance(plain.run(1)), methods(fit)


@pytest.mark.parametrize("arrangement", ["batch_first", "time_major", "mixing"])
def test_large_outputs_are_split_with_no_copy_on_the_host(arrangement):
    copies, distance, used = in_a_process(large_outputs, arrangement)
    assert not copies
    assert distance < 1e-4 and used == {"split"}


def test_a_gradient_penalty_with_an_oom_in_its_last_backward(capped):
    class Penalised(Job):
        def forward(self, x, y):
            out = self.model(x := x.clone().requires_grad_())
            (slope,) = torch.autograd.grad(out.sum(), x, create_graph=True)
            return F.cross_entropy(out, y) + 1e4 * slope.square().sum()

    job = Penalised()
    with jupyter_gpu.fitbatch() as fit:
        job.step()
        job.step(before_backward=lambda: capped.fail_after(20))
        job.step()
    assert (fit.report.ooms[0].step, fit.report.ooms[0].where) == (2, "backward")
    assert job.distance(Penalised().run()) < ROUNDING


def test_a_refusal_under_a_limit_counts_what_the_limit_leaves():
    job = Job(harness.with_no_way_to_cut, rows=1, length=2**20)
    gc.collect()
    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + 64 * MIB
    with (
        pytest.raises(torch.OutOfMemoryError),
        harness.full_host(),
        jupyter_gpu.fitbatch(max_memory=limit) as fit,
    ):
        job.run()
    assert "It asked for 128 MiB, with 32.0 MiB free under a limit of" in fit.report.refusal
    assert "another process" not in fit.report.refusal


class Spread(Net):
    def forward(self, x):
        x = self.blocks[:3](self.first(x))
        return self.head(self.blocks[3:](x.to("cuda:1")).mean(1).to("cuda:0"))


def over_two_cards(short):
    os.environ["CARD_COUNT"] = "2"
    plain, job = (Job(Spread, rows=64, length=2048) for _ in range(2))
    for each in (plain, job):
        each.model.blocks[3:].to("cuda:1")
    torch.empty(1, device="cuda:1")
    with cuda.room(0.7 * cuda.peak_of(plain.run, short), short), jupyter_gpu.fitbatch() as fit:
        job.run()
    return job.distance(plain), fit.report


@pytest.mark.parametrize("short", [0, 1])
def test_the_card_that_is_short_decides_the_size(short):
    distance, report = in_a_process(over_two_cards, short)
    assert distance < ROUNDING
    assert {oom.step for oom in report.ooms} == {1} and report.sizes[-1].micro_batches in (2, 3), (
        report
    )


def test_nothing_is_copied_or_read_while_a_graph_is_captured(card):
    job = Job(harness.with_batchnorm)

    def captured():
        before = card.counters()
        with card.capturing():
            job.forward(job.x, job.y).backward()
        return [card.counters()[key] - before[key] for key in ("launches", "syncs")]

    captured()
    plain = captured()
    with jupyter_gpu.fitbatch():
        assert captured() == plain


def test_with_memory_to_spare_watching_never_waits_for_the_card(card):
    job = Job(harness.with_batchnorm, lambda out, y: (out[:, :1] + job.x.flatten(1).sin()).std())

    def waits():
        before = card.counters()["syncs"]
        job.step()
        return card.counters()["syncs"] - before

    plain = waits()
    with jupyter_gpu.fitbatch():
        job.run(2)
        assert waits() == plain


@pytest.mark.parametrize("loss", [torch.nn.functional.cross_entropy, harness.contrastive])
def test_a_split_step_takes_few_kernels_and_one_wait(card, loss):
    job = Job(loss=loss)

    def counted(parts):
        before = card.counters()
        job.optimizer.zero_grad()
        for part in zip(job.x.chunk(parts), job.y.chunk(parts), strict=True):
            job.forward(*part).backward()
        job.optimizer.step()
        return [card.counters()[key] - before[key] for key in ("launches", "syncs")]

    launches, waits = counted(4)
    with jupyter_gpu.fitbatch(micro_batch=8):
        ours = [counted(1) for _ in range(4)][-1]
    assert ours[0] <= launches * (1.5 if loss is harness.contrastive else 1.15)
    assert ours[1] <= waits + 1


def is_watched():
    return bool(torch._C._len_torch_dispatch_stack())


def unfreeze(job):
    job.model.first.requires_grad_(True)


def add_an_optimizer(job):
    job.optimizer = torch.optim.AdamW(job.model.parameters())


def call_twice(job):
    job.forward = lambda x, y: job.loss(job.model(x) + job.model(x), y)


def lengthen(job):
    job.x = job.x.repeat(1, 2, 1)


def raise_the_floor(job):
    job.ballast = torch.empty(2**20, dtype=torch.uint8, device="cuda")


@pytest.mark.parametrize(
    "change", [unfreeze, add_an_optimizer, call_twice, lengthen, raise_the_floor]
)
def test_the_mode_is_off_for_steps_like_those_that_fitted_and_on_for_any_other(capped, change):
    def run(job, limit):
        job.model.first.requires_grad_(False)
        seen = []
        with limit, jupyter_gpu.fitbatch():
            job.run(3)
            seen.append(is_watched())
            change(job)
            job.step()
            seen.append(is_watched())
            job.run(2)
        return seen

    need, plain, job = harness.peak_of(capped, Job().run), Job(), Job()
    run(plain, nullcontext())
    assert run(job, harness.room(capped, 1.05 * need)) == [False, True]
    assert job.distance(plain) < ROUNDING


def test_steps_that_vary_in_size_near_the_limit_stay_watched(capped):
    job = Job()
    with harness.room(capped, 1.1 * harness.peak_of(capped, job.run)), jupyter_gpu.fitbatch():
        for length in [64, 60, 50, 62] * 3:
            job.step(length)
            assert is_watched()


def test_an_lstms_flat_weights_are_never_read_back(card):
    def waits(job):
        before = card.counters()["syncs"]
        job.run()
        return card.counters()["syncs"] - before

    plain, job = waits(Job(Recurrent)), Job(Recurrent)
    with jupyter_gpu.fitbatch():
        assert waits(job) <= plain + 3


def test_the_seed_of_cudnns_dropout_does_not_stop_a_split():
    job = Job(lambda: Recurrent(0.2))
    with jupyter_gpu.fitbatch(micro_batch=8) as fit:
        job.run()
    assert methods(fit) == {"split"}


def test_under_exact_cudnns_dropout_draws_what_the_plain_cell_does(capped):
    def run():
        job = Job(
            lambda: nn.Sequential(
                Net(), nn.Unflatten(1, (1, -1)), nn.Linear(CLASSES, FEATURES), Recurrent(0.2)
            )
        )
        return job.run()

    need, plain = harness.peak_of(capped, run), run()
    with harness.room(capped, 0.6 * need), jupyter_gpu.fitbatch(exact=True) as fit:
        job = run()
    assert fit.report.ooms and fit.report.exact and job.distance(plain) < ROUNDING


def pager_in_the_last_step():
    class Pointing(Net):
        def forward(self, x):
            x.data_ptr()  # as Triton's launcher does
            seen.append(torch._C._len_torch_dispatch_stack())
            return super().forward(x)

    seen = []
    with jupyter_gpu.fitbatch():
        Job(Pointing).run(6)
    return seen[-1]


def test_a_kernel_outside_torch_does_not_keep_the_pager_on_an_empty_card():
    assert in_a_process(pager_in_the_last_step) == 0


def test_after_an_oom_an_update_that_fits_takes_the_plain_launches(card):
    def launches_of_an_update(job):
        job.optimizer = torch.optim.AdamW(job.model.parameters())
        job.run(3).forward(job.x, job.y).backward()
        before = card.counters()["launches"]
        job.optimizer.step()
        return card.counters()["launches"] - before

    plain, job = Job(), Job()
    need, expected = harness.peak_of(card, plain.step), launches_of_an_update(plain)
    for watched in (nullcontext, harness.always_watched):
        with harness.room(card, 0.5 * need), watched(), jupyter_gpu.fitbatch() as fit:
            assert launches_of_an_update(job) == expected
        assert fit.report.ooms


def trainer_on_two_cards(folder):
    os.environ["CARD_COUNT"] = "2"
    import transformers

    def train(after_each_step=lambda: None):
        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "num_attention_heads": 2, "intermediate_size": 128}
        config = transformers.BertConfig(vocab_size=99, num_hidden_layers=4, **sizes)
        model = transformers.BertForSequenceClassification(config)
        data = [{"input_ids": x, "labels": int(x[0]) % 2} for x in torch.randint(1, 99, (128, 64))]
        arguments = transformers.TrainingArguments(
            folder, per_device_train_batch_size=16, num_train_epochs=1, optim="sgd"
        )
        callback = transformers.TrainerCallback()
        callback.on_step_end = lambda *_, **__: after_each_step()
        before = flat(model.parameters())
        transformers.Trainer(model, arguments, train_dataset=data, callbacks=[callback]).train()
        return flat(model.parameters()) - before

    card, plain, sent = harness.allocator(), [], set()
    need = harness.peak_of(card, lambda: plain.append(train()))
    with harness.room(card, 0.6 * need), jupyter_gpu.fitbatch() as fit:
        moved = train(lambda: sent.add(fit.report.paged_bytes))
    return apart(moved, plain[0]), len(sent), fit.report


def test_trainer_splits_each_cards_share_under_data_parallel(tmp_path):
    distance, paging_steps, report = in_a_process(trainer_on_two_cards, str(tmp_path))
    last = report.sizes[-1]
    assert (last.model, last.batch, last.micro_batches, last.calls) == ("DataParallel", 16, 2, 3)
    assert distance < 1e-2 and paging_steps == 1 and report.exact
