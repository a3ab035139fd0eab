from __future__ import annotations

from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from jupyter_gpu.advice.variables import find_holders


def sizes(**namespace):
    return {holder.name: holder.size for holder in find_holders(namespace)}


def test_a_view_counts_its_whole_storage_once():
    big = torch.zeros(1000)
    assert sizes(part=big[:1]) == {"part": 4000}
    first, second = find_holders({"big": big, "part": big[:1], "number": 3})
    assert (first.name, first.size, first.kind) == ("big", 4000, "float32 [1000]")
    assert (second.size, second.shared, second.shared_with) == (0, 4000, ("big",))


def test_weights_belong_to_the_model_and_state_to_the_optimizer():
    model = nn.Sequential(nn.Linear(100, 100, bias=False), nn.Linear(100, 100, bias=False))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    model(torch.ones(100)).sum().backward()
    optimizer.step()
    found = sizes(opt=optimizer, layer=model[0], w=model[0].weight, model=model)
    assert found == {"model": 160_000, "opt": 80_000, "layer": 0, "w": 0}


def test_nested_tensors_are_found_without_running_user_code():
    @dataclass(slots=True)
    class Box:
        item: object

        def __getattr__(self, name):
            raise AssertionError(name)

    def closure(kept):
        return lambda: kept

    cycle = [{"a": (Box(torch.zeros(10)),)}]
    cycle.append(cycle)
    found = sizes(cycle=cycle, function=closure(torch.zeros(20)), module=torch, cls=nn.Linear)
    assert found == {"cycle": 40, "function": 80}


@pytest.mark.skipif(
    not hasattr(torch._C._autograd.SavedTensor, "data"), reason="this torch hides saved tensors"
)
def test_a_kept_loss_holds_its_graph_until_backward():
    loss = (torch.ones(1, requires_grad=True) + torch.zeros(1000)).tanh().sum()
    assert sizes(losses=[loss]) == {"losses": 4004}
    loss.backward()
    assert sizes(losses=[loss]) == {"losses": 4}


def test_a_checkpointed_block_is_not_recomputed():
    calls = []
    x = torch.ones(10, requires_grad=True)
    loss = checkpoint(lambda x: calls.append(1) or x.tanh().sum(), x, use_reentrant=False)
    assert "loss" in sizes(loss=loss)
    assert calls == [1]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tensors_without_plain_storage():
    found = sizes(
        meta=torch.empty(100, device="meta"),
        lazy=nn.LazyLinear(3),
        empty=torch.empty(0),
        coo=torch.eye(10).to_sparse(),
        csr=torch.eye(10).to_sparse_csr(),
        jagged=torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=torch.jagged),
    )
    assert found.keys() == {"coo", "csr", "jagged"}
    assert found["coo"] == 10 * (4 + 2 * 8)


def test_a_view_that_autograd_has_disowned_is_listed():
    weight = torch.nn.Parameter(torch.ones(64))
    with torch.no_grad():
        part = weight[:8]
        weight += 1
    holders = find_holders({"weight": weight, "part": part})
    assert (holders[0].name, holders[0].size) == ("weight", 256)
