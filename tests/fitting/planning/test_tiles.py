"""Whatever is done to logits that do not fit must give what the plain cell gives."""

import gc
from contextlib import ExitStack

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import jupyter_gpu
from tests.fitting import harness

pytestmark = pytest.mark.card_too

B, T, H, V = 3, 70, 4, 600
LOGITS = B * T * V * 8  # bytes


def run(use, share=None, dtype=torch.float64, after=lambda head: None, autocast=False):
    """The second step's results and gradients, with room for a share of the logits.

    With them come the bytes that the step has paged.
    """
    torch.manual_seed(0)
    head = nn.Linear(H, V).to(harness.DEVICE, dtype)
    hidden = torch.randn(B, T, H, dtype=dtype).to(harness.DEVICE).requires_grad_()
    y = torch.randint(V, (B, T)).to(harness.DEVICE)

    def step():
        hidden.grad = head.weight.grad = head.bias.grad = None
        with torch.autocast(harness.DEVICE, torch.bfloat16, enabled=autocast):
            logits = head(hidden)
            after(head)
            result = use(logits, y)
        del logits
        results = list(result) if isinstance(result, tuple) else [result]
        if trained := [x for x in results if x.requires_grad]:
            sum(
                (x * torch.linspace(1, 2, x.numel()).to(x).view_as(x)).sum() for x in trained
            ).backward()
        found = [*results, hidden.grad, head.weight.grad, head.bias.grad]
        return [x if x is None else (x.dtype, x.requires_grad, x.tolist()) for x in found]

    if share is None:
        return [step(), step()][-1], 0
    with ExitStack() as stack:
        stack.enter_context(harness.room(harness.allocator(), share * LOGITS))
        fit = stack.enter_context(jupyter_gpu.fitbatch())
        step()
        gc.collect()
        before = fit.report.paged_bytes
        found = step()
    return found, fit.report.paged_bytes - before


def assert_same(got, expected, tolerance=1e-7):
    for a, b in zip(got, expected, strict=True):
        assert (a is None) == (b is None)
        if a is not None:
            assert a[:2] == b[:2]
            a, b = (torch.tensor(each[2], dtype=torch.float64) for each in (a, b))
            scale = float(b.nan_to_num().abs().max()) if b.numel() else 0
            torch.testing.assert_close(a, b, equal_nan=True, rtol=0, atol=tolerance * scale + 1e-14)


def shifted(x, y):
    return F.cross_entropy(x[:, :-1].contiguous().view(-1, V), y[:, 1:].reshape(-1))


def entropy(x, y):
    log_probs = x.log_softmax(-1)
    return -(log_probs.exp() * log_probs).sum(-1)


def without_grad(x, y):
    with torch.no_grad():
        soft = x.flatten(0, 1).softmax(1)
    return F.kl_div((x / 2).log_softmax(-1).view(-1, V), soft, reduction="batchmean")


def weight(x):
    return torch.linspace(1, 2, V).to(x.device, x.dtype)


IN_TILES = {
    "masked": lambda x, y: x[y > 100].logsumexp(-1),
    "shifted": shifted,
    "permuted": lambda x, y: F.cross_entropy(x.permute(0, 2, 1), y, reduction="none"),
    "transposed": lambda x, y: F.cross_entropy(x.transpose(1, 2).contiguous(), y),
    "smoothed": lambda x, y: F.cross_entropy(
        x.view(-1, V), y.view(-1), weight(x), label_smoothing=0.1
    ),
    "ignored": lambda x, y: F.cross_entropy(x.view(-1, V), y.view(-1) % 2, ignore_index=1),
    "all_ignored": lambda x, y: F.cross_entropy(x.view(-1, V), y.view(-1) * 0, ignore_index=0),
    "soft_targets": lambda x, y: F.cross_entropy(x.view(-1, V), (x * 3).view(-1, V).softmax(-1)),
    "nll": lambda x, y: F.nll_loss(
        F.log_softmax(x.flatten(0, 1), dim=1), y.flatten(), reduction="sum"
    ),
    "mse": lambda x, y: F.mse_loss(x, weight(x).expand(B, T, V)),
    "kl": without_grad,
    "kl_by_token": lambda x, y: F.kl_div(
        x.log_softmax(2), x.tanh(), reduction="none", log_target=True
    ).sum(2),
    "entropy": entropy,
    "categorical": lambda x, y: (x - x.logsumexp(-1, keepdim=True)).gather(-1, y[..., None]),
    "picked": lambda x, y: x.view(-1, V)[torch.arange(B * T), y.view(-1) - V],
    "last_tokens": lambda x, y: x[torch.arange(B), y[:, 0] % T].amax(-1),
    "some_words": lambda x, y: x[..., 5:9].sum(-1),
    "top": lambda x, y: (*x.topk(3), *x.max(-1), x.argmax(dim=-1), torch.argmax(x, 2, True)),
    "along_the_middle": lambda x, y: x.transpose(1, 2).softmax(1).max(1, keepdim=True).values,
    "times_a_mask": lambda x, y: (x.square() * (y > 100)[..., None]).mean(),
    "by_word": lambda x, y: (x * weight(x)[None, None] + 1).var(-1),
    "by_position": lambda x, y: (2 - x * weight(x)[:T, None]).sum(),
    "counted": lambda x, y: (x > 0).sum(),
    "detached": lambda x, y: x.detach().sum(-1) * x.mean(-1),
}


