"""Functions with native kernels that are said to keep samples apart, and transformers' experts."""

import gc
import os
import random
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import jupyter_gpu
from tests.fitting import harness
from tests.fitting.harness import DEVICE, ROUNDING, WIDTH, Job, Net, apart, flat
from tests.fitting.processes import in_a_process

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
            self.state = nn.Parameter(torch.zeros(3), requires_grad=False)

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
        ({"work": lambda x: x / x.abs().max()}, "depends on the batch"),
        ({"work": lambda x: x * (1 + random.random())}, "draws random numbers"),
        ({"work": lambda x: x + torch.rand_like(x)}, "draws random numbers"),
        ({"more": lambda state: state.add_(1)}, "changes an input in place"),
        ({"work": lambda x: x.view(32, 64, WIDTH).clone()}, "fails on made-up samples"),
    ],
)
def test_a_false_claim_is_told_and_changes_nothing(capsys, options, why):
    function = native(**options)
    random.seed(0)
    plain = Job(net_with(function)).run(2)
    random.seed(0)
    jupyter_gpu.keeps_samples_apart(function, 0)
    with jupyter_gpu.fitbatch(micro_batch=8):
        job = Job(net_with(function)).run(2)
    (notice,) = [line for line in harness.notices(capsys.readouterr().err) if "Scaled" in line]
    assert why in notice and job.distance(plain) < ROUNDING


def run_twice(function, positions, call):
    """Whether it was split. Its result must be the plain one in any case."""

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.p, self.q = (nn.Parameter(torch.rand(WIDTH)) for _ in range(2))
            self.register_buffer("turn", torch.rand(1, 64, WIDTH))

        def forward(self, x):
            return call(self, x)

    plain, job = Job(lambda: Net(Layer)).run(), Job(lambda: Net(Layer))
    jupyter_gpu.keeps_samples_apart(function, *positions)
    with jupyter_gpu.fitbatch(micro_batch=8), harness.kernels("gelu") as rows:
        job.run()
    assert job.distance(plain) < ROUNDING
    return rows == [8] * 48


def test_a_backward_may_write_over_its_seeds_and_one_row_is_shared():
    class Rotated(torch.autograd.Function):
        @staticmethod
        def forward(ctx, a, b, turn):
            ctx.save_for_backward(turn)
            return a * turn, (b * turn).transpose(1, 2)

        @staticmethod
        def backward(ctx, of_a, of_b):
            (turn,) = ctx.saved_tensors
            return of_a.mul_(turn), of_b.transpose(1, 2).mul_(turn), None

    def call(layer, x):
        a, b = Rotated.apply(x.sin(), x.cos(), layer.turn)
        return a * b.transpose(1, 2)

    assert run_twice(Rotated, (0, 1, 2), call)


def test_a_backward_may_return_a_tensor_twice_and_the_caller_may_change_an_input_later():
    class Added(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, y, p, q):
            return x + y + p + q

        @staticmethod
        def backward(ctx, seed):
            total = seed.sum((0, 1))
            return seed, seed, total, total

    def call(layer, x):
        return x.add_(Added.apply(x, x.clone().sin(), layer.p, layer.q))

    assert run_twice(Added, (0, 1), call)


def test_a_write_to_the_samples_is_kept():
    class Fused(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, residual):
            residual.add_(x)
            return 2 * x

        @staticmethod
        def backward(ctx, seed):
            return 2 * seed, None

    def call(layer, x):
        residual = x.detach().sin()
        return (Fused.apply(x, residual) + residual).tanh()

    run_twice(Fused, (0, 1), call)


def test_a_weight_that_the_made_up_samples_do_not_reach_keeps_its_gradient():
    class Routed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, choice, q):
            ctx.choice = choice
            return x + q * choice

        @staticmethod
        def backward(ctx, seed):
            return seed, None, (seed * ctx.choice).sum((0, 1)) if ctx.choice.any() else None

    run_twice(Routed, (0, 1), lambda layer, x: Routed.apply(x, (x > 0).long(), layer.q))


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


def test_a_change_to_the_experts_between_two_steps_counts():
    def second_gradient(model):
        gradient_of(model)
        model.model.layers[0].mlp.experts.act_fn = nn.Tanh()
        model.zero_grad()
        return gradient_of(model)

    with jupyter_gpu.fitbatch(micro_batch=4):
        got = second_gradient(mixtral(None))
    assert apart(got, second_gradient(mixtral(None))) < 1e-4


def test_lora_on_the_experts_is_split():
    from peft import LoraConfig, get_peft_model

    def adapted():
        names = ["experts.gate_up_proj", "experts.down_proj"]
        config = LoraConfig(
            r=2, target_modules=[], target_parameters=names, init_lora_weights=False
        )
        return get_peft_model(mixtral(None), config)

    expected, model = gradient_of(adapted()), adapted()
    with jupyter_gpu.fitbatch(micro_batch=4), harness.kernels("rsqrt") as norms:
        gradient_of(model)  # in which the trials read the weights
        model.zero_grad()
        norms.clear()
        got = gradient_of(model)
    assert norms == [4] * 28 and apart(got, expected) < 1e-4


def experts_on_two_cards():
    os.environ["CARD_COUNT"] = "2"

    def gradients():
        model = mixtral(None)
        ids = torch.randint(64, (16, 24), generator=torch.Generator().manual_seed(1)).cuda()
        nn.DataParallel(model)(input_ids=ids, labels=ids).loss.mean().backward()
        return [flat([weight.grad]) for weight in model.parameters()]

    expected = gradients()
    with jupyter_gpu.fitbatch(micro_batch=4) as fit:
        return max(map(apart, gradients(), expected)), fit.report.sizes[-1].micro_batch


@pytest.mark.card
def test_each_weight_of_the_experts_has_its_gradient_under_data_parallel():
    distance, size = in_a_process(experts_on_two_cards)
    assert distance < 1e-4 and size == 4


def test_a_mean_over_the_batchs_valid_labels_is_found(capsys):
    class Weighted(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, is_valid):
            ctx.shares = is_valid / is_valid.sum().clamp(min=1)
            return x * ctx.shares

        @staticmethod
        def backward(ctx, seed):
            return seed * ctx.shares, None

    run_twice(Weighted, (0, 1), lambda layer, x: x + Weighted.apply(x, x > 0))
    assert "depends on the batch" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("positions", "why"), [((7,), "not tensors of samples"), ((0, 1), "not tensors of samples")]
)
def test_a_declaration_that_does_not_suit_the_call_is_told(capsys, positions, why):
    function = native()
    jupyter_gpu.keeps_samples_apart(function, *positions)
    with jupyter_gpu.fitbatch(micro_batch=8):
        Job(net_with(function)).run(1)
    assert capsys.readouterr().err.count(why) == 1 and function.rows == [32] * 4
