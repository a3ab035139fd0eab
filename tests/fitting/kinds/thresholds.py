"""Forwards that test the size of their batch. The probe's few rows take the other arm."""

import torch

from tests.fitting.kinds.job import B, T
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
