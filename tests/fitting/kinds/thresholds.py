"""Forwards that test the size of their batch. A micro-batch would take the other arm."""

import math

import torch

from tests.fitting.kinds.job import B, D, T
from tests.fitting.kinds.models import forward

tight = forward(scenario="tight")


def centred(x, condition):
    return x - x.mean(0) if condition else x


@tight
def another_path_for_large_batches(self, x):
    return self.body(centred(x, len(x) > 16))


@forward(batch_size=lambda: B)
def another_path_for_full_batches(self, x):
    return self.body(centred(x, x.size(0) == self.batch_size))


@forward
def another_path_for_the_size_of_a_cut(self, x):
    rows, _, _ = x.shape
    return self.body(x * 2 if rows == 7 else x)


@tight
def another_path_for_many_tokens(self, x):
    tokens = x.flatten(0, 1)
    return self.body(centred(x, tokens.shape[0] >= 20 * T))


@tight
def another_path_for_many_elements(self, x):
    return self.body(centred(x, x.numel() * 8 / 1024 > 5))


@forward
def another_path_for_a_known_shape(self, x):
    return self.body(centred(x, x.size()[:2] == (B, T)))


@forward
def another_path_for_whole_groups(self, x):
    return self.body(centred(x, not len(x) % 12))


@tight
def divided_by_a_size_with_a_floor(self, x):
    return self.body(x * 20 / max(len(x), 20))


@tight
def threshold_behind_a_read(self, x):
    assert torch.isfinite(x).all()
    return self.body(centred(x, 2 * len(x) - 1 > 40))


@forward
def threshold_behind_another(self, x):
    return self.body(centred(x, len(x) >= 8 and len(x) % 8 == 0))


@forward(stem=lambda: torch.nn.Linear(D, D))
def large_batches_train_fewer_layers(self, x):
    hidden = self.stem(x)
    return self.body(hidden.detach() if len(x) > 8 else hidden)


@forward(gate=lambda: torch.nn.Parameter(torch.zeros(())))
def closed_gate_for_large_batches(self, x):
    return self.body(x + self.gate * x.mean(0) if len(x) > 8 else x)


@forward
def loop_over_full_groups(self, x):
    x = x.clone()
    for group in range(len(x) // 20):
        x[20 * group : 20 * (group + 1)] *= 2
    return self.body(x)


@forward
def threshold_behind_a_type_check(self, x):
    if type(len(x)) is not int:
        raise TypeError
    return self.body(centred(x, len(x) >= B))


for name, condition in {
    "ceil": lambda x: math.ceil(len(x) / 20) > 1,
    "negation": lambda x: -(-len(x) // 20) > 1,
    "divmod": lambda x: divmod(len(x), 12)[1] == 0,
    "abs": lambda x: abs(len(x) - B) < 2,
    "shift": lambda x: len(x) >> 3 > 2,
    "a_share": lambda x: int(len(x) * 0.05) > 0,
    "nelement": lambda x: x.nelement() > 700,
    "torch_numel": lambda x: torch.numel(x) > 700,
}.items():

    def function(self, x, condition=condition):
        return self.body(centred(x, condition(x)))

    function.__name__ = f"threshold_through_{name}"
    tight(function)
