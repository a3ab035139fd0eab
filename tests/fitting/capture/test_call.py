"""A call is rewound to its start, or says why it cannot be."""

import torch
from torch import nn

from jupyter_gpu.fitting.capture import Call, anatomy_of


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.calls, self.log = nn.BatchNorm1d(3), 0, []

    def forward(self, x):
        self.calls += 1
        self.log.append("called")
        return self.norm(x.mul_(2)) + torch.rand(3) + self.calls


def captured():
    model = Stateful()
    call = Call(model, anatomy_of(model), "forward", model.forward, (torch.randn(4, 3),), {})
    call.remember(learning=True)
    return model, call


def test_a_rewound_call_gives_the_same_again_and_leaves_the_state_of_one_run():
    model, call = captured()
    first = call.original()
    assert call.obstacle() is None
    call.rewind()
    assert call.original().equal(first)
    assert (model.calls, model.log, int(model.norm.num_batches_tracked)) == (1, ["called"], 1)


def test_a_changed_weight_is_an_obstacle():
    model, call = captured()
    with torch.no_grad():
        model.norm.weight.add_(1)
    assert "weights of Stateful have changed" in call.obstacle()
