"""Models with state, side doors, odd arguments or paths between the rows."""

import dataclasses
import itertools
from collections import deque, namedtuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.fitting.kinds.job import WIDE, B, C, D, Net, T, batch, kind, mlp, padding
from tests.fitting.kinds.losses import ce


def train(job, model, after=None):
    for _ in job.steps(model):
        x, y = batch()
        job.learn(ce(model(x), y))
        if after:
            job.see(after=after())


def forward(function=None, *, scenario="micro", after=None, **attributes):
    """A kind from a forward of `Net`. Each attribute is given as a function that makes it."""

    def register(function):
        def run(job):
            model = Net(function, **{name: make() for name, make in attributes.items()})
            train(job, model, after and (lambda: after(model)))

        return kind(run, name=function.__name__, scenario=scenario)

    return register(function) if function else register


def buffer(*shape):
    return lambda: nn.Buffer(torch.zeros(shape))


@forward
def scaled_by_batch_maximum(self, x):
    return self.body(x / x.abs().max())


@forward
def scaled_by_python_maximum(self, x):
    return self.body(x / x.abs().max().item())


@forward
def rescaled_only_with_an_outlier(self, x):
    return self.body(x / 2 if x.abs().max() > 3.2 else x)


@forward
def clipped_at_rare_peak(self, x):
    return self.body(x / max(3.2, float(x.abs().max())))


@forward
def normalised_through_numpy(self, x):
    return self.body(x - float(x.cpu().numpy().mean()))


@forward(scenario="tight")
def embedding_of_row_number(self, x):
    return self.body(x + torch.arange(len(x))[:, None, None] / 10)


@forward(scenario="tight")
def every_other_row(self, x):
    return self.body(x) * (1 + torch.arange(len(x)) % 2)[:, None, None]


@forward
def pairs_of_neighbours(self, x):
    return self.body(x + x.view(-1, 2, T, D).flip(1).view_as(x))


@forward
def groups_of_four(self, x):
    groups = x.view(-1, min(4, len(x)), T, D)
    return self.body((groups - groups.mean(1, keepdim=True)).view_as(x))


@forward(gate=lambda: nn.Parameter(torch.zeros(())), scenario="tight")
def gated_shift_of_rows(self, x):
    return self.body(x + self.gate * torch.cat([x[1:], x[:1]]))


@forward(calls=lambda: 0, after=lambda model: model.calls)
def mixes_after_warm_up(self, x):
    self.calls += 1
    return self.body(x - x.mean(0) if self.calls == 3 else x)


@forward(calls=buffer())
def counter_in_buffer(self, x):
    self.calls += 1
    return self.body(x) * self.calls


@forward(seen=lambda: 0, after=lambda model: model.seen)
def counts_rows(self, x):
    self.seen += len(x)
    return self.body(x)


@forward(seen=buffer())
def counts_rows_in_buffer(self, x):
    self.seen += len(x)
    return self.body(x)


@forward(mean=buffer(C))
def moving_average(self, x):
    out = self.body(x)
    self.mean.lerp_(out.detach().mean((0, 1)).to(x.dtype), 0.1)
    return out


@forward(mean=buffer(C))
def moving_average_through_data(self, x):
    out = self.body(x)
    self.mean.data = 0.9 * self.mean.data + 0.1 * out.data.mean((0, 1))
    return out


@forward(peak=lambda: nn.Buffer(torch.tensor(3.0)))
def running_maximum(self, x):
    self.peak.copy_(torch.maximum(self.peak, x.max()))
    return self.body(x)


@forward(mean=lambda: torch.zeros(C), after=lambda model: model.mean)
def plain_tensor_changed_in_place(self, x):
    self.mean += 1
    return self.body(x + self.mean[0])


@forward(code=lambda: nn.Parameter(torch.zeros(D), requires_grad=False))
def codebook_through_data(self, x):
    self.code.data.mul_(0.9).add_(x.mean((0, 1)))
    return self.body(x - self.code)


@forward(shift=lambda: nn.Parameter(torch.zeros(D)), ready=lambda: False)
def initialised_from_first_batch(self, x):
    if not self.ready:
        self.shift.data.copy_(-x.mean((0, 1)))
        self.ready = True
    return self.body(x + self.shift)


@forward(scale=lambda: nn.Parameter(torch.tensor(2.0)))
def weight_clamped_in_forward(self, x):
    self.scale.data.clamp_(max=1.5)
    return self.body(x) * self.scale


