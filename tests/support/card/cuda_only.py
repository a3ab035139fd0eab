"""Operators that only CUDA dispatches to, computed with ordinary ones behind the real schema."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import torch
from torch import Tensor

_library = torch.library.Library("aten", "IMPL")
aten = torch.ops.aten


def _on_host(tensor: Tensor | None) -> Tensor | None:
    """The card's memory is host memory, so this neither copies nor counts as a wait."""
    if tensor is None or not tensor.is_cuda:
        return tensor
    storage = torch._C.TensorBase.untyped_storage(tensor)  # a kernel passes no patch in Python
    shared = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), torch.device("cpu"), storage.nbytes()
    )
    view = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return view.set_(shared, tensor.storage_offset(), tensor.shape, tensor.stride())


def _apart(function: Callable[..., Any], *args: Any) -> Any:
    """On a new thread, which has none of the caller's modes, hooks or autocast."""

    threads = torch.get_num_threads()

    def run() -> Any:
        torch.set_num_threads(threads)  # which MKL keeps for each thread
        with torch._C._DisableTorchDispatch():  # the pager gives its mode to every thread
            return function(*args)

    with ThreadPoolExecutor(1) as pool:
        return pool.submit(run).result()


def _on_card(tensor: Tensor, like: Tensor) -> Tensor:
    made = torch.empty(tensor.shape, dtype=like.dtype, device=like.device)
    _on_host(made).copy_(tensor.detach())
    return made


def _gradients(function: Callable[..., Any], inputs: list[Any], seeds: list[Any]) -> list[Any]:
    def compute() -> list[Any]:
        leaves = [x if x is None else _on_host(x).clone().requires_grad_() for x in inputs]
        pairs = [
            (y, _on_host(s))
            for y, s in zip(function(*leaves), seeds, strict=False)
            if s is not None
        ]
        torch.autograd.backward(*zip(*pairs, strict=True))
        return [
            x if x is None else torch.zeros_like(x) if x.grad is None else x.grad for x in leaves
        ]

    return [
        g if g is None else _on_card(g, x) for g, x in zip(_apart(compute), inputs, strict=True)
    ]


def _draw(device: torch.device, count: int) -> tuple[int, int]:
    generator = torch.cuda.default_generators[device.index]
    offset = generator.get_offset()
    generator.set_offset(offset + math.ceil(count / 4) * 4)
    return generator.initial_seed() % 2**63, offset


def _stretch(is_flash: bool, q: Tensor, k: Tensor) -> int:
    """The generator's offsets that one sample takes, as measured on an H100."""
    return q.shape[1] * (32 if is_flash else q.shape[2] * k.shape[2])


def _dropped(x: Tensor, rate: float, *key: int) -> Tensor:
    if not rate:
        return x
    return x * torch.from_numpy(np.random.default_rng(key).random(x.shape) >= rate) / (1 - rate)


def _attend(rate, causal, scale, key, q, k, v, bias=None):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q.float() @ k.float().mT * (scale or 1 / math.sqrt(q.shape[-1]))
    scores = scores if bias is None else scores + bias
    if causal:
        scores = scores.masked_fill(scores.new_ones(scores.shape[-2:]).triu(1).bool(), -math.inf)
    seed, offset, each = key
    weights = aten._safe_softmax(scores, -1)
    if rate:
        rows = enumerate(weights)
        weights = torch.stack([_dropped(x, rate, seed, offset + i * each) for i, x in rows])
    return [(weights @ v.float()).to(q.dtype)]


def _attention(q, k, v, bias, rate, causal, scale, is_flash=False):
    each = _stretch(is_flash, q, k)
    key = _draw(q.device, len(q) * each) if rate else (0, 0)
    (out,) = _apart(_attend, rate, causal, scale, (*key, each), *map(_on_host, (q, k, v, bias)))
    out = _on_card(out.transpose(1, 2), q).transpose(1, 2)
    return out, q.new_zeros(q.shape[:3], dtype=torch.float32), key