@pytest.mark.parametrize("name", IN_TILES)
def test_a_use_by_rows_never_needs_the_whole(name):
    got, paged = run(IN_TILES[name], 0.6)
    assert_same(got, run(IN_TILES[name])[0])
    assert paged < LOGITS / 100


def written_after_a_view(x, y):
    flat, doubled = x.view(-1, V), x * 2
    x[..., :5] = -3
    return flat.logsumexp(-1), doubled.logsumexp(-1)


def written_through_a_view(x, y):
    x[:, 0].mul_(2)
    return x.logsumexp(-1)


def second_derivative(x, y):
    scale = torch.ones((), dtype=x.dtype, device=x.device, requires_grad=True)
    return torch.autograd.grad(shifted(x * scale, y), scale, create_graph=True)


OTHERS = {
    "none_selected": lambda x, y: F.cross_entropy(x[y < 0], y[y < 0], reduction="sum"),
    "one_row": lambda x, y: x[1, 2],
    "time_major": lambda x, y: x.transpose(0, 1).reshape(-1, V).float().mean(1),
    "across_tokens": lambda x, y: x.softmax(1).sum(-1),
    "mean_of_tokens": lambda x, y: x.mean((0, 1)),
    "product": lambda x, y: x @ x.mT,
    "joined": lambda x, y: torch.cat([x, x.exp()]),
    "flat": lambda x, y: x.view(B, -1).sum(1),
    "some_tokens_gathered": lambda x, y: x.gather(-1, y[:2, :3, None]),
    "broadcast_up": lambda x, y: (x[:1] * x).sum(-1),
    "by_another_width": lambda x, y: x.sum(-1, keepdim=True) * x[..., :1] * x,
    "written_after_a_view": written_after_a_view,
    "written_through_a_view": written_through_a_view,
    "second_derivative": second_derivative,
    "on_the_host": lambda x, y: x.detach().transpose(1, 2).cpu(),
}


@pytest.mark.parametrize("name", OTHERS)
def test_any_other_use_is_the_plain_one(name):
    assert_same(run(OTHERS[name], 3)[0], run(OTHERS[name])[0])


@pytest.mark.parametrize("name", ["shifted", "entropy", "kl", "top", "by_position"])
def test_autocast_chooses_the_dtypes(name):
    got, expected = (
        run(IN_TILES[name], share, torch.float32, autocast=True)[0] for share in (0.4, None)
    )
    assert_same(got, expected, tolerance=0.03)


def test_a_wrong_use_raises_the_plain_error():
    with pytest.raises(RuntimeError, match="view size is not compatible"):
        run(lambda x, y: x[:, :-1].view(-1, V), 0.6)
    with pytest.raises(ValueError, match="batch_size"):
        run(lambda x, y: F.cross_entropy(x.view(-1, V), y[0]), 0.6)


@pytest.mark.parametrize("is_frozen", [False, True])
def test_logits_that_outlive_an_update_are_those_of_their_forward(is_frozen):
    def update(head):
        head.requires_grad_(not is_frozen).weight.data.mul_(2)

    got, expected = (run(IN_TILES["top"], share, after=update)[0] for share in (0.6, None))
    assert_same(got, expected)