@dataclasses.dataclass
class Tally:
    calls: int = 0


@forward(tally=Tally, after=lambda model: model.tally.calls)
def counter_in_helper_object(self, x):
    self.tally.calls += 1
    return self.body(x)


@forward(log=lambda: {"means": []}, after=lambda model: model.log["means"])
def numbers_in_nested_list(self, x):
    self.log["means"].append(x.mean().item())
    return self.body(x)


@forward(last=lambda: None, after=lambda model: model.last)
def keeps_attention_map(self, x):
    out = self.body(x)
    self.last = out.softmax(1).detach()
    return out


@forward(last=lambda: None, after=lambda model: model.last)
def keeps_numpy_copy(self, x):
    out = self.body(x)
    self.last = out.detach().cpu().numpy().copy()
    return out


@forward(experts=lambda: nn.ModuleList([mlp(), mlp(), mlp()]), router=lambda: nn.Linear(D, 3))
def routed_experts(self, x):
    tokens = x.flatten(0, 1)
    share, choice = self.router(tokens).softmax(-1).max(-1)
    out = tokens.new_zeros(len(tokens), C)
    for index, expert in enumerate(self.experts):
        if (chosen := choice == index).any():
            out[chosen] = expert(tokens[chosen]) * share[chosen, None]
    return out.view(-1, T, C) + self.body(x)


@forward
def expert_capacity_by_cumsum(self, x):
    chosen = x[..., 0].flatten() > 0
    return self.body(x) * (chosen.cumsum(0) <= 45).view(-1, T, 1)


@forward(rare=lambda: nn.Linear(D, C))
def branch_for_rare_rows(self, x):
    out, rare = self.body(x), x[..., 0] > 2.3
    return out.index_put((rare,), self.rare(x[rare])) if rare.any() else out


@forward
def checkpointed(self, x):
    return self.body[6:](checkpoint(self.body[:6], x, use_reentrant=False))


@forward
def checkpointed_reentrant(self, x):
    return self.body[6:](checkpoint(self.body[1:6], self.body[0](x), use_reentrant=True))


@forward(scenario="tight")
def gradient_clipped_by_hook(self, x):
    hidden = self.body[:4](x)
    if hidden.requires_grad:
        hidden.register_hook(lambda gradient: gradient / gradient.norm())
    return self.body[4:](hidden)


@forward
def gradient_clamped_by_hook(self, x):
    hidden = self.body[:4](x)
    hidden.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
    return self.body[4:](hidden)


@forward
def forces_from_energy(self, x):
    x = x.detach().requires_grad_()
    (force,) = torch.autograd.grad(self.body(x).sum(), x, create_graph=True)
    return F.pad(force, (0, 1))


@forward(table=lambda: nn.Embedding(C, D, sparse=True))
def sparse_embedding(self, x):
    return self.body(x + self.table(x.argmax(-1)))


@forward(table=lambda: nn.Embedding(C, D, scale_grad_by_freq=True), scenario="tight")
def embedding_scaled_by_frequency(self, x):
    return self.body(x + self.table(x.argmax(-1)))


@forward(table=lambda: nn.Embedding(C, D, max_norm=1.0))
def embedding_with_max_norm(self, x):
    return self.body(x + self.table(x.argmax(-1)))


@forward(norm=lambda: nn.InstanceNorm1d(T, track_running_stats=True))
def instance_norm_statistics(self, x):
    return self.body(self.norm(x))


@forward(head=lambda: nn.LazyLinear(C))
def lazy_head(self, x):
    return self.head(self.body(x))


@forward(head=lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(C, C)))
def spectral_norm(self, x):
    return self.head(self.body(x))


@forward(head=lambda: nn.utils.weight_norm(nn.Linear(C, C)), unused=lambda: nn.Linear(2, 2))
def weight_norm_and_unused(self, x):
    return self.head(self.body(x))


@forward(attend=lambda: nn.MultiheadAttention(D, 2), scenario="tight")
def attention_across_rows_by_mistake(self, x):
    return self.body(self.attend(x, x, x, need_weights=False)[0])


@forward(observer=lambda: torch.ao.quantization.FakeQuantize())
def fake_quantised(self, x):
    return self.body(self.observer(x.float()).to(x.dtype))


