"""Losses, and the ways that lead to them from the output, outside the model and inside it."""

import torch
import torch.nn.functional as F
from torch import nn

from tests.fitting.kinds.job import B, C, Net, T, batch, kind, mlp, padding


def weights():
    return torch.linspace(0.2, 3, C)


def ce(out, y, **options):
    return F.cross_entropy(out.reshape(-1, C), y.reshape(-1), **options)


def hot(y):
    return F.one_hot(y, C).to(torch.get_default_dtype())


def ignoring(y, mask):
    return y.masked_fill(~mask, -100)


def masked_mean(out, y, mask):
    return (ce(out, y, reduction="none") * mask.flatten()).sum() / mask.sum()


def dice(out, y, mask):
    p = out.softmax(-1)
    return 1 - 2 * (p * hot(y)).sum() / (p.sum() + y.numel())


def focal(out, y, mask):
    each = ce(out, y, reduction="none")
    return ((1 - (-each).exp()) ** 2 * each).mean()


def summed_in_place(out, y, mask):
    loss = 0
    for t in range(T):
        loss += F.cross_entropy(out[:, t], y[:, t])
    loss /= T
    return loss


def target_reused(out, y, mask):
    target = hot(y)
    residual = out - target
    target.zero_()
    return residual.square().mean()


def scaled_in_place(out, y, mask):
    scores = out.view(-1, C)
    out /= 2
    return F.cross_entropy(scores, y.view(-1))


def mask_reused(out, y, mask):
    mask = mask.clone()
    picked = out.detach()[mask]
    mask.logical_not_()
    return ce(out, y) * picked.mean()


