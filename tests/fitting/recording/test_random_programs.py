"""Seeded random forwards of views, writes in place, reductions, draws, reads and hooks.

Each trains plain, and then under a random cap or with small micro-batches. Set PROGRAMS for more.
"""

import os
import random
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import jupyter_gpu
from tests.fitting import harness
from tests.fitting.harness import DEVICE, ROUNDING, apart, flat

pytestmark = pytest.mark.card_too

N = 12  # the length of every dimension, so that a wrong axis cannot be told by its shape


def dim(draw):
    return draw.randrange(3)


def part(draw):
    """An index that takes a stretch of one dimension."""
    start = draw.randrange(N - 1)
    index = [slice(None)] * 3
    index[dim(draw)] = slice(start, draw.randrange(start + 1, N + 1), draw.choice([1, 2]))
    return tuple(index)


def written_in_part(net, h, other, draw):
    h, index = h * 1, part(draw)
    h[index] = other[index].sin()
    return h


def written_through_a_view(net, h, other, draw):
    h = h * 1
    view = h.transpose(dim(draw), dim(draw))[part(draw)]
    view.mul_(0.5).add_(1)
    return h


def reshaped_in_place(net, h, other, draw):
    return (h * 1).transpose_(dim(draw), dim(draw)).unsqueeze_(1).squeeze_(1)


def built_up(net, h, other, draw):
    result, along = h.new_zeros(h.shape), dim(draw)
    for index in draw.sample(range(N), 3):
        result.select(along, index).copy_(other.select(along, index))
    return result + h


def into_out(net, h, other, draw):
    with torch.no_grad():
        torch.mul(h, other, out=(result := torch.empty(h.shape, dtype=h.dtype, device=h.device)))
    return h + result.tanh()


def branch(net, h, other, draw):
    total = h[part(draw)].mean().item()
    net.seen.append(total)
    return h.cos() if total > 0.01 else h.sin()


def listed(net, h, other, draw):
    net.seen += h[0, :, 0].tolist() + torch.tensor([other.detach().sum()], dtype=h.dtype).tolist()
    return h


def kept(net, h, other, draw):
    net.kept.append(h.detach()[part(draw)])
    return h


def hooked(net, h, other, draw):
    h, along = h * 1, dim(draw)
    h.register_hook(lambda g: g / (1 + g.norm(dim=along, keepdim=True)))
    return h


def hook_that_reads(net, h, other, draw):
    h = h * 1
    h.register_hook(lambda g: net.seen.append(g.abs().sum().item()))
    return h


def running_total(net, h, other, draw):
    h = h + net.total
    net.total.mul_(0.5).add_(other.detach().mean(dim(draw)), alpha=0.1)
    return h


def running_table(net, h, other, draw):
    net.table[part(draw)[:1]] *= 0.9
    net.table.add_(other.detach(), alpha=0.1)
    return h + net.table.clone()


def weight_changed_in_between(net, h, other, draw):
    h = h * net.scale
    net.scale.data.mul_(0.99)
    return h


def time_major(net, h, other, draw):
    rows = h.transpose(0, 1).reshape(N * N, N)
    return net.layers[0](rows).view(N, N, N).transpose(0, 1)


def checkpointed(net, h, other, draw):
    layer, reentrant = draw.choice(net.layers), draw.random() < 0.5
    draws = DEVICE == "cuda"  # on the capped CPU, the generator's state may find no room

    def block(x):
        return F.dropout(layer(x).tanh(), 0.1 * draws)

    return checkpoint(block, h, use_reentrant=reentrant, preserve_rng_state=draws)


