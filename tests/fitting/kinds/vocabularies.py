"""Outputs that take most of the memory, as a language model's logits do."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.fitting.kinds.job import B, D, T, batch, kind, padding

WORDS = 400


def each_token(out, y):
    return F.cross_entropy(out.view(-1, WORDS), y.view(-1), reduction="none").view(B, T)


def clamped_through_data(out, y, mask):
    out.data.clamp_(-0.1, 0.1)
    return F.cross_entropy(out.mT, y)


def register(name, loss, **options):
    @kind(name=f"vocabulary_{name}", scenario="late", **options)
    @kind(name=f"split_vocabulary_{name}", **options)
    def run(job):
        model = nn.Sequential(nn.Linear(D, 8), nn.Tanh(), nn.Linear(8, WORDS))
        for _ in job.steps(model):
            value = loss(model(batch()[0]), torch.randint(WORDS, (B, T)), padding())
            job.learn(value + 0.01 * model[0].weight.square().sum())


register("none_times_mask", lambda o, y, m: (each_token(o, y) * m).sum() / m.sum())
register("focal", lambda o, y, m: ((each := each_token(o, y)) * (-each).exp()).mean())
register("hardest_tokens", lambda o, y, m: each_token(o, y).topk(2).values.mean())
register("boolean_index", lambda o, y, m: F.cross_entropy(o[m], y[m]))
register("boolean_index_by_hand", lambda o, y, m: o[m].logsumexp(-1).mean())
register("gathered", lambda o, y, m: -o.log_softmax(-1).gather(2, y[..., None]).mean())
register("clamped_through_data", clamped_through_data)
