"""What cannot be split goes on with the plain cell's result, bit for bit but for tiles."""

import copy
import ctypes
import io
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import jupyter_gpu
from jupyter_gpu import ram
from jupyter_gpu.fitting.paging import buffers
from jupyter_gpu.fitting.utils import host, internals
from tests.fitting import harness
from tests.fitting.harness import DEVICE, ROUNDING, Job, Net, apart, flat

pytestmark = pytest.mark.card_too


@pytest.fixture(autouse=True)
def only_paged():
    with harness.only_paged():
        yield


class Mixing(Net):
    def forward(self, x):
        return super().forward(x - x.mean(0))


def plain_and_fitted(capped, share, make, run=Job.run):
    plain, job = make(), make()
    torch.manual_seed(1)
    need = harness.peak_of(capped, lambda: run(plain))
    torch.manual_seed(1)
    with harness.room(capped, share * need), harness.weights_stay(), jupyter_gpu.fitbatch() as fit:
        run(job)
    assert fit.report.paged_bytes and fit.report.exact
    return plain, job, fit.report


def has_its_data(tensor):
    return tensor.untyped_storage().nbytes() >= tensor.nbytes


@pytest.mark.parametrize("extra", [harness.BatchNorm, lambda: nn.Dropout(0.3)], ids=["bn", "drop"])
def test_a_paged_step_is_the_plain_one(capped, precision, capsys, extra):
    plain, job, report = plain_and_fitted(capped, 0.6, lambda: Job(lambda: Mixing(extra)))
    assert job.distance(plain) == 0
    assert (flat(job.model.buffers()) == flat(plain.model.buffers())).all()
    assert len(report.ooms) <= 3 and {size.method for size in report.sizes} == {"offload"}
    (line,) = harness.notices(capsys.readouterr().err)
    assert "iB were moved to host memory and back" in line


@pytest.mark.card
def test_a_settled_step_copies_little_more_than_is_lacking_and_never_waits(card):
    if DEVICE == "cpu":
        pytest.skip("only the card counts copies and waits")

    def counted(job):
        job.optimizer.zero_grad()
        before = card.counters()
        job.forward(job.x, job.y).backward()
        return {name: count - before[name] for name, count in card.counters().items()}

    plain, job = (Job(lambda: Mixing(depth=24)) for _ in range(2))
    need = harness.peak_of(card, plain.run)
    with harness.room(card, 0.6 * need), jupyter_gpu.fitbatch():
        job.run(5)
        paged = counted(job)
    assert 0 < paged["copied"] / 2 <= 1.3 * 0.4 * need
    assert paged["refusals"] == 0 and paged["syncs"] <= counted(plain)["syncs"] + 1


OVERSIZED = {
    "pointwise": lambda a, b: (a * b).tanh_(),
    "softmax": lambda a, b: (a + b).log_softmax(1),
    "product": lambda a, b: a @ b[:256],
    "summed_product": lambda a, b: a.T @ b,
    "cat": lambda a, b: torch.cat([a, b], 1),
    "convolution": lambda a, b: F.conv1d(a.view(-1, 4, 64), b[:4, :12].reshape(4, 4, 3)),
    "no_axis": lambda a, b: (a + b).flatten().cumsum(0),
}


@pytest.mark.parametrize("name", OVERSIZED)
def test_an_operator_whose_operands_do_not_fit_together(capped, name):
    def run():
        a, b = (weight.exp().expand(1024, 256) * noise for weight in weights)
        loss = OVERSIZED[name](a, b).square().mean()
        return loss.item(), flat(torch.autograd.grad(loss, weights))

    torch.manual_seed(0)
    weights = [torch.randn(256, dtype=torch.float64).to(DEVICE).requires_grad_() for _ in range(2)]
    noise = torch.randn(1024, 1, dtype=torch.float64).to(DEVICE)
    expected = run()
    with harness.room(capped, 3.2 * 2**20), jupyter_gpu.fitbatch() as fit:  # each takes 2 MiB
        got = run()
    assert fit.report.paged_bytes and (len(fit.report.ooms) <= 3 or DEVICE == "cpu")
    assert max(map(apart, got, expected)) < ROUNDING


def heavy(make_optimizer, clips=False):
    def build():
        layers = [layer for _ in range(8) for layer in (nn.Linear(256, 256), nn.Tanh())]
        return nn.Sequential(nn.Flatten(), *layers, nn.Linear(256, 5))

    job = Job(build, rows=2)
    job.optimizer = make_optimizer(job.model.parameters())
    if clips:
        job.optimizer.register_step_pre_hook(
            lambda *_: nn.utils.clip_grad_norm_(job.model.parameters(), 0.1) is None or None
        )
    return job


