"""Real CUDA out-of-memory errors. The allocator's limit makes them, so any card will do."""

import gc

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import jupyter_gpu
from tests.fitting import harness
from tests.fitting.harness import CANNOT, CLASSES, FEATURES, ROUNDING, Job, Net, apart
from tests.support.cuda import MIB, leave, peak_of, room

pytestmark = [pytest.mark.gpu, pytest.mark.card_too]

# 16 MiB for each activation: the allocator's blocks of 2 and 20 MiB must not decide a test.
LARGE = {"rows": 64, "length": 2048, "device": "cuda:0"}


@pytest.fixture(autouse=True)
def cuda():
    if not torch.cuda.is_available():
        pytest.skip("this torch has no CUDA")
    tf32 = torch.backends.cudnn.allow_tf32
    torch.backends.cudnn.allow_tf32 = False
    yield
    torch.backends.cudnn.allow_tf32 = tf32
    for card in range(torch.cuda.device_count()):
        torch.cuda.set_per_process_memory_fraction(1.0, card)
    gc.collect()
    torch.cuda.empty_cache()


@pytest.fixture
def two_cards():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")


@pytest.mark.parametrize("loss", [F.cross_entropy, harness.contrastive], ids=["stock", "other"])
def test_an_oom_in_the_forward(loss):
    plain, job = (Job(loss=loss, **LARGE) for _ in range(2))
    with room(0.4 * peak_of(plain.run)), jupyter_gpu.fitbatch() as fit:
        job.run()
    assert fit.report.ooms[0].where == "forward"
    assert job.distance(plain) < ROUNDING


def test_an_oom_in_the_backward():
    plain, job = Job(**LARGE).run(), Job(**LARGE)
    with jupyter_gpu.fitbatch() as fit:
        job.step()
        job.step(before_backward=lambda: leave(4 * MIB))
        job.step()
    assert (fit.report.ooms[0].step, fit.report.ooms[0].where) == (2, "backward")
    assert job.distance(plain) < ROUNDING


def test_a_refusal_leaves_the_card_clean():
    Job(**LARGE).run(1)
    job = Job(harness.with_no_way_to_cut, rows=2, length=2**20, device="cuda:0")
    gc.collect()
    before = torch.cuda.memory_allocated()
    with (
        pytest.raises(torch.OutOfMemoryError),
        room(64 * MIB),
        harness.full_host(),
        jupyter_gpu.fitbatch() as fit,
    ):
        job.run()
    assert fit.report.refusal.startswith(CANNOT)
    assert torch.cuda.memory_allocated() <= before + MIB


def test_max_memory_holds_for_the_block_only():
    plain, job = Job(**LARGE), Job(**LARGE)
    need = peak_of(plain.run)
    torch.cuda.empty_cache()
    budget = torch.cuda.memory_reserved() + int(0.4 * need)
    torch.cuda.set_per_process_memory_fraction(0.9, 0)
    torch.cuda.reset_peak_memory_stats()
    with jupyter_gpu.fitbatch(max_memory=budget) as fit:
        job.run()
    assert torch.cuda.max_memory_reserved() <= budget
    assert fit.report.sizes and job.distance(plain) < ROUNDING
    assert torch.cuda.get_per_process_memory_fraction(0) == pytest.approx(0.9)
    assert peak_of(job.run) > 0.9 * need


def test_autocast_with_a_scaler():
    def train(job):
        scaler = torch.amp.GradScaler("cuda")
        for _ in range(4):
            job.optimizer.zero_grad()
            with torch.autocast("cuda", torch.float16):
                loss = job.forward(job.x, job.y)
            scaler.scale(loss).backward()
            scaler.unscale_(job.optimizer)
            job.gradients.append(harness.flat(w.grad for w in job.model.parameters()))
            job.losses.append(loss.item())
            scaler.step(job.optimizer)
            scaler.update()

    options = LARGE | {"rows": 256, "dtype": torch.float32}
    plain, job = Job(**options), Job(**options)
    with room(0.4 * peak_of(lambda: train(plain))), jupyter_gpu.fitbatch() as fit:
        train(job)
    assert fit.report.sizes
    assert job.distance(plain) < 0.02


class Recurrent(nn.Module):
    def __init__(self, dropout=0.3):
        super().__init__()
        self.rnn = nn.LSTM(FEATURES, 64, 3, batch_first=True, dropout=dropout)
        self.head = nn.Linear(64, CLASSES)

    def forward(self, x):
        return self.head(self.rnn(x)[0].mean(1))


class Gained(nn.Module):
    """The output is linear in `gain`, so it tells what that weight's gradient must be."""

    def __init__(self, body):
        super().__init__()
        self.body, self.gain = body, nn.Parameter(torch.ones(CLASSES))

    def forward(self, x):
        return self.body(x) * self.gain