def efficient(q, k, v, bias, keep, rate=0.0, causal=False, *, scale=None):
    out, sums, key = _attention(q, k, v, bias, rate, causal, scale)
    return out, sums, *(torch.tensor(part, device="cpu") for part in key)


def efficient_backward(
    seed, q, k, v, bias, out, sums, a, b, rate, mask, causal=False, *, scale=None
):
    attend = functools.partial(
        _attend, rate, causal, scale, (int(a), int(b), _stretch(False, q, k))
    )
    return tuple(
        g if m else None
        for g, m in zip(_gradients(attend, [q, k, v, bias], [seed]), mask, strict=True)
    )


def flash(q, k, v, rate=0.0, causal=False, debug=False, *, scale=None):
    out, sums, key = _attention(q, k, v, None, rate, causal, scale, is_flash=True)
    state = _on_card(torch.tensor(key, device="cpu"), q.new_empty(0, dtype=torch.uint64))
    return out, sums, None, None, q.shape[2], k.shape[2], state, state.new_empty(()), q.new_empty(0)


def flash_backward(
    seed, q, k, v, out, sums, _a, _b, _c, _d, rate, causal, state, _e, *, scale=None
):
    key = *_on_host(state).tolist(), _stretch(True, q, k)
    attend = functools.partial(_attend, rate, causal, scale, key)
    return tuple(_gradients(attend, [q, k, v], [seed]))


def cudnn(q, k, v, bias, keep, rate=0.0, causal=False, debug=False, *, scale=None):
    assert not rate, "cuDNN's draws are not imitated"
    out, sums, _ = _attention(q, k, v, bias, rate, causal, scale)
    state = (q.new_zeros((), dtype=torch.int64) for _ in range(2))
    return out, sums[..., None], None, None, q.shape[2], k.shape[2], *state, None


def cudnn_backward(seed, q, k, v, out, sums, _a, _b, bias, *rest, scale=None):
    attend = functools.partial(_attend, *rest[-2:], scale, (0, 0, 0))
    return tuple(_gradients(attend, [q, k, v, bias], [seed]))[:3]


def batch_norm(x, weight, bias, mean, variance, training, momentum, eps):
    found = torch.native_batch_norm(x, weight, bias, mean, variance, training, momentum, eps)
    return *found, x.new_empty(0, dtype=torch.uint8)


def batch_norm_backward(x, seed, weight, mean, variance, saved_mean, saved_scale, eps, reserve):
    statistics = mean, variance, saved_mean, saved_scale
    return aten.native_batch_norm_backward(seed, x, weight, *statistics, True, eps, [True] * 3)


def _rms(shape, eps, x, weight):
    axes = list(range(-len(shape), 0))
    wide = x if x.dtype == torch.float64 else x.float()
    scale = (wide.square().mean(axes, keepdim=True) + (eps or torch.finfo(wide.dtype).eps)).rsqrt()
    return (wide * scale * (1 if weight is None else weight)).to(x.dtype), scale


def rms_norm(x, shape, weight, eps):
    out, scale = _apart(_rms, shape, eps, _on_host(x), _on_host(weight))
    return _on_card(out, x), _on_card(scale, x.new_empty(0, dtype=scale.dtype))


def rms_norm_backward(seed, x, shape, scale, weight, mask):
    axes, unit = list(range(-len(shape), 0)), x * scale
    pushed = seed if weight is None else seed * weight
    for_x = (pushed - unit * (pushed * unit).mean(axes, keepdim=True)) * scale
    for_weight = (seed * unit).reshape(-1, *shape).sum(0).to(weight.dtype) if mask[1] else None
    return for_x.to(x.dtype), for_weight


class _RnnDropout:
    """cuDNN keeps a random state of its own, and seeds it anew only once the generator was set."""

    def __init__(self) -> None:
        self.is_due_a_seed: Callable[[int], bool]
        self._states: dict[int, Tensor] = {}

    def state(self, device: torch.device) -> Tensor:
        """As in torch's RNN.cpp, a dispatch mode sees the seed being drawn and read."""
        if self.is_due_a_seed(device.index) or device.index not in self._states:
            generator = torch.cuda.default_generators[device.index]
            seed = aten.empty((), dtype=torch.int64, device=device)
            seed = aten._local_scalar_dense(aten.random_(seed, generator=generator))
            options = {"dtype": torch.uint8, "layout": torch.strided, "device": device}
            self._states[device.index] = aten._cudnn_init_dropout_state(0.5, True, seed, **options)
        return self._states[device.index]