OPTIMIZERS = {
    "adamw": torch.optim.AdamW,
    "foreach": lambda weights: torch.optim.AdamW(weights, foreach=True),
    "fused": lambda weights: torch.optim.AdamW(weights, fused=True),
    "momentum": lambda weights: torch.optim.SGD(weights, 0.1, 0.9),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("share", [0.9, 0.7])
def test_an_oom_in_the_optimizer_or_in_clipping_is_survived(capped, name, share):
    if (name, harness.DEVICE) == ("adamw", "cuda"):
        share *= 0.75  # to take one weight at a time saves a quarter, with no paging
    plain, job, _ = plain_and_fitted(capped, share, lambda: heavy(OPTIMIZERS[name], clips=True))
    assert job.distance(plain) < ROUNDING


def test_state_that_never_fits_can_be_stepped_and_saved_by_a_plain_cell(capped, capsys):
    plain, job = heavy(torch.optim.AdamW), heavy(torch.optim.AdamW)
    saved = io.BytesIO()
    with harness.room(capped, 1.8 * job.weights().nbytes):
        with jupyter_gpu.fitbatch():
            job.run()
        assert "stays in host memory" in capsys.readouterr().err
        before = harness.torch_state()
        job.run(2)
        torch.save(job.optimizer.state_dict(), saved)
        assert not harness.changes(before, harness.torch_state())
    assert job.distance(plain.run(5)) < ROUNDING
    saved.seek(0)
    again = heavy(torch.optim.AdamW)
    again.model.load_state_dict(job.model.state_dict())
    again.optimizer.load_state_dict(torch.load(saved))
    for each in (again, job, plain):
        each.step()
    assert max(apart(each.weights(), plain.weights()) for each in (again, job)) < ROUNDING


def through_a_pointer(tensor):
    """On the simulated card too, memory can be read at its address."""
    return (ctypes.c_double * tensor.numel()).from_address(tensor.data_ptr())[:]


def on_a_thread(tensor):
    found = []
    thread = threading.Thread(target=lambda: found.append(flat([tensor + 0])))
    thread.start()
    thread.join()
    return found[0]


def through_a_file(tensor):
    torch.save(tensor, file := io.BytesIO())
    return flat([torch.load(io.BytesIO(file.getvalue()))])


READERS = {
    "pointer": through_a_pointer,
    "thread": on_a_thread,
    "file": through_a_file,
    "list": lambda tensor: tensor.tolist(),
    "deepcopy": lambda tensor: flat([copy.deepcopy(tensor)]),
    "dlpack": lambda tensor: flat([torch.from_dlpack(tensor)]),
    "numpy": lambda tensor: tensor.cpu().numpy(),
    "view": lambda tensor: flat([tensor[:100], tensor[100:]]),
}


@pytest.mark.parametrize("reader", READERS)
def test_a_tensor_that_is_away_comes_back_for_any_reader(capped, reader):
    with harness.room(capped, 2**20), jupyter_gpu.fitbatch() as fit:
        made = [torch.full((2**14,), n, dtype=torch.float64, device=DEVICE) for n in range(1, 13)]
        assert fit.report.ooms and set(READERS[reader](made[0])) == {1}
        del made


def test_tensors_that_are_away_can_be_taken_to_the_cpu_on_a_full_card(capped):
    with harness.room(capped, 2**20), jupyter_gpu.fitbatch():
        made = [torch.full((2**16,), n, dtype=torch.float32, device=DEVICE) for n in range(12)]
        assert [(tensor.cpu().abs() + 1).mean().item() for tensor in made] == [*range(1, 13)]
        del made


def test_a_tensor_that_is_away_can_be_viewed_in_inference_mode(capped):
    with harness.room(capped, 2**20), jupyter_gpu.fitbatch():
        made = [torch.full((2**16,), n, dtype=torch.float32, device=DEVICE) for n in range(12)]
        with torch.inference_mode():
            assert [tensor[1:].mean().item() for tensor in made] == [*range(12)]
        del made


def test_a_constructor_that_allocates_past_the_dispatcher_finds_room(capped):
    values = [1.0] * 2**15
    with harness.room(capped, 2**20), jupyter_gpu.fitbatch():
        made = [torch.ones(2**15, device=DEVICE) for _ in range(12)]
        made += [torch.tensor(values, device=DEVICE) for _ in range(12)]
        # Not from 0: a number becomes a host tensor, which only the capped CPU would count.
        assert sum(made[1:], made[0]).sum() == 24 * 2**15
        del made


def test_a_custom_function_may_read_its_operands_and_saved_tensors_by_address(capped):
    class Raw(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            address = x.data_ptr()
            ctx.save_for_backward(x)
            out = x.sin().clone()  # allocates, while the address is in use
            assert (ctypes.c_double * 1).from_address(address)[0] == x.flatten()[0].item()
            return out

        @staticmethod
        def backward(ctx, gradient):
            (x,) = ctx.saved_tensors
            assert through_a_pointer(x)[-1] == x.flatten()[-1].item()
            return gradient * x.cos()

    class Layer(nn.Module):
        def forward(self, x):
            return Raw.apply(x)

    plain, job, _ = plain_and_fitted(capped, 0.55, lambda: Job(lambda: Net(Layer, depth=6)))
    assert job.distance(plain) == 0


@pytest.mark.parametrize("error", [None, ValueError, KeyboardInterrupt])
def test_no_tensor_is_left_without_its_data(capped, capsys, error):
    made, before = [], harness.torch_state()
    with (
        pytest.raises(error) if error else harness.nullcontext(),
        harness.room(capped, 2**20),
        jupyter_gpu.fitbatch(),
    ):
        made += [torch.full((2**14,), n, dtype=torch.float64, device=DEVICE) for n in range(20)]
        made += [tensor[5:9] for tensor in made]
        if error:
            raise error
    assert all(map(has_its_data, made))
    assert [tensor.mean().item() for tensor in made] == [*range(20)] * 2
    assert "are CPU tensors now" in capsys.readouterr().err
    assert not harness.changes(before, harness.torch_state())


def test_paging_takes_no_more_than_the_host_has_free(capped, monkeypatch):
    taken, take = [], buffers.Buffers.take

    def counted(self, size, card):
        buffer = take(self, size, card)
        if buffer is not None:
            taken.append(buffer)
        return buffer

    def in_use():
        return sum(buffer.nbytes() for buffer in taken)

    monkeypatch.setattr(buffers.Buffers, "take", counted)
    monkeypatch.setattr(ram, "available", lambda: host._RESERVE + 2**20 - in_use())
    monkeypatch.setattr(host, "_WORTH_CHECKING", 0)
    made, fit = [], jupyter_gpu.fitbatch()

    def fill(keep):  # in a frame without `made`, which would be named as the cause
        with fit:
            while True:
                keep(torch.ones(20_000, device=DEVICE))

    with pytest.raises(torch.OutOfMemoryError), harness.room(capped, 2**20):
        fill(lambda tensor: made.append(tensor))
    assert 2**19 < in_use() <= 2**20 and "host memory" in fit.report.refusal
    assert all(tensor.sum() == 20_000 for tensor in made)


def test_a_read_that_passes_every_door_is_an_error_and_not_a_crash(capped):
    if not internals._CAN_BAR:
        pytest.skip("this torch cannot take the error back")
    with harness.room(capped, 2**20), jupyter_gpu.fitbatch():
        made = [torch.ones(2**16, device=DEVICE) for _ in range(12)]
        with pytest.raises(RuntimeError, match="moved this tensor to host memory"):
            torch._C.TensorBase.data_ptr(made[0])  # as an extension's C++ does
        assert made[0].sum() == 2**16
        del made


def test_a_tensor_can_be_made_on_a_storage_that_is_away(capped):
    with harness.room(capped, 2**20), jupyter_gpu.fitbatch():
        made = [torch.ones(2**16, device=DEVICE) for _ in range(12)]
        assert made[1].new_empty(0).set_(internals.storage_of(made[0])).sum() == 2**16
        del made


@pytest.mark.parametrize("short", [False, True])
def test_a_custom_function_under_vmap(capped, short):
    class Twice(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def forward(x):
            return 2 * x

        @staticmethod
        def setup_context(ctx, inputs, output):
            pass

    with harness.room(capped, 2**20 if short else 2**30), jupyter_gpu.fitbatch():
        made = [torch.ones(16, 2**12, device=DEVICE) for _ in range(12)]
        assert torch.vmap(Twice.apply)(made[0]).sum() == 2**17
        del made


def test_an_old_output_of_a_cuda_graph_is_passed_over(capped):
    stale = torch.ones(9, device=DEVICE)
    torch._C._set_storage_access_error_msg(stale, "overwritten by a subsequent run")
    with harness.room(capped, 2**20), jupyter_gpu.fitbatch():
        made = [torch.ones(2**16, device=DEVICE) for _ in range(12)]
    assert all(tensor.sum() == 2**16 for tensor in made)


def test_what_only_cpp_holds_has_its_data_after_the_cell(capped):
    holder = torch.jit.script(nn.BatchNorm1d(1))
    with harness.room(capped, 2**20), jupyter_gpu.fitbatch():
        holder.running_mean = torch.full((2**17,), 7, dtype=torch.float32, device=DEVICE)
        made = [torch.ones(2**16, dtype=torch.float32, device=DEVICE) for _ in range(12)]
    assert holder.running_mean.mean() == 7 and all(tensor.mean() == 1 for tensor in made)


def test_a_compiled_model_is_compiled_until_it_runs_out_and_then_paged(capped):
    runs = []

    def backend(graph, _):
        return lambda *args: runs.append(1) or graph(*args)

    torch.compiler.reset()
    plain, job = Job(Mixing), Job(Mixing)
    need = harness.peak_of(capped, lambda: plain.run(5))
    job.model = torch.compile(job.model, backend=backend)
    with harness.always_watched(), jupyter_gpu.fitbatch() as fit:
        job.run(2)
        assert len(runs) == 2
        with harness.room(capped, 0.6 * need):
            job.run(3)
    assert job.distance(plain) < ROUNDING and fit.report.paged_bytes
    job.step()
    assert len(runs) > 2, "and compiled again afterwards"


def test_a_view_that_autograd_has_disowned_is_in_nobodys_way(capped):
    """To ask it for its `grad_fn` raises an error."""

    def make():
        job = Job()
        with torch.no_grad():
            job.filters = job.model.first.weight[:2]
            job.model.first.weight.mul_(0.5)
        return job

    plain, job, _ = plain_and_fitted(capped, 0.6, make)
    assert job.distance(plain) == 0