@pytest.mark.parametrize("build", [harness.with_dropout, Recurrent], ids=["dropout", "cudnn_rnn"])
def test_the_gradient_belongs_to_the_draws_that_the_user_saw(build):
    job = Job(lambda: Gained(build()), rows=16, length=4, device="cuda:0")
    seen = []
    with jupyter_gpu.fitbatch(micro_batch=4) as fit:
        for _ in range(3):
            job.optimizer.zero_grad()
            out = job.model(job.x)
            (out**2).sum().backward()
            seen.append(harness.flat([out]))
            expected = harness.flat([2 * (out.detach() ** 2).sum(0)])
            assert apart(harness.flat([job.model.gain.grad]), expected) < ROUNDING
    assert apart(seen[1], seen[2]) > 1e-6, "each step draws anew"
    assert fit.report.differences == (("random draws",) if build is Recurrent else ())
    assert [size.micro_batch for size in fit.report.sizes] == [4]


class Stacked(nn.Module):
    """The output is linear in `gain`, so it tells what that weight's gradient must be."""

    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.ones(()))
        self.layers = nn.ModuleList(nn.GRU(FEATURES, FEATURES, 2, dropout=0.5) for _ in range(9))

    def forward(self, x):
        for layer in self.layers:
            x = x + layer(x)[0]
        return x * self.gain


def test_a_cudnn_rnn_draws_in_the_backward_what_it_drew_in_the_forward():
    model, x = Stacked().cuda(), torch.randn(8, 16, FEATURES).cuda()
    with jupyter_gpu.fitbatch(micro_batch=4) as fit:
        for _ in range(2):
            model.zero_grad()
            (loss := model(x).square().sum()).backward()
            assert model.gain.grad.item() == pytest.approx(2 * loss.item(), rel=1e-4)
    assert fit.report.sizes and fit.report.differences == ("random draws",)


def test_a_step_can_be_captured_as_a_cuda_graph(request):
    if request.config.getoption("--card"):
        pytest.skip("the simulated card cannot replay a graph")
    job = Job(lambda: Gained(harness.with_dropout()), device="cuda:0")
    with torch.cuda.stream(torch.cuda.Stream()):  # a capture needs a warm-up on a side stream
        job.model(job.x).sum().backward()
    torch.cuda.synchronize()
    job.model.zero_grad()
    graph = torch.cuda.CUDAGraph()
    with jupyter_gpu.fitbatch(), torch.cuda.graph(graph):
        out = job.model(job.x)
        out.sum().backward()
    graph.replay()
    assert apart(harness.flat([job.model.gain.grad]), harness.flat([out.sum(0)])) < ROUNDING


@pytest.mark.filterwarnings("error:RNN module weights are not part")
def test_a_cudnn_rnn_keeps_its_flat_weights(request):
    if request.config.getoption("--card"):
        pytest.skip("the simulated card does not flatten an RNN's weights")
    options = {"rows": 256, "length": 256, "device": "cuda:0"}
    plain, job = (Job(lambda: Recurrent(0.0), **options) for _ in range(2))
    with room(0.4 * peak_of(plain.run)), jupyter_gpu.fitbatch() as fit:
        job.run()
    assert fit.report.sizes and job.distance(plain) < ROUNDING
    assert len({w.untyped_storage().data_ptr() for w in job.model.rnn.parameters()}) == 1
    assert job.run(1).distance(plain.run(1)) < ROUNDING


@pytest.mark.parametrize("card", [0, 1])
def test_data_parallel_with_one_card_short(two_cards, card):
    options = LARGE | {"rows": 128}
    plain, job = (Job(lambda: nn.DataParallel(Net(), [0, 1]), **options) for _ in range(2))
    torch.empty(1, device="cuda:1")
    with room(0.5 * peak_of(plain.run, card), card), jupyter_gpu.fitbatch() as fit:
        job.run()
    assert fit.report.ooms and job.distance(plain) < ROUNDING


class Spread(Net):
    def forward(self, x):
        x = self.blocks[:2](self.first(x))
        return self.head(self.blocks[2:](x.to("cuda:1")).mean(1).to("cuda:0"))


@pytest.mark.parametrize("card", [0, 1])
def test_a_model_over_two_cards(two_cards, card):
    plain, job = Job(Spread, **LARGE), Job(Spread, **LARGE)
    for each in (plain, job):
        each.model.blocks[2:].to("cuda:1")
    with room(0.5 * peak_of(plain.run, card), card), jupyter_gpu.fitbatch() as fit:
        job.run()
    assert fit.report.sizes and job.distance(plain) < ROUNDING
