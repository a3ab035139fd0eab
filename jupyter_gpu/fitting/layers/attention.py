"""Fused attention with dropout, whose masks do not depend on how the samples are cut.

Flash and memory-efficient attention give each sample a stretch of the generator, one after the
other. So a chunk that starts at its own samples' offset draws the masks of the whole batch's call.
That is tried out once for each kernel. One that draws otherwise is called sample by sample.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from jupyter_gpu.fitting.layers import by_sample
from jupyter_gpu.fitting.layers.by_sample import KERNELS, SHARED, Kernel, Layer
from jupyter_gpu.fitting.utils import internals

_ATTEND = torch.ops.aten.scaled_dot_product_attention
_FLASH, _EFFICIENT = SDPBackend.FLASH_ATTENTION.value, SDPBackend.EFFICIENT_ATTENTION.value
_WARP = 32  # threads, each of which has an offset of its own in flash attention
_ALIGNMENT = 4  # of a generator's offset


class Attention:
    """One call of `scaled_dot_product_attention`."""

    def __init__(self, inputs: list[Tensor], options: dict[str, Any], backend: int) -> None:
        self._inputs, self._options, self._backend = inputs, options, backend
        self._is_replaced = False
        if backend not in (_FLASH, _EFFICIENT):  # cuDNN's, whose masks no offset gives again
            other = internals.attention_backend(*inputs, without_cudnn=True, **options)
            self._is_replaced = other in (_FLASH, _EFFICIENT)
            self._backend = other if self._is_replaced else backend

    def has_the_plain_masks(self) -> bool:
        """The first call for a kernel tries it out, so operators must run at once."""
        return self._is_in_order() and not self._is_replaced

    def _is_in_order(self) -> bool:
        return _draws_in_order(self._backend, self._inputs[0].device, self._inputs[0].dtype)

    @staticmethod
    def with_dropout(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Attention | None:
        """None where the kernel would not be a fused one with dropout."""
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
        return Attention(inputs, options, backend) if backend > SDPBackend.MATH.value else None

    def run(self) -> Tensor:
        query, key = self._inputs[:2]
        batch, heads, length, _ = query.shape
        is_in_order = self._is_in_order()
        if is_in_order:
            each = _offsets_of_a_sample(self._backend, query, key)
        else:  # more than any kernel takes
            each = _ALIGNMENT * heads * (length * key.shape[2] + _WARP)
        generator = torch.cuda.default_generators[query.device.index]
        start, seed = generator.get_offset(), generator.initial_seed()
        generator.set_offset(start + math.ceil(batch * each / _ALIGNMENT) * _ALIGNMENT)
        # The seed is an operand, and in two halves since it may not fit in an int64.
        places = [[seed >> 32, seed & 0xFFFFFFFF, start + sample * each] for sample in range(batch)]

        dims = [0 if x.dim() == 4 and len(x) == batch else SHARED for x in self._inputs]
        options = self._backend, self._options, dims, is_in_order
        granule = _ALIGNMENT // math.gcd(each, _ALIGNMENT)
        size = 3 * query.nbytes
        layer = Layer("attention", options, [0, *dims], [0], granule, backward_workspace=size)
        return layer(torch.tensor(places, device="cpu"), *self._inputs)[0]


def _offsets_of_a_sample(backend: int, query: Tensor, key: Tensor) -> int:
    _, heads, length, _ = query.shape
    return heads * (_WARP if backend == _FLASH else length * key.shape[2])


@contextmanager
def _drawing_aside(backend: int, device: torch.device) -> Iterator[torch.Generator]:
    generator = torch.cuda.default_generators[device.index]
    seed, offset = generator.initial_seed(), generator.get_offset()
    try:
        with internals.ATTENTION_FLAGS, sdpa_kernel(SDPBackend(backend)):
            yield generator
    finally:
        generator.manual_seed(seed).set_offset(offset)


@functools.cache
def _draws_in_order(backend: int, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a second sample by itself, at its offset, gets the mask that it has in the batch."""
    if backend not in (_FLASH, _EFFICIENT):
        return False
    with _drawing_aside(backend, device) as generator:
        x = torch.randn(2, 2, 8, 8, dtype=dtype, device=device)
        start, each = generator.get_offset(), _offsets_of_a_sample(backend, x, x)
        whole = _ATTEND(x, x, x, dropout_p=0.5)
        has_taken_its_share = generator.get_offset() == start + 2 * each
        generator.set_offset(start + each)
        second = _ATTEND(x[1:], x[1:], x[1:], dropout_p=0.5)
        return has_taken_its_share and torch.equal(whole[1:], second)


def _run(
    inputs: list[Tensor], backend: int, options: dict[str, Any], dims: list[int], is_in_order: bool
) -> list[Tensor]:
    places, *inputs = inputs
    calls: list[Any] = [(places[0].tolist(), *inputs)]
    if not is_in_order:
        # Unlike slices, the parts of a `split` have one backward for all of them.
        pairs = zip(inputs, dims, strict=True)
        parts = [x.split(1) if dim == 0 else [x] * len(places) for x, dim in pairs]
        calls = list(zip(places.tolist(), *parts, strict=True))
    results = []
    with _drawing_aside(backend, inputs[0].device) as generator:
        for (high, low, offset), *own in calls:
            generator.manual_seed(high << 32 | low).set_offset(offset)
            results.append(_ATTEND(*own, **options))
    if len(results) == 1:
        return results
    return [torch.cat([result.transpose(1, 2) for result in results]).transpose(1, 2)]


def _shapes(inputs: list[Tensor], backend: int, *_: Any) -> list[Tensor]:
    query, value = inputs[1], inputs[3]
    if backend == _FLASH:
        return [torch.empty_like(query)]
    batch, heads, length = query.shape[:3]
    return [query.new_empty(batch, length, heads, value.shape[-1]).transpose(1, 2)]


KERNELS["attention"] = Kernel(_run, _shapes)