@kind
def tied_and_frozen(job):
    model = nn.Sequential(nn.Embedding(C, D), mlp(D, D), nn.Linear(D, C, bias=False))
    model[2].weight = model[0].weight
    for step in job.steps(model):
        model[1].requires_grad_(step % 2 == 1)
        _, y = batch()
        job.learn(ce(model(y), y))


@kind
def trimmed_to_longest_row(job):
    def pooled(self, x, lengths):
        return self.body(x[:, : lengths.max()]).mean(1)

    model = Net(pooled)
    for _ in job.steps(model):
        x, y = batch()
        lengths = torch.full((B,), T)
        lengths[1:15] = 2
        job.learn(ce(model(x, lengths), y[:, 0]))


@kind
def packed_inside_with_list_of_lengths(job):
    def encode(self, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False)
        return self.body(nn.utils.rnn.pad_packed_sequence(self.rnn(packed)[0], True)[0])

    model = Net(encode, rnn=nn.GRU(D, D))
    for _ in job.steps(model):
        x, y = batch()
        lengths = sorted([T, *torch.randint(1, T, (B - 1,)).tolist()], reverse=True)
        job.learn(ce(model(x, lengths), y))


@kind
def square_attention_mask(job):
    layer = nn.TransformerEncoderLayer(D, 2, WIDE, dropout=0, batch_first=True)
    for _ in job.steps(layer):
        mask = nn.Transformer.generate_square_subsequent_mask(B, dtype=torch.get_default_dtype())
        job.learn(layer(torch.randn(B, B, D), mask)[..., 0].square().mean())


@kind
def square_time_major(job):
    model = Net(lambda self, x: self.body(x.cumsum(0)))
    for _ in job.steps(model):
        job.learn(ce(model(torch.randn(B, B, D)), torch.randint(C, (B, B))))


@kind
def shared_argument_as_long_as_the_batch(job):
    model = Net(lambda self, x, prototypes: self.body(x) @ prototypes.T)
    for _ in job.steps(model):
        job.learn(model(batch()[0], torch.randn(B, C)).logsumexp(-1).mean())


Pair = namedtuple("Pair", "scores extra")


@dataclasses.dataclass(frozen=True)
class Inputs:
    x: torch.Tensor
    mask: torch.Tensor
    names: list


@kind
def nested_containers(job):
    def run(self, inputs):
        sizes = torch.tensor([float(len(name)) for name in inputs.names])
        out = self.body(inputs.x * sizes[:, None, None])
        return Pair(out, {"mask": inputs.mask, "best": [out.argmax(-1)], "none": None})

    model = Net(run)
    for _ in job.steps(model):
        x, y = batch()
        out = model(Inputs(x, padding(), ["a" * (i % 3) for i in range(B)]))
        job.learn(ce(out.scores, y))
        job.see(best=out.extra["best"][0], mask=out.extra["mask"])


@kind
def returns_distribution(job):
    model = Net(lambda self, x: torch.distributions.Categorical(logits=self.body(x)))
    for _ in job.steps(model):
        x, y = batch()
        job.learn(-model(x).log_prob(y).mean())


@kind
def returns_python_figures(job):
    def run(self, x, y):
        out = self.body(x)
        return ce(out, y), bool((x > 3).any())

    model = Net(run)
    for _ in job.steps(model):
        loss, outlier = model(*batch())
        job.learn(loss)
        job.see(outlier=outlier)


@kind
def hook_counts_calls(job):
    model, calls = mlp(), []
    model[2].register_forward_hook(lambda module, args, out: calls.append(out.mean().item()))
    train(job, model, lambda: calls)


@kind
def hook_on_the_root(job):
    model, calls = mlp(), []
    model.register_forward_hook(lambda module, args, out: calls.append(out.mean().item()))
    train(job, model, lambda: calls)


@kind
def hook_keeps_numpy_features(job):
    model, kept = mlp(), {}
    model[-1].register_forward_hook(
        lambda m, a, out: kept.update(x=out.detach().cpu().numpy().copy())
    )
    train(job, model, lambda: kept["x"])


@kind
def backward_hook_keeps_norm(job):
    model, kept = mlp(), {}
    model[2].register_full_backward_hook(lambda m, a, out: kept.update(x=out[0].norm().item()))
    train(job, model, lambda: kept["x"])


@kind
def parameter_hooks(job):
    model, calls = mlp(), []
    model[0].weight.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
    model[-1].bias.register_post_accumulate_grad_hook(lambda p: calls.append(p.grad.norm().item()))
    train(job, model, lambda: calls)


