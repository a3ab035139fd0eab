"""The simulated card itself, against the CPU and against what CUDA is known to do."""

import copy
import threading

import pytest
import torch
from torch import nn
from torch.nn import functional as F

pytestmark = pytest.mark.card

SEQUENCES = 6, 5, 16
MODELS = {  # by the node that only CUDA puts into the graph
    "CudnnBatchNorm": (lambda: nn.Sequential(nn.Conv1d(5, 4, 3), nn.BatchNorm1d(4))),
    "EfficientAttention": lambda: nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True),
    "CudnnRnn": lambda: nn.LSTM(16, 8, 2, bidirectional=True),
    "CudnnRnnBackward": lambda: nn.GRU(16, 8, batch_first=True),
    "FusedRmsNorm": lambda: nn.RMSNorm(16),
}


def nodes(node):
    return {node.name()}.union(*(nodes(parent) for parent, _ in node.next_functions if parent))


def trained(model, x):
    optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
    for _ in range(2):
        optimizer.zero_grad()
        out = model(x)
        out = out[0] if isinstance(out, tuple) else out
        (out - 1).pow(3).mean().backward()
        optimizer.step()
    return nodes(out.grad_fn), [tensor.cpu() for tensor in model.state_dict().values()]


@pytest.mark.parametrize("node", MODELS)
def test_cudas_own_operators_train_as_the_cpus_do(node):
    torch.manual_seed(0)
    model, x = MODELS[node](), torch.randn(SEQUENCES)
    seen, got = trained(copy.deepcopy(model).cuda(), x.cuda())
    assert any(node in name for name in seen), seen
    torch.testing.assert_close(got, trained(model, x)[1], rtol=1e-4, atol=1e-5)


def test_autocast_takes_float16_into_a_float32_softmax():
    x = torch.randn(4, 9).half()
    there, here = x.cuda().requires_grad_(), x.float().requires_grad_()
    with torch.autocast("cuda"):
        got = there.log_softmax(1)
    for out in (got, here.log_softmax(1)):
        out[:, 0].sum().backward()
    torch.testing.assert_close(got.cpu(), here.log_softmax(1))
    torch.testing.assert_close(there.grad.cpu(), here.grad.half())


def test_the_backward_runs_on_a_device_thread():
    q = torch.randn(2, 2, 8, 16, device="cuda", dtype=torch.half, requires_grad=True)
    out, threads = F.scaled_dot_product_attention(q, q, q, dropout_p=0.5), []
    q.register_hook(lambda _: threads.append(threading.get_ident()))
    out.sum().backward()
    assert "Flash" in out.grad_fn.name()
    assert threads and threads != [threading.get_ident()]


def test_draws_follow_the_cards_generator_alone():
    host, state = torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = torch.rand(9, device="cuda"), torch.rand(9, device="cuda")
    torch.cuda.set_rng_state(state)
    assert first.equal(torch.rand(9, device="cuda")) and not first.equal(second)
    assert host.equal(torch.get_rng_state())


def test_reading_a_value_is_a_wait(card):
    x = torch.ones(9, device="cuda")
    before = card.counters()["syncs"]
    (x * 2).sum().item()
    assert card.counters()["syncs"] == before + 1


def test_the_host_is_apart_from_the_card(card):
    with pytest.raises(RuntimeError, match="same device"):
        torch.ones(9, device="cuda") + torch.ones(9)
    assert torch.ones(4).pin_memory().is_pinned()
    torch.cuda.empty_cache()
    card.resize(torch.cuda.memory_reserved() + 2**26)
    with pytest.raises(torch.OutOfMemoryError, match="reserved by PyTorch"):
        torch.ones(2**25, device="cuda")
