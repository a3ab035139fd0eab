"""LSTMs, GRUs and plain RNNs, a few sequences at a time."""

from __future__ import annotations

import warnings
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from jupyter_gpu.fitting.layers import by_sample
from jupyter_gpu.fitting.layers.by_sample import KERNELS, SHARED, Kernel, Layer
from jupyter_gpu.fitting.utils import internals

RNNS = "lstm", "gru", "rnn_tanh", "rnn_relu"
_BY_CUDNNS_MODE = "rnn_relu", "rnn_tanh", "lstm", "gru"


class Recurrent:
    """One call of `torch.lstm` or its like."""

    def __init__(self, name: str, x: Tensor, *rest: Any) -> None:
        self._name = name
        self._batch_sizes: Tensor | None = None
        self._batch_first = False
        if isinstance(rest[2], bool):
            *rest_of_both, self._batch_first = rest
        else:
            self._batch_sizes, *rest_of_both = rest
        state, weights, self._biased, self._layers, rate, training, self._both = rest_of_both
        self._x = x
        self._states: list[Tensor] = list(state) if name == "lstm" else [state]
        self._weights: list[Tensor] = list(weights)
        self.dropout = rate if training and self._layers > 1 else 0
        self.samples = self._states[0].shape[1]

    def run(self) -> tuple[Tensor, ...] | None:
        inputs = [self._x, *self._states, *self._weights]
        if not by_sample.are_plain(inputs) or torch.is_autocast_enabled("cpu"):
            return None
        x, *inputs = by_sample.autocast(inputs, torch.float16)  # as cuDNN's RNNs always are
        states, weights = inputs[: len(self._states)], inputs[len(self._states) :]
        if self._batch_sizes is None:
            return self._through_the_layers(x, [], states, weights)

        # A packed sequence has no dimension for the samples, so it is padded on the way.
        is_there = torch.arange(self.samples, device="cpu") < self._batch_sizes[:, None]
        places = is_there.flatten().nonzero()[:, 0].to(x.device)
        padded = x.new_zeros(is_there.numel(), x.shape[1]).index_copy(0, places, x)
        padded = padded.view(*is_there.shape, -1)
        result, *last = self._through_the_layers(padded, [is_there.sum(0)], states, weights)
        return result.flatten(0, 1).index_select(0, places), *last

    def _through_the_layers(
        self, x: Tensor, lengths: list[Tensor], states: list[Tensor], weights: list[Tensor]
    ) -> tuple[Tensor, ...]:
        """The state of cuDNN's own dropout cannot be saved, so that is drawn between the layers."""
        if not self.dropout:
            return self._layer(x, lengths, states, weights, self._layers)
        each, directions, lasts = len(weights) // self._layers, 1 + self._both, []
        for index in range(self._layers):
            x = F.dropout(x, self.dropout) if index else x
            own = [state.narrow(0, index * directions, directions) for state in states]
            x, *last = self._layer(x, lengths, own, weights[index * each :][:each], layers=1)
            lasts.append(last)
        return x, *(torch.cat(parts) for parts in zip(*lasts, strict=True))

    def _layer(
        self,
        x: Tensor,
        lengths: list[Tensor],
        states: list[Tensor],
        weights: list[Tensor],
        layers: int,
    ) -> tuple[Tensor, ...]:
        out_dims = [int(not self._batch_first)] + [1] * len(states)
        dims = out_dims + [0] * len(lengths) + [SHARED] * len(weights)
        flags = self._biased, layers, self._both, self._batch_first
        # The gates of one layer at all time steps. A backward has those of all, and gradients.
        gates = x.shape[0] * x.shape[1] * len(weights[0]) * (1 + self._both) * x.itemsize
        options = self._name, len(states), bool(lengths), *flags
        layer = Layer("rnn", options, dims, out_dims, 1, 2 * gates, (3 * layers + 1) * gates)
        return layer(x, *states, *lengths, *weights)


def cudnn_rnn_backward(*args: Any) -> Any:
    """In place of that operator, where a forward has run for real and the rest is recorded."""
    x, weights, each, _, hx, cx, _, *seeds = args[:10]
    mode, _, projected, layers, batch_first, rate, training, both, batch_sizes = args[10:19]
    if rate and training and layers > 1:  # only cuDNN knows what it has drawn
        return NotImplemented
    name, is_biased = _BY_CUDNNS_MODE[mode], each - bool(projected) == 4
    with internals.with_autograd():
        x, hx, *weights = [tensor.detach().requires_grad_() for tensor in (x, hx, *weights)]
        cx = cx if cx is None else cx.detach().requires_grad_()
        rest = (hx, cx) if name == "lstm" else hx, weights, is_biased, layers, 0.0, True, both
        if batch_sizes:
            call = Recurrent(name, x, torch.tensor(batch_sizes, device="cpu"), *rest)
        else:
            call = Recurrent(name, x, *rest, batch_first)
        if (results := call.run()) is None:
            return NotImplemented
        used = [pair for pair in zip(results, seeds, strict=False) if pair[1] is not None]
        leaves = [x, hx, *weights] + [cx] * (cx is not None)
        found = torch.autograd.grad([pair[0] for pair in used], leaves, [pair[1] for pair in used])
    return found[0], found[1], None if cx is None else found[-1], list(found[2:][: len(weights)])


def _run(
    inputs: list[Tensor],
    name: str,
    count: int,
    is_packed: bool,
    biased: bool,
    layers: int,
    both: bool,
    batch_first: bool,
) -> list[Tensor]:
    x, weights = inputs[0], inputs[1 + count + is_packed :]
    states = [state.contiguous() for state in inputs[1 : 1 + count]]  # which cuDNN demands
    state = states if name == "lstm" else states[0]
    rest = state, weights, biased, layers, 0.0, any(each.requires_grad for each in inputs), both
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "RNN module weights are not part")  # they are our casts
        if not is_packed:
            return list(getattr(torch, name)(x, *rest, batch_first))
        packed = pack_padded_sequence(x, inputs[1 + count])
        data, *last = getattr(torch, name)(packed.data, packed.batch_sizes, *rest)
    result = PackedSequence(data, packed.batch_sizes)
    return [pad_packed_sequence(result, total_length=len(x))[0], *last]


def _shapes(inputs: list[Tensor], _: str, count: int, *flags: Any) -> list[Tensor]:
    both, batch_first = flags[-2:]
    x, states = inputs[0], inputs[1 : 1 + count]
    steps = x.transpose(0, 1) if batch_first else x
    out = x.new_empty(*steps.shape[:2], states[0].shape[-1] * (1 + both))
    return [out.transpose(0, 1) if batch_first else out, *(s.new_empty(s.shape) for s in states)]


KERNELS["rnn"] = Kernel(_run, _shapes)