@forward(counts=lambda: np.zeros(1), after=lambda model: model.counts)
def counter_in_numpy_array(self, x):
    self.counts += len(x)
    return self.body(x)


@forward(ticks=itertools.count, after=lambda model: next(model.ticks))
def counter_in_iterator(self, x):
    next(self.ticks)
    return self.body(x)


@forward(recent=lambda: deque(maxlen=3), after=lambda model: list(model.recent))
def figures_in_deque(self, x):
    self.recent.append(x.mean().item())
    return self.body(x)


@forward(queue=buffer(3 * B, C), place=lambda: nn.Buffer(torch.zeros((), dtype=torch.long)))
def queue_of_features(self, x):
    out = self.body(x)
    result = out + self.queue.sum(0)
    place = int(self.place)
    self.queue[place : place + len(x)] = out[:, 0].detach()
    self.place.fill_((place + len(x)) % len(self.queue))
    return result


@forward(usage=lambda: nn.Buffer(torch.zeros(20000, dtype=torch.int8)))
def large_integer_buffer(self, x):
    self.usage[:D] += 1
    return self.body(x)


@forward(peak=lambda: 3.0, after=lambda model: model.peak)
def record_kept_as_a_number(self, x):
    self.peak = max(self.peak, x.max().item())
    return self.body(x)


@forward(outliers=buffer())
def buffer_written_for_rare_rows(self, x):
    if (x > 3.2).any():
        self.outliers += 1
    return self.body(x)


@forward(carried=lambda: torch.zeros(B, 1, D), after=lambda model: model.carried)
def state_carried_on_the_model(self, x):
    out = self.body(x + self.carried[: len(x)])
    self.carried = out[:, -1:, :D].detach()
    return out


@forward(offsets=lambda: nn.Parameter(torch.zeros(B, 1, D)), scenario="tight")
def zero_parameter_for_each_row(self, x):
    return self.body(x + self.offsets[: len(x)])


@forward
def penalty_for_duplicate_rows(self, x):
    keys = (x[:, 0, 0] * 30).long()
    _, inverse, counts = keys.unique(return_inverse=True, return_counts=True)
    return self.body(x) / counts[inverse, None, None]


@forward
def mean_within_groups_of_rows(self, x):
    keys = (x[:, 0, 0] * 30).long() % 64
    return self.body(x + x.new_zeros(64, T, D).index_add(0, keys, x)[keys])


@forward
def iterates_until_all_rows_settle(self, x):
    while x.abs().max() > 3:
        x = x * 0.9
    return self.body(x)


@kind(scenario="tight")
def rows_as_a_list(job):
    def run(self, images, targets):
        y = torch.stack([target["labels"] for target in targets])
        return {"loss": ce(self.body(torch.stack(images)), y)}

    model = Net(run)
    for _ in job.steps(model):
        x, y = batch()
        job.learn(model(list(x), [{"labels": row} for row in y])["loss"])


@kind
def returns_its_parameter_and_its_input(job):
    def run(self, x):
        out = self.body(x)
        return out, self.spread, self.spread.exp().expand_as(out), x, self.spread.square().sum()

    model = Net(run, spread=nn.Parameter(torch.ones(C)))
    for _ in job.steps(model):
        x, y = batch()
        out, spread, wide, same, penalty = model(x.requires_grad_())
        job.learn(ce(out * spread / wide, y) + penalty + same.mean())
        job.see(gradient=x.grad)


@kind
def penalty_added_to_the_inner_loss(job):
    model = Net(lambda self, x, y: ce(self.body(x), y) + self.body[0].weight.square().mean())
    for _ in job.steps(model):
        job.learn(model(*batch()))


@kind
def learnt_weights_of_inner_losses(job):
    def run(self, x, y):
        out = self.body(x)
        terms = torch.stack([ce(out, y), F.mse_loss(out[..., :D], x)])
        return (terms * (-self.doubt).exp() + self.doubt).sum(), terms.detach()

    model = Net(run, doubt=nn.Parameter(torch.zeros(2)))
    for _ in job.steps(model):
        loss, terms = model(*batch())
        job.learn(loss)
        job.see(terms=terms)


@kind(scenario="edge")
def reads_a_graph_through_a_closure(job):
    context, style = {}, nn.Linear(1, D)
    model = Net(lambda self, x: self.body(x + context["style"]))
    for _ in job.steps(model, style):
        x, y = batch()
        context["style"] = style(torch.ones(1)).tanh()
        job.learn(ce(model(x), y))


