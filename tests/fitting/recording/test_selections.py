"""Rows that a mask has selected are split like all rows, and give the plain values."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import jupyter_gpu
from tests.fitting import harness
from tests.fitting.harness import FEATURES, ROUNDING, Job

pytestmark = pytest.mark.card_too

WORDS = 200


class Masked(Job):
    def __init__(self, loss):
        layers = lambda: nn.Sequential(nn.Linear(FEATURES, 8), nn.GELU(), nn.Linear(8, WORDS))  # noqa: E731
        super().__init__(layers, loss, rows=16, length=24)

    def forward(self, x, _):
        labels = (1000 * x[..., 1]).long() % WORDS
        return self.loss(self.model(x), labels, x[..., 0] > len(self.losses) / 2 - 1)


def shifted(out, labels, mask):
    return F.cross_entropy(out[:, :-1][mask[:, 1:]], labels[:, 1:][mask[:, 1:]])


def flattened(out, labels, mask):
    return F.cross_entropy(out.view(-1, WORDS)[mask.view(-1)] / 2, labels[mask])


def distilled(out, labels, mask):
    teacher = out.detach().cos()[mask].softmax(-1)
    return F.kl_div(out[mask].log_softmax(-1), teacher, reduction="batchmean")


def by_masked_select(out, labels, mask):
    picked = out.masked_select(mask[..., None].expand_as(out)).view(-1, WORDS)
    return F.cross_entropy(picked, labels[mask])


def invalid_later(out, labels, mask):
    chances = (out.sigmoid() * mask[..., None])[mask]
    chances = chances / chances.sum(1, keepdim=True)
    return F.binary_cross_entropy(chances, chances.detach().round())


def invalid_in_the_backward(out, labels, mask):
    return (out.exp() * mask[..., None])[mask].sqrt().log().sum(1).mean() / 1000


def invalid_elsewhere(out, labels, mask):
    chances = torch.where(mask[..., None], out.sigmoid(), torch.nan)[mask]
    return F.binary_cross_entropy(chances, chances.detach().round())


def two_masks_of_one_count(out, labels, mask):
    return (out[mask].tanh() * out[mask.flip(0)]).sum(1).square().mean()


def written_afterwards(out, labels, mask):
    mask, out = mask.clone(), out.clone()
    picked, wanted = out[mask.clone()], labels[mask]
    out.zero_(), mask.zero_()
    return F.cross_entropy(picked.mul_(2), wanted) + picked.detach().std()


def mixing_rows(out, labels, mask):
    picked = out[mask].sin()
    return (picked - picked.mean(0)).log_softmax(0)[1:, ::2].mean() + picked.T[3].cumsum(0).mean()


def read_on_the_way(out, labels, mask):
    picked = out[mask].float().double()
    return F.cross_entropy(picked, labels[mask]) * (picked.argmax(1) > 9).sum().item()


SPLIT = {
    "cross_entropy": lambda out, labels, mask: F.cross_entropy(out[mask], labels[mask]),
    "by_hand": lambda out, labels, mask: out[mask].logsumexp(-1).mean(),
    "whole_samples": lambda out, labels, mask: out[mask[:, 0]].softmax(-1).square().sum(),
    **{each.__name__: each for each in (shifted, flattened, distilled, by_masked_select)},
}
OTHERS = (
    invalid_elsewhere,
    invalid_later,
    invalid_in_the_backward,
    two_masks_of_one_count,
    written_afterwards,
    mixing_rows,
    read_on_the_way,
)


@pytest.mark.parametrize("name", SPLIT)
def test_the_logits_never_have_to_fit(capped, name):
    plain, job = Masked(SPLIT[name]), Masked(SPLIT[name])
    plain.run()
    logits = 16 * 24 * WORDS * 8
    with harness.room(capped, 0.9 * logits), jupyter_gpu.fitbatch(micro_batch=2) as fit:
        job.run()
    assert job.distance(plain) < ROUNDING and not fit.report.paged_bytes


@pytest.mark.parametrize("loss", OTHERS)
def test_any_other_use_has_the_plain_values(loss):
    plain, job = Masked(loss), Masked(loss)
    with jupyter_gpu.fitbatch(micro_batch=4):
        job.run()
    assert job.distance(plain.run()) < ROUNDING