def rnn_dropout_state(rate, train, seed, *, dtype, layout=None, device=None, pin_memory=False):
    state = torch.empty(8, dtype=dtype, device=device)
    _on_host(state).view(torch.int64).fill_(seed % 2**62)
    return state


rnn_dropout = _RnnDropout()


def _recur(mode, per_layer, layers, batch_first, rate, both, sizes, key, x, h, c, *weights):
    cell = (torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru)[mode]
    ways, states, lengths = 1 + both, [], [torch.tensor(sizes, device="cpu")]
    for layer in range(layers):
        x = _dropped(x, rate * bool(layer), key, layer)
        state = [s[layer * ways : (layer + 1) * ways] for s in (h, c) if s is not None]
        own = weights[layer * ways * per_layer : (layer + 1) * ways * per_layer]
        rest = state if mode == 2 else state[0], own, per_layer >= 4, 1, 0.0, True, both
        x, *after = cell(x, *lengths, *rest) if sizes else cell(x, *rest, batch_first)
        states.append(after)
    return x, *(torch.cat(kind) for kind in zip(*states, strict=True))


def rnn(
    x,
    weights,
    per_layer,
    flat,
    h,
    c,
    mode,
    width,
    projected,
    layers,
    batch_first,
    rate,
    train,
    both,
    sizes,
    state,
):
    key = int(_on_host(state).view(torch.int64).add_(1)) if rate and train else 0
    options = mode, per_layer, layers, batch_first, rate * train, both, sizes, key
    found = _apart(
        lambda: _recur(*options, *(t if t is None else _on_host(t) for t in (x, h, c, *weights)))
    )
    out, last_h, *last_c = (_on_card(t, x) for t in found)
    reserve = x.new_empty(8 + train * 4 * layers * out.nbytes, dtype=torch.uint8)  # the gates
    _on_host(reserve)[:8] = torch.tensor([key], device="cpu").view(torch.uint8)
    return out, last_h, last_c[0] if last_c else x.new_empty(0), reserve, x.new_empty(0)


def rnn_backward(x, weights, per_layer, flat, h, c, out, for_out, for_h, for_c, mode, width,
                 projected, layers, batch_first, rate, train, both, sizes, state, reserve,
                 mask):  # fmt: skip
    if not train:
        raise RuntimeError("cudnn RNN backward can only be called in training mode")
    key = int(_on_host(reserve)[:8].view(torch.int64))
    recur = functools.partial(_recur, mode, per_layer, layers, batch_first, rate, both, sizes, key)
    found = _gradients(recur, [x, h, c, *weights], [for_out, for_h, for_c])
    return *found[:3], found[3:]


def _through_cudnn(mode: int, packed: bool) -> Callable[..., Any]:
    """What torch does before `_cudnn_rnn`, less its calls of cuDNN itself."""

    def call(x: Tensor, *args: Any) -> tuple[Tensor, ...]:
        sizes, args = (args[0].tolist(), (*args[1:], False)) if packed else ([], args)
        state, weights, _biased, layers, rate, train, both, batch_first = args
        h, c = state if mode == 2 else (state, None)
        if torch.is_autocast_enabled("cuda"):
            x, h, c, *weights = (t if t is None else t.half() for t in (x, h, c, *weights))
        per_layer = len(weights) // (layers * (1 + both))
        with torch._C.DisableTorchFunction(), torch.autocast("cuda", enabled=False):
            state = rnn_dropout.state(x.device) if rate and train else None
            options = mode, h.shape[-1], 0, layers, batch_first, rate, train, both, sizes, state
            # The flat weights are a new tensor on the first weight's storage.
            flat = torch.empty(0, dtype=weights[0].dtype, device=x.device)
            flat.set_(torch._C.TensorBase.untyped_storage(weights[0]))
            return aten._cudnn_rnn(x, weights, per_layer, flat, h, c, *options)[: 2 + (mode == 2)]

    return call