@kind
def packed_sequence_as_input(job):
    def run(self, packed):
        return self.body(packed.data + self.rnn(packed)[0].data)

    model = Net(run, rnn=nn.LSTM(D, D))
    for _ in job.steps(model):
        lengths = torch.randint(3, T + 1, (B,)).cpu()
        packed = nn.utils.rnn.pack_padded_sequence(batch()[0], lengths, True, False)
        job.learn(model(packed).square().mean())


@kind
def bags_with_offsets(job):
    model = Net(lambda self, *bags: self.body(self.bag(*bags)), bag=nn.EmbeddingBag(C, D))
    for _ in job.steps(model):
        words = torch.randint(C, (B * T * 2,))
        job.learn(ce(model(words, torch.arange(B * T) * 2), batch()[1]))


@kind(scenario="tight")
def edges_that_are_rare(job):
    def run(self, x, edges):
        return self.body(x.index_add(0, edges[1], x[edges[0]]))

    model = Net(run)
    for _ in job.steps(model):
        x, y = batch()
        job.learn(ce(model(x, torch.tensor([[0, 1], [0, 1]])), y))


@kind
def permutation_of_rows_as_argument(job):
    model = Net(lambda self, x, share, order: self.body(x.lerp(x[order % len(x)], share)))
    for step in job.steps(model):
        x, y = batch()
        job.learn(ce(model(x, 0.3 * (step == 2), torch.randperm(B)), y))


@kind
def mixing_weight_warms_up_from_zero(job):
    model = Net(lambda self, x, share: self.body(x - share * x.mean(0) if share else x))
    for step in job.steps(model):
        x, y = batch()
        job.learn(ce(model(x, 0.1 * max(0, step - 1)), y))


@kind
def inner_term_switched_on_by_attribute(job):
    def run(self, x, y):
        out = self.body(x)
        return ce(out, y) + out.var(0).mean() if self.regularise else ce(out, y)

    model = Net(run, regularise=False)
    for step in job.steps(model):
        model.regularise = step >= 2
        job.learn(model(*batch()))


@kind
def mixing_switched_on_by_attribute(job):
    model = Net(lambda self, x: self.body(x - x.mean(0) if self.centre else x), centre=False)
    for step in job.steps(model):
        model.centre = step >= 2
        x, y = batch()
        job.learn(ce(model(x), y))


def batchnorm(name, **options):
    @kind(name=name)
    def run(job):
        """The first layer's running mean and its count do not depend on the micro-batches."""
        model = nn.Sequential(nn.BatchNorm1d(T, **options), mlp())
        for _ in job.steps():
            x, y = batch()
            out = model(x)
            job.see(mean=model[0].running_mean, count=model[0].num_batches_tracked)
            ce(out, y).backward()
            job.see(mean=model[0].running_mean, count=model[0].num_batches_tracked)
            model.zero_grad()


batchnorm("batchnorm_read_before_the_loss")
batchnorm("batchnorm_cumulative", momentum=None)


@kind
def grad_cam_hook_keeps_the_gradient(job):
    def run(self, x):
        hidden = self.body[:4](x)
        hidden.register_hook(lambda gradient: setattr(self, "gradient", gradient))
        return self.body[4:](hidden)

    model = Net(run, gradient=torch.zeros(B, T, WIDE))
    for _ in job.steps(model):
        x, y = batch()
        job.learn(ce(model(x), y).sqrt())
        job.see(kept=model.gradient)


@kind
def hook_adds_to_a_buffer(job):
    def run(self, x):
        def note(gradient):
            self.importance += gradient.abs().sum((0, 1))

        hidden = self.body[:4](x)
        hidden.register_hook(note)
        return self.body[4:](hidden)

    model = Net(run, importance=nn.Buffer(torch.zeros(WIDE)))
    for _ in job.steps(model):
        x, y = batch()
        job.learn(ce(model(x), y))


@kind
def spectral_norm_inside_a_checkpoint(job):
    def run(self, x):
        return self.body(checkpoint(self.first, x, use_reentrant=False))

    model = Net(run, first=nn.utils.spectral_norm(nn.Linear(D, D)))
    for _ in job.steps(model):
        x, y = batch()
        job.learn(ce(model(x), y).sqrt())
