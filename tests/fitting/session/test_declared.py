"""Functions with native kernels that are said to keep samples apart, and transformers' experts."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import jupyter_gpu
from tests.fitting import harness
from tests.fitting.harness import DEVICE, ROUNDING, WIDTH, Job, Net, apart, flat

pytestmark = pytest.mark.card_too


def native(work=lambda x: x, more=lambda x: ()):
    """A new Function for `work(x * weight)`, which takes addresses and reuses what it is handed."""

    class Scaled(torch.autograd.Function):
        rows = []  # noqa: RUF012

        @staticmethod
        def forward(ctx, x, weight, gain, state):
            x.data_ptr()
            Scaled.rows.append(len(x))
            ctx.save_for_backward(x, weight)
            ctx.gain = gain
            more(state)
            return work(x * weight * gain)

        @staticmethod
        def backward(ctx, seed):
            seed.data_ptr()
            x, weight = ctx.saved_tensors
            of_weight = (seed * x).sum((0, 1)) * ctx.gain
            return seed * weight * ctx.gain, of_weight, None, None

    return Scaled


def net_with(function, run=lambda call, x: call(x)):
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.rand(WIDTH) + 0.5)
            self.register_buffer("state", torch.zeros(3))

        def forward(self, x):
            return run(lambda x: function.apply(x, self.weight, 1.5, self.state), x)

    return lambda: Net(Layer)


@pytest.mark.parametrize(
    "run",
    [
        lambda call, x: call(x),
        lambda call, x: checkpoint(call, x, use_reentrant=False),
        lambda call, x: checkpoint(call, x, use_reentrant=True),
    ],
    ids=["plainly", "checkpoint", "reentrant"],
)
def test_a_declared_function_is_split_with_the_rest(capped, run):
    function = native()
    plain, job = (Job(net_with(function, run)) for _ in range(2))
    need = harness.peak_of(capped, plain.run)
    jupyter_gpu.keeps_samples_apart(function)
    with harness.room(capped, 0.4 * need), jupyter_gpu.fitbatch() as fit:
        job.run(2)
        function.rows.clear()
        sent = fit.report.paged_bytes
        job.step()
    assert fit.report.sizes[-1].method == "split" and fit.report.paged_bytes == sent
    assert max(function.rows) < 16 and job.distance(plain) < ROUNDING
    assert "apply" not in vars(function) and fit.report.steps == 3


def test_one_that_is_not_declared_runs_once_on_the_whole_batch():
    function = native()
    with jupyter_gpu.fitbatch(micro_batch=8):
        Job(net_with(function)).run(1)
    assert function.rows == [32] * 4


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"work": lambda x: x - x.mean(0)}, "depends on the batch"),
        ({"work": lambda x: x / len(x)}, "depends on the batch"),
        ({"work": lambda x: x + torch.rand_like(x)}, "draws random numbers"),
        ({"more": lambda state: state.add_(1)}, "changes an input in place"),
        ({"work": lambda x: x.view(32, 64, WIDTH).clone()}, "fails on made-up samples"),
    ],
)
def test_a_false_claim_is_told_and_changes_nothing(capsys, options, why):
    function = native(**options)
    plain = Job(net_with(function)).run(2)
    jupyter_gpu.keeps_samples_apart(function, 0)
    with jupyter_gpu.fitbatch(micro_batch=8):
        job = Job(net_with(function)).run(2)
    (notice,) = [line for line in harness.notices(capsys.readouterr().err) if "Scaled" in line]
    assert why in notice and job.distance(plain) < ROUNDING
    assert apart(flat(job.model.buffers()), flat(plain.model.buffers())) == 0


def test_a_kernel_may_write_over_its_operands_and_leave_a_weight_without_a_gradient():
    class Rotated(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b, turn, unused):
            ctx.save_for_backward(turn)
            return a.data.mul_(turn).clone(), b.data.mul_(turn).clone().transpose(1, 2)

        @staticmethod
        def backward(ctx, of_a, of_b):
            (turn,) = ctx.saved_tensors
            return of_a.mul_(turn), of_b.transpose(1, 2).mul_(turn), None, None

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.unused = nn.Parameter(torch.ones(2))
            self.register_buffer("turn", torch.rand(1, 64, WIDTH))

        def forward(self, x):
            a, b = Rotated.apply(x.sin(), x.cos(), self.turn, self.unused)
            return a * b.transpose(1, 2)

    plain, job = Job(lambda: Net(Layer)).run(), Job(lambda: Net(Layer))
    jupyter_gpu.keeps_samples_apart(Rotated, 0, 1, 2)
    with jupyter_gpu.fitbatch(micro_batch=8), harness.kernels("gelu") as rows:
        job.run()
    assert rows == [8] * 48 and job.distance(plain) < ROUNDING
    assert job.model.blocks[0][1].unused.grad is None


@pytest.mark.parametrize(
    ("arguments", "error"),
    [((nn.Linear,), TypeError), ((native().apply,), TypeError), ((native(), [0]), ValueError)],
)
def test_a_declaration_is_checked(arguments, error):
    with pytest.raises(error, match=r"Function|positions"):
        jupyter_gpu.keeps_samples_apart(*arguments)


def mixtral(implementation):
    from transformers import MixtralConfig, MixtralForCausalLM

    torch.manual_seed(0)
    config = MixtralConfig(
        vocab_size=64,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=3,
        num_attention_heads=2,
        num_key_value_heads=2,
        num_local_experts=8,
        use_cache=False,
        experts_implementation=implementation,
    )
    return MixtralForCausalLM(config).to(DEVICE, torch.float32).train()


def gradient_of(model, **options):
    ids = torch.randint(64, (16, 24), generator=torch.Generator().manual_seed(1)).to(DEVICE)
    model(input_ids=ids, labels=ids, **options).loss.backward()
    return flat(weight.grad for weight in model.parameters())


@pytest.mark.parametrize("balances", [False, True])
@pytest.mark.parametrize("implementation", [None, "eager", "batched_mm"])
def test_a_mixture_of_experts_is_split(implementation, balances):
    expected = gradient_of(mixtral(implementation), output_router_logits=balances)
    model = mixtral(implementation)
    with jupyter_gpu.fitbatch(micro_batch=4) as fit, harness.kernels("rsqrt") as norms:
        got = gradient_of(model, output_router_logits=balances)
        gone = weakref.ref(model.model.layers[0].mlp.experts.down_proj)
        del model
        gc.collect()
        assert gone() is None
    # The balancing loss needs the whole batch's routing first.
    assert set(norms) == {4} and len(norms) <= 4 * 7 * (1 + balances)
    assert fit.report.sizes[-1].micro_batch == 4 and apart(got, expected) < 1e-4


def test_a_hook_within_the_experts_is_called_as_in_the_plain_cell():
    model, rows = mixtral(None), []
    activation = model.model.layers[0].mlp.experts.act_fn
    activation.register_forward_hook(lambda _, args, out: rows.append(len(out)))
    with jupyter_gpu.fitbatch(micro_batch=4):
        gradient_of(model)
    assert rows == [16 * 24 * 2]