def _through_cell(name: str) -> Callable[..., Any]:
    """A cell's two products are done by then. This is the rest, for autograd to see through."""

    def lstm(from_input, from_hidden, c, input_bias=None, hidden_bias=None):
        gates = _biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)
        entering, forgetting, new, leaving = gates.chunk(4, 1)
        c = forgetting.sigmoid() * c + entering.sigmoid() * new.tanh()
        return leaving.sigmoid() * c.tanh(), c, gates.detach()

    def gru(from_input, from_hidden, h, input_bias=None, hidden_bias=None):
        ours = _biased(from_input, input_bias).chunk(3, 1)
        theirs = _biased(from_hidden, hidden_bias).chunk(3, 1)
        reset, update = ((ours[i] + theirs[i]).sigmoid() for i in (0, 1))
        new = (ours[2] + reset * theirs[2]).tanh()
        return new + update * (h - new), new.detach()

    return {"lstm": lstm, "gru": gru}[name]


def _biased(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


def _widened(product: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """cuBLAS takes 16-bit factors and gives a 32-bit product."""

    def call(*args: Any, out: Tensor | None = None, **scales: Any) -> Tensor:
        *operands, dtype = args
        result = product(*(x.to(dtype) for x in operands), **scales)
        return result if out is None else out.resize_(result.shape).copy_(result)

    return call


def histogram(x, bins=100, low=0, high=0):
    """Only CUDA's takes integers."""
    wide = torch.float64 if not x.is_floating_point() else x.dtype
    return _on_card(torch.histc(_on_host(x).to(wide), bins, low, high), x)


def _plainly(kernel: Callable[..., Any], counted: Callable[[], Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        with (
            counted(),
            torch._C.DisableTorchFunction(),
            torch.no_grad(),
            torch.autocast("cuda", enabled=False),
        ):
            generator = torch.cuda.default_generators[torch.cuda.current_device()]
            offset = 0 if torch.cuda.is_current_stream_capturing() else generator.get_offset()
            try:
                return kernel(*args, **kwargs)
            except torch.OutOfMemoryError:  # a real kernel allocates before it draws
                generator.set_offset(offset)
                raise

    return call


def register(counted: Callable[[], Any]) -> None:
    for name, kernel in {
        "_scaled_dot_product_efficient_attention": efficient,
        "_scaled_dot_product_efficient_attention_backward": efficient_backward,
        "_scaled_dot_product_flash_attention": flash,
        "_scaled_dot_product_flash_attention_backward": flash_backward,
        "_scaled_dot_product_cudnn_attention": cudnn,
        "_scaled_dot_product_cudnn_attention_backward": cudnn_backward,
        "cudnn_batch_norm": batch_norm,
        "cudnn_batch_norm_backward": batch_norm_backward,
        "_fused_rms_norm": rms_norm,
        "_fused_rms_norm_backward": rms_norm_backward,
        **{
            f"{name}.{form}": _widened(getattr(torch, name))
            for name in ("mm", "addmm", "bmm", "baddbmm")
            for form in ("dtype", "dtype_out")
        },
        "histc": histogram,
        "_cudnn_init_dropout_state": rnn_dropout_state,
        "_cudnn_rnn": rnn,
        "_cudnn_rnn_backward": rnn_backward,
        "_cudnn_rnn_flatten_weight": lambda weights, *_: weights[0].new_empty(0),
    }.items():
        _library.impl(name, _plainly(kernel, counted), "CUDA")
    for mode, name in enumerate(("rnn_relu", "rnn_tanh", "lstm", "gru")):
        for key in ("AutogradCUDA", "CUDA"):
            _library.impl(f"{name}.input", _through_cudnn(mode, packed=False), key)
            _library.impl(f"{name}.data", _through_cudnn(mode, packed=True), key)
    for name in ("lstm", "gru"):
        for key in ("AutogradCUDA", "CUDA"):
            _library.impl(f"_thnn_fused_{name}_cell", _through_cell(name), key)
