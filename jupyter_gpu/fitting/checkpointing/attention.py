"""Attention over a long sequence, in tiles of queries, where PyTorch has no fused kernel for it.

Its plain kernel holds a score for each pair of tokens, several times over. It is what runs in
float64, and on older cards such as a T4 for bfloat16 or grouped queries.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from jupyter_gpu.fitting.utils import host, internals
from jupyter_gpu.patching import Replaced

_COPIES = 4  # of a tile's scores, in its backward


def attention_in_tiles(budget: int | None) -> Replaced:
    """Within it, the scores of this thread's attention take no more than those bytes, if any."""
    thread, real = threading.get_ident(), F.scaled_dot_product_attention
    real = getattr(real, "untiled", real)

    @functools.wraps(real)
    def attention(
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        given = query, key, value, attn_mask, dropout_p, is_causal
        is_usual = all(host.is_dense(x) and x.dim() == 4 for x in given[:3]) and not dropout_p
        if (
            not is_usual
            or budget is None
            or threading.get_ident() != thread
            or internals.in_transform()
        ):
            return real(*given, **options)
        row = query.shape[:2].numel() * key.shape[2] * max(query.element_size(), 4) * _COPIES
        size = max(1, budget // max(row, 1))
        has_both = is_causal and attn_mask is not None  # which is the real one's to judge
        if size >= query.shape[2] or has_both or internals.has_fused_attention(*given, **options):
            return real(*given, **options)
        tile = functools.partial(_tile, real, is_causal=is_causal, **options)
        parts = [
            checkpoint(
                tile,
                part,
                key,
                value,
                attn_mask,
                index * size,
                use_reentrant=False,
                preserve_rng_state=False,
            )
            for index, part in enumerate(query.split(size, 2))
        ]
        return torch.cat(parts, 2)

    vars(attention)["untiled"] = real
    return Replaced([(vars(F), "scaled_dot_product_attention", attention)])


def _tile(
    attention: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    start: int,
    is_causal: bool,
    **options: Any,
) -> Tensor:
    count = query.shape[2]
    if is_causal:
        mask = query.new_ones(count, key.shape[2], dtype=torch.bool).tril(start)
    elif mask is not None and mask.dim() > 1 and mask.shape[-2] > 1:
        mask = mask.narrow(-2, start, count)
    return attention(query, key, value, mask, **options)
