"""Batches of graphs and packed sequences: those that can be split, and those that only seem so."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from tests.fitting.kinds.job import B, C, D, Net, T, batch, kind


def graphs():
    counts = torch.randint(2, 6, (B,))
    owners = torch.arange(B).repeat_interleave(counts)
    first = (counts.cumsum(0) - counts)[owners]
    ends = first + (torch.rand(len(owners)) * counts[owners]).long()
    return torch.randn(len(owners), D), torch.stack([torch.arange(len(owners)), ends]), owners


def passed(x, edges):
    return torch.zeros_like(x).index_add(0, edges[1], x[edges[0]])


def pooled(x, owners, count):
    return x.new_zeros(count, C).scatter_add(0, owners[:, None].expand_as(x), x)


def on_graphs(name, function, change=lambda step, edges: edges):
    @kind(name=f"graphs_{name}", tolerance=1e-6)  # its loss is in float32
    def run(job):
        model = Net(lambda m, x, edges, owners, y: function(m.body(x), edges, owners, len(y)))
        for step in job.steps(model):
            x, edges, owners = graphs()
            out = model(x, change(step, edges), owners, torch.zeros(B))
            job.see(out=out)
            job.learn(out.float().square().mean())


def usual(x, edges, owners, count):
    return pooled(passed(x, edges), owners, count)


def across(step, edges):
    edges[1, 0] = edges[0, -1] if step > 1 else edges[1, 0]
    return edges


on_graphs("pooled", usual)
on_graphs("by_node", lambda x, edges, owners, n: passed(x, edges) - pooled(x, owners, n)[owners])
on_graphs("without_loops", lambda x, edges, owners, n: passed(x, edges[:, edges[0] != edges[1]]))
on_graphs("with_a_later_edge_between_two", usual, across)
on_graphs("centred_over_all_nodes", lambda x, *rest: usual(x - x.mean(0), *rest))
on_graphs("divided_by_all_nodes", lambda x, *rest: usual(x / len(x), *rest))
on_graphs("with_positions_as_features", lambda x, e, owners, n: x * owners[:, None])
on_graphs("with_the_next_node", lambda x, e, *_: x[(e[1] + 1) % len(x)])
on_graphs("with_the_wrong_index", lambda x, e, owners, n: x[owners])
on_graphs("by_rank_among_all_nodes", lambda x, *_: x[x[:, 0].detach().sort().indices])


def on_sequences(name, function, sort=False):
    @kind(name=f"packed_{name}")
    def run(job):
        def forward(m, x, lengths):
            packed = pack_padded_sequence(m.body(x), lengths, True, enforce_sorted=sort)
            return function(*m.rnn(packed))

        model = Net(forward, rnn=nn.GRU(C, C))
        for step in job.steps(model):
            lengths = torch.randint(1, 3, (B,), device="cpu")
            lengths[-1] = T - step % 2
            out = model(batch()[0], lengths.sort(descending=True).values if sort else lengths)
            job.see(out=out)
            job.learn(out.float().square().mean())


def averaged(out, _):
    return pad_packed_sequence(out, batch_first=True)[0].mean(1)


on_sequences("last_state", lambda out, state: state[-1])
on_sequences("averaged_with_the_padding", averaged)
on_sequences("sorted_already", averaged, sort=True)
on_sequences("left_in_sorted_order", lambda out, state: state[-1][out.sorted_indices])
on_sequences("returns_its_tokens", lambda out, state: out.data)


@kind
def returns_sums_over_the_batch(job):
    def forward(m, x, y):
        out = m.body(x)
        hits, penalty = (out.argmax(-1) == y).sum(), -0.5 * torch.sum(1 - out.square())
        return F.cross_entropy(out.mT, y) + penalty / (y > 0).sum().clamp(min=1), hits

    model = Net(forward)
    for _ in job.steps(model):
        loss, hits = model(*batch())
        job.see(hits=hits)
        job.learn(loss)


@kind
def its_own_loss_is_read_only_later(job):
    model = Net(lambda m, x: ((out := m.body(x)), out.square().mean()))
    for step in job.steps(model, count=5):
        x, y = batch()
        out, own = model(x)
        loss = F.cross_entropy(out.mT, y)
        job.learn(loss + own if step == 3 else loss)
        job.see(own=own)


class Labelled(torch.Tensor):
    pass


@kind
def returns_a_subclass_with_attributes(job):
    def forward(m, x):
        out = m.body(x * x.scale)
        result = out.softmax(-1)
        result.scores, result.unit = out, "metres"
        return result

    model = Net(forward)
    for step in job.steps(model):
        x, y = batch()
        x = x.as_subclass(Labelled)
        x.scale = 1.0 + step
        out = model(x)
        assert type(out) is type(out.scores) is Labelled and out.unit == "metres"
        job.learn(F.cross_entropy(out.scores.mT, y) + out.square().mean())


@kind
def fills_the_dictionary_that_it_is_given(job):
    def forward(m, features):
        features["out"] = m.body(features["x"])
        return features

    model = Net(forward)
    for _ in job.steps(model):
        x, y = batch()
        features = {"x": x}
        assert model(features) is features and features["x"] is x
        job.learn(F.cross_entropy(features["out"].mT, y))


@kind
def single_samples_through_einsum_and_attention(job):
    def forward(m, x):
        h = m.attend(m.body(x))
        return (
            torch.einsum("bts,bsc->btc", torch.einsum("btc,bsc->bts", h, h).softmax(-1), h) @ m.mix
        )

    attend = nn.TransformerEncoderLayer(C, 1, 8, dropout=0.0, batch_first=True)
    model = Net(forward, attend=attend, mix=nn.Parameter(torch.randn(C, C)))
    for _ in job.steps(model):
        x, y = (tensor[:8] for tensor in batch())  # as 7 and 1
        job.learn(F.cross_entropy(model(x).mT, y))