def by_rare_positives(out, y, mask):
    """As in detection, where few rows hold an object."""
    return ce(out, y, reduction="sum") / max(1, int((mask.sum(1) == T).sum()) // 3)


def halved_when_large(out, y, mask):
    loss = ce(out, y, reduction="sum")
    return loss / 2 if loss > 150 else loss


def clone_then_changed(out, y, mask):
    kept = out.clone()
    out.mul_(2)
    return ce(kept, y) + ce(out, y)


def changed_through_detach(out, y, mask):
    out.detach()[..., 0] = -5
    return ce(out, y)


def changed_through_data(out, y, mask):
    out.data.clamp_(-0.05, 0.05)
    return ce(out, y)


def class_masked_in_place(out, y, mask):
    out[..., 0] = -9
    return ce(out, y)


# These change values behind autograd's back, so a failed backward may not be redone.

# Each takes logits (B, T, C), classes (B, T) and a mask (B, T).
LOSSES = {
    "smoothed_weighted": lambda o, y, m: ce(
        o, ignoring(y, m), weight=weights(), label_smoothing=0.1
    ),
    "ignore_class_zero": lambda o, y, m: ce(o, y * m, ignore_index=0, weight=weights()),
    "soft_targets": lambda o, y, m: F.cross_entropy(o.mT, hot(y).mT, weight=weights()),
    "nll_channels_first": lambda o, y, m: nn.NLLLoss(weights())(
        o.log_softmax(-1).permute(0, 2, 1), ignoring(y, m)
    ),
    "time_major": lambda o, y, m: ce(o.transpose(0, 1), ignoring(y, m).T),
    "shifted": lambda o, y, m: ce(o[:, :-1].contiguous(), ignoring(y, m)[:, 1:]),
    "boolean_index": lambda o, y, m: F.cross_entropy(o[m], y[m]),
    "boolean_index_square": lambda o, y, m: o[m].mean(-1).square().mean(),
    "boolean_index_flat": lambda o, y, m: F.mse_loss(o[m].view(-1), hot(y)[m].view(-1)),
    "none_times_mask": masked_mean,
    "bce_weighted": lambda o, y, m: F.binary_cross_entropy_with_logits(
        o, hot(y), weight=m[..., None].to(torch.get_default_dtype()), pos_weight=weights()
    ),
    "bce_sigmoid": lambda o, y, m: nn.BCELoss()(o.sigmoid(), hot(y)),
    "rmse": lambda o, y, m: F.mse_loss(o, hot(y)).sqrt(),
    "swapped_arguments": lambda o, y, m: F.l1_loss(hot(y), o),
    "huber_sum_by_len": lambda o, y, m: F.huber_loss(o, hot(y), reduction="sum") / len(o),
    "kl_batchmean": lambda o, y, m: F.kl_div(o.log_softmax(-1), hot(y), reduction="batchmean"),
    "two_terms": lambda o, y, m: ce(o, y) + 0.3 * F.smooth_l1_loss(o, hot(y)),
    "mixup": lambda o, y, m: 0.7 * ce(o, y) + 0.3 * ce(o, y.flip(0)),
    "own_target": lambda o, y, m: ce(o, o.argmax(-1)),
    "centred_target": lambda o, y, m: F.mse_loss(o, o.detach().mean(0).expand_as(o)),
    "softmax_over_rows": lambda o, y, m: (o.log_softmax(0) * hot(y)).mean(),
    "first_rows": lambda o, y, m: ce(o[:10], y[:10]),
    "all_but_last_row": lambda o, y, m: ce(o[:-1], y[1:]),
    "slice_to_length": lambda o, y, m: ce(o[: len(y)], y),
    "last_rows": lambda o, y, m: ce(o[-len(y) :], y),
    "pairs_of_rows": lambda o, y, m: -F.logsigmoid(o[::2] - o[1::2]).mean(),
    "regrouped": lambda o, y, m: o.view(2, -1, C).logsumexp(0).mean(),
    "hardest_rows": lambda o, y, m: ce(o, y, reduction="none").topk(10).values.mean(),
    "nested_means": lambda o, y, m: o.square().mean(-1).mean(-1).sqrt().mean(),
    "ctc": lambda o, y, m: F.ctc_loss(
        o.log_softmax(-1).transpose(0, 1), y[:, :2].clamp(min=1), [T] * len(y), [2] * len(y)
    ),
    "by_rare_positives": by_rare_positives,
    "halved_when_large": halved_when_large,
    "clone_then_changed": clone_then_changed,
    "changed_through_detach": changed_through_detach,
    "changed_through_data": changed_through_data,
    "class_masked_in_place": class_masked_in_place,
    "broadcast_by_mistake": lambda o, y, m: (o[:, 0, :1] - y[:, 0]).square().mean(),
    "straight_through": lambda o, y, m: ce(o + (o.tanh() - o).detach(), y),
    "mean_of_no_axes": lambda o, y, m: o.square().sum(-1, keepdim=True).mean(dim=(0, 1, 2)),
    "masked_twice": lambda o, y, m: o[m][y[m] > 2].square().mean(),
    "masked_then_softmax": lambda o, y, m: F.nll_loss(o[m].log_softmax(1), y[m]),
    "masked_then_transposed": lambda o, y, m: (o[m].T * weights()[:, None]).square().mean(),
    "masked_entries": lambda o, y, m: o[hot(y).bool() & m[..., None]].exp().mean(),
    "masked_then_squeezed": lambda o, y, m: o[..., :1][m].squeeze().square().mean(),
    "minus_infinity": lambda o, y, m: ce(o.masked_fill(hot((y + 1) % C) > 0, -torch.inf), y),
    "row_weights": lambda o, y, m: (o.square().mean((1, 2)) * m.sum(1)).mean(),
    "dice": dice,
    "focal": focal,
    "summed_in_place": summed_in_place,
    "target_reused": target_reused,
    "scaled_in_place": scaled_in_place,
    "mask_reused": mask_reused,
    "if_any_token": lambda o, y, m: ce(o, ignoring(y, m)) if m.any() else o.sum() * 0,
    "nan_guard": lambda o, y, m: ce(o, ignoring(y, m)).nan_to_num(),
    "by_batch_size": lambda o, y, m: ce(o, y, reduction="sum") / B,
    "by_token_count": lambda o, y, m: ce(o, ignoring(y, m), reduction="sum") / m.sum().item(),
    "balanced_classes": lambda o, y, m: ce(o, y, weight=1 / (1.0 + hot(y).sum((0, 1)))),
}


# These can be split along time, which is shorter than the micro-batch that the default asks for.
# They would then need no help, so they get a cap instead.
UNDER_A_CAP = (
    *("huber_sum_by_len", "first_rows", "if_any_token", "all_but_last_row", "centred_target"),
    *("mixup", "pairs_of_rows", "regrouped", "softmax_over_rows"),
)


def register(name, loss):
    @kind(name=f"outside_{name}")
    def outside(job):
        model = mlp()
        for _ in job.steps(model):
            x, y = batch()
            job.learn(loss(model(x), y, padding()))

    @kind(name=f"inside_{name}", scenario="tight" if name in UNDER_A_CAP else "micro")
    def inside(job):
        model = Net(lambda self, x, y, mask: {"loss": loss(self.body(x), y, mask)})
        for _ in job.steps(model):
            job.learn(model(*batch(), padding())["loss"])


for entry in LOSSES.items():
    register(*entry)
