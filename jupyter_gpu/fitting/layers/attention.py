"""Fused attention with dropout. Each sample draws from a seed of its own, whatever its chunk."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from jupyter_gpu.fitting.layers import by_sample
from jupyter_gpu.fitting.layers.by_sample import KERNELS, SHARED, Kernel, Layer
from jupyter_gpu.fitting.utils import internals


def attention_with_dropout(
    is_by_sample: Callable[[], bool],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> Tensor | None:
    """None where the kernel would not be a fused one with dropout, or is to draw by itself."""
    inputs = [query, key, value] if attn_mask is None else [query, key, value, attn_mask]
    if not (dropout_p and query.is_cuda and by_sample.are_plain(inputs) and query.dim() == 4):
        return None
    if key.shape[0] != query.shape[0] or value.shape[0] != query.shape[0]:
        return None
    inputs = by_sample.autocast(inputs, torch.get_autocast_dtype("cuda"))
    options |= {"dropout_p": float(dropout_p), "is_causal": bool(is_causal)}
    if options.get("scale") is not None:
        options["scale"] = float(options["scale"])  # it may be NumPy's
    backend = internals.attention_backend(*inputs, **options)
    if backend <= SDPBackend.MATH.value or not is_by_sample():
        return None

    batch, heads, length, _ = query.shape
    each = 4 * heads * (length * key.shape[2] + 32)  # more than any kernel takes from the generator
    generator = torch.cuda.default_generators[query.device.index]
    start = generator.get_offset()
    generator.set_offset(start + batch * each)
    seed = generator.initial_seed()
    # The seed is an operand, and in two halves since it may not fit in an int64.
    places = [[seed >> 32, seed & 0xFFFFFFFF, start + sample * each] for sample in range(batch)]
    dims = [0 if x.dim() == 4 and len(x) == batch else SHARED for x in inputs]
    size = query.numel() * inputs[0].itemsize
    layer = Layer("attention", (backend, options, dims), [0, *dims], [0], 1, size, 5 * size)
    return layer(torch.tensor(places, device="cpu"), *inputs)[0]


def _run(
    inputs: list[Tensor], backend: int, options: dict[str, Any], dims: list[int]
) -> list[Tensor]:
    places, *inputs = inputs
    generator = torch.cuda.default_generators[inputs[0].device.index]
    state, results = generator.get_state(), []
    # Unlike slices, the parts of a `split` have one backward for all of them.
    parts = [
        x.split(1) if dim == 0 else [x] * len(places) for x, dim in zip(inputs, dims, strict=True)
    ]
    try:
        with sdpa_kernel(SDPBackend(backend)):
            for (high, low, offset), *own in zip(places.tolist(), *parts, strict=True):
                generator.manual_seed(high << 32 | low)
                generator.set_offset(offset)
                results.append(torch.ops.aten.scaled_dot_product_attention(*own, **options))
    finally:
        generator.set_state(state)
    return [torch.cat([result.transpose(1, 2) for result in results]).transpose(1, 2)]


def _shapes(inputs: list[Tensor], *_: Any) -> list[Tensor]:
    query, value = inputs[1], inputs[3]
    batch, heads, length = query.shape[:3]
    return [query.new_empty(batch, length, heads, value.shape[-1]).transpose(1, 2)]


KERNELS["attention"] = Kernel(_run, _shapes)
