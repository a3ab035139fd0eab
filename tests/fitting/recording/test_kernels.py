"""Kernels that read memory past the dispatcher never meet a tensor that has none."""

import pytest
import torch
from torch import nn

import jupyter_gpu
from tests.fitting import harness
from tests.fitting.harness import ROUNDING, Job, Net


def through(function):
    class Layer(nn.Module):
        def forward(self, x):
            return function(x)

    return lambda: Net(Layer)


@pytest.mark.card_too
@pytest.mark.parametrize("micro_batch", [None, 8])
def test_a_function_of_operators_is_split_and_runs_once_for_each_call(capped, micro_batch):
    calls = []

    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            calls.append(len(x))
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, gradient):
            calls.append(-len(gradient))
            return ctx.saved_tensors[0].cos() * gradient

    plain, job = Job(through(Sine.apply)), Job(through(Sine.apply))
    need = harness.peak_of(capped, plain.run)
    expected, calls[:] = list(calls), []
    with harness.room(capped, 0.5 * need), jupyter_gpu.fitbatch(micro_batch=micro_batch):
        job.run(2)
        assert max(harness.forwards_of(job)) < 32
    assert job.distance(plain) < ROUNDING and calls == expected


@pytest.mark.parametrize("micro_batch", [None, 8])
def test_a_function_that_calls_an_extension_gets_real_operands(capped, micro_batch):
    """It works in place on a copy, so no operator's operand gives it away."""
    bound = pytest.importorskip("scipy.fft._pocketfft.pypocketfft").good_size  # by pybind11
    have_data = []

    class Copied(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            out = x.clone()
            bound(8)
            have_data.append(torch._C.TensorBase.untyped_storage(out).nbytes() == out.nbytes)
            return out

        @staticmethod
        def backward(ctx, gradient):
            return gradient

    own = vars(Copied)["forward"]
    plain, job = Job(through(Copied.apply)), Job(through(Copied.apply))
    need = harness.peak_of(capped, plain.run)
    with harness.room(capped, 0.6 * need), jupyter_gpu.fitbatch(micro_batch=micro_batch):
        job.run()
    assert job.distance(plain) < ROUNDING and all(have_data)
    assert vars(Copied)["forward"] is own


@pytest.mark.timeout(400)
def test_inductors_kernels_give_the_plain_result_until_memory_runs_out_and_then_go_on(capped):
    def make():
        job = Job(lambda: Net(depth=3), dtype=torch.float32)
        job.model = torch.compile(job.model)
        return job

    torch.compiler.reset()
    plain, roomy, short = make().run(1), make(), make()
    need = harness.peak_of(capped, lambda: plain.run(3))
    with jupyter_gpu.fitbatch():
        roomy.run(4)
    assert roomy.distance(plain) == 0
    with harness.room(capped, 0.6 * need), jupyter_gpu.fitbatch() as fit:
        short.run(4)
    assert short.distance(plain) < 1e-4 and fit.report.sizes[-1].method == "split"


def test_an_empty_tensor_that_is_converted_and_then_filled_is_no_sign_of_one(capped):
    def noisy(x):
        return x + torch.empty(x.shape[-1], dtype=torch.float32).type_as(x).fill_(1)

    job = Job(through(noisy))
    with harness.room(capped, 0.5 * harness.peak_of(capped, job.step)), jupyter_gpu.fitbatch():
        assert max(harness.forwards_of(job.run(1))) < 32