APART = [
    lambda net, h, other, draw: draw.choice(net.layers)(h).tanh(),
    lambda net, h, other, draw: h + other.cos(),
    lambda net, h, other, draw: (h * other).tanh(),
    lambda net, h, other, draw: (h @ other.mT / N).softmax(-1) @ h,
    lambda net, h, other, draw: net.norm(h),
    lambda net, h, other, draw: F.group_norm(h, 3),
    lambda net, h, other, draw: net.conv(h),
    lambda net, h, other, draw: F.dropout(h, 0.2),
    lambda net, h, other, draw: h + 0.1 * torch.randn_like(h),
    lambda net, h, other, draw: (h * 1).relu_(),
    lambda net, h, other, draw: h.masked_fill(other > 0.5, 0.1),
    lambda net, h, other, draw: h.flatten(1).view(N, 3, 4, N).transpose(1, 2).reshape(N, N, N),
    lambda net, h, other, draw: torch.view_as_real(torch.complex(h, other) * 1j).sum(-1),
    time_major,
    into_out,
    kept,
    weight_changed_in_between,
    checkpointed,
]
ANY = [
    lambda net, h, other, draw: h.transpose(dim(draw), dim(draw)),
    lambda net, h, other, draw: h - h.mean(dim(draw), keepdim=True),
    lambda net, h, other, draw: h + other.amax(dim(draw)).tanh(),
    lambda net, h, other, draw: h + other.sum(dim(draw), keepdim=True).expand(N, N, N) / N,
    lambda net, h, other, draw: h.cumsum(dim(draw)) / N,
    lambda net, h, other, draw: h.roll(1, dim(draw)),
    lambda net, h, other, draw: h / (1 + other.square().mean()),
    lambda net, h, other, draw: torch.cat(h.chunk(3, along := dim(draw))[::-1], along),
    lambda net, h, other, draw: torch.stack(h.unbind(dim(draw)), dim(draw)),
    lambda net, h, other, draw: h.gather(along := dim(draw), other.argsort(dim=along, stable=True)),
    lambda net, h, other, draw: h + h[other > 0.25].sum() / h.numel(),
    lambda net, h, other, draw: h + other.diagonal(0, 0, 1 + draw.randrange(2)),
    lambda net, h, other, draw: net.batch_norm(h),
    written_in_part,
    written_through_a_view,
    reshaped_in_place,
    built_up,
    branch,
    listed,
    hooked,
    hook_that_reads,
    running_total,
    running_table,
]
LOSSES = [
    lambda out, y: F.cross_entropy(out.mean(1), y),
    lambda out, y: F.cross_entropy(out, y[:, None].expand(N, N), ignore_index=3),
    lambda out, y: F.mse_loss(out, torch.ones_like(out), reduction="sum") / 100,
    lambda out, y: out.sigmoid().sum() / (1 + out.square().sum()),
    lambda out, y: F.cross_entropy(out.flatten(1) @ out.flatten(1).T / 100, y),
]


class Net(nn.Module):
    def __init__(self, seed):
        super().__init__()
        self.seed, self.seen, self.kept = seed, [], []
        self.layers = nn.ModuleList(nn.Linear(N, N) for _ in range(3))
        self.norm, self.batch_norm = nn.LayerNorm(N), nn.BatchNorm1d(N)
        self.conv, self.scale = nn.Conv1d(N, N, 3, padding=1), nn.Parameter(torch.ones(N))
        self.register_buffer("total", torch.zeros(N, N))
        self.register_buffer("table", torch.zeros(N, N, N))

    def forward(self, x):
        draw, values = random.Random(self.seed), [self.layers[0](x)]
        mixing = draw.choice([0, 0.1, 0.3, 0.6])
        for _ in range(draw.randrange(8, 20)):
            step = draw.choice(ANY if draw.random() < mixing else APART)
            values.append(step(self, values[-1], draw.choice(values), draw))
        return values[-1]


def train(net, x, y):
    draw = random.Random(net.seed)
    loss_of, accumulates, reads_early = (
        draw.choice(LOSSES),
        draw.random() < 0.3,
        draw.random() < 0.3,
    )
    optimizer = torch.optim.SGD(net.parameters(), 0.01)
    torch.manual_seed(net.seed)
    for step in range(3):
        if not accumulates:
            optimizer.zero_grad()
        loss = loss_of(net(x + step), y)
        if reads_early:
            net.seen.append(loss.item())
        loss.backward()
        optimizer.step()
        net.seen.append(loss.item())
        del net.kept[:-2]


def prepared(seed):
    torch.manual_seed(seed)
    x, y = torch.randn(N, N, N, dtype=torch.float64), torch.randint(N, (N,))
    return Net(seed).to(DEVICE, torch.float64), x.to(DEVICE), y.to(DEVICE)


def outcome(net):
    gradients = [weight.grad for weight in net.parameters()]
    tensors = [gradients, net.parameters(), net.buffers(), [net.scale, *net.kept]]
    return [*map(flat, tensors), np.array(net.seen)]


@pytest.mark.parametrize("seed", range(int(os.environ.get("PROGRAMS", 60))))
def test_a_random_program_gives_the_plain_result(capped, seed):
    plain, job = prepared(seed), prepared(seed)
    need, before = harness.peak_of(capped, lambda: train(*plain)), harness.torch_state()
    draw = random.Random(-seed)
    size = draw.choice([None, None, 1, 5])
    room = nullcontext() if size else harness.room(capped, draw.uniform(0.3, 0.6) * need + 30_000)
    with room, jupyter_gpu.fitbatch(micro_batch=size, exact=True) as fit:
        train(*job)
    assert max(map(apart, outcome(job[0]), outcome(plain[0]))) < 100 * ROUNDING
    assert fit.report.exact and not harness.changes(before, harness.torch_state())
