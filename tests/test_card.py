"""The simulated card itself, against the CPU and against what CUDA is known to do."""

import copy
import mmap
import os
import threading
from contextlib import nullcontext

import numpy as np
import psutil
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from tests.fitting.processes import in_a_process
from tests.support.card import uuid
from tests.support.card.host import RESERVE
from tests.support.cuda import MIB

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


@pytest.mark.parametrize("cell", [nn.LSTMCell, nn.GRUCell])
def test_a_fused_cell_trains_as_the_cpus_does(cell):
    torch.manual_seed(0)
    model, x = cell(16, 8), torch.randn(6, 16)
    got = trained(copy.deepcopy(model).cuda(), x.cuda())[1]
    torch.testing.assert_close(got, trained(model, x)[1], rtol=1e-4, atol=1e-5)


def test_operators_take_the_dtypes_that_only_cuda_allows():
    counts = torch.tensor([0, 2, 2], device="cuda").histc(3, 0, 2)
    assert counts.tolist() == [1, 0, 2] and counts.dtype == torch.int64
    a = torch.full((2, 2), 300, dtype=torch.half, device="cuda")
    assert torch.mm(a, a, out_dtype=torch.float32)[0, 0] == 180_000
    assert torch.addmm(a, a, a, out_dtype=torch.float32)[0, 0] == 180_300


def test_a_mode_sees_an_rnn_take_its_flat_weights_and_its_seed():
    class Seeing(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen[func.__name__] = args, kwargs
            return func(*args, **kwargs)

    model, x, seen = nn.LSTM(4, 4, 2, dropout=0.5).cuda(), torch.ones(3, 2, 4).cuda(), {}
    torch.manual_seed(0)
    with Seeing():
        model(x)
    assert isinstance(seen["set_.source_Storage"][0][1], torch.UntypedStorage)
    assert seen["random_.default"][1]["generator"].initial_seed() == 0


@pytest.mark.parametrize("wait", [None, "event", "host"])
def test_a_stream_must_wait_for_what_another_has_written(wait):
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        x = torch.ones(9, device="cuda")
    if wait == "event":
        torch.cuda.current_stream().wait_stream(side)
    elif wait == "host":
        side.synchronize()
    with nullcontext() if wait else pytest.raises(RuntimeError, match="a missing wait"):
        assert x.sum() == 9
    torch.cuda.synchronize()


def test_pinned_memory_comes_in_powers_of_two_and_stays_until_its_copy_has_ended(card):
    x = torch.ones(3 * MIB, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    torch._C._host_emptyCache()
    before = card.counters()["pinned"]
    with card.busy():
        x.to("cpu", non_blocking=True)
        torch._C._host_emptyCache()
        assert card.counters()["pinned"] == before + 4 * MIB
        torch.cuda.synchronize()
        torch._C._host_emptyCache()
        assert card.counters()["pinned"] == before


def test_pinning_past_the_limit_fails_and_so_does_the_next_kernel(card):
    memory, x = torch.empty(2 * MIB, dtype=torch.uint8), torch.ones(9, device="cuda")
    with card.pinning_at_most(MIB):
        assert int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), memory.nbytes, 0))
    with pytest.raises(RuntimeError, match="CUDA error: out of memory"):
        x + 1
    assert (x + 1).sum() == 18


def test_a_copy_to_pageable_memory_is_a_wait(card):
    x, before = torch.ones(9, device="cuda"), card.counters()["syncs"]
    torch.empty(9).copy_(x, non_blocking=True)
    assert card.counters()["syncs"] == before + 1


def test_the_driver_cannot_use_torchs_cache(card):
    x = torch.ones(9, device="cuda")
    torch.cuda.empty_cache()
    card.resize(torch.cuda.memory_reserved() + 64 * MIB)
    torch.empty(60 * MIB, dtype=torch.uint8, device="cuda")
    with card.driver_taking(kernel=8 * MIB, handle=0):
        with pytest.raises(RuntimeError, match="CUDA error: out of memory"):
            x.exp()
        torch.cuda.empty_cache()
        x.exp()


def test_a_small_host_counts_what_the_process_takes_but_not_the_card(card):
    with card.small_host(100 * MIB) as host:
        held = [np.empty(10 * MIB, np.uint8), mmap.mmap(-1, 20 * MIB)]
        held.append(torch.empty(64 * MIB, dtype=torch.uint8, device="cuda"))
        left = psutil.virtual_memory().available - RESERVE
    assert left == pytest.approx(70 * MIB, abs=MIB) and host.peak >= 30 * MIB


def chosen_by_uuid():
    os.environ |= {"CARD_COUNT": "3", "CUDA_VISIBLE_DEVICES": f"{uuid(2)},0"}
    torch.cuda.init()
    return [f"GPU-{torch.cuda.get_device_properties(i).uuid}" for i in range(2)]


def test_cards_can_be_chosen_by_uuid():
    assert in_a_process(chosen_by_uuid) == [uuid(2), uuid(0)]


def data_parallel():
    os.environ["CARD_COUNT"] = "2"
    model, x = nn.Linear(16, 4), torch.randn(SEQUENCES)
    seen, got = trained(nn.DataParallel(copy.deepcopy(model).cuda()), x.cuda())
    torch.testing.assert_close(got, trained(model, x)[1])
    return seen


def test_data_parallel_trains_on_two_cards():
    assert "BroadcastBackward" in in_a_process(data_parallel)
