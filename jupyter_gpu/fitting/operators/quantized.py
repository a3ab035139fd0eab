"""Rules for bitsandbytes' operators on weights of 4 bits, as in QLoRA."""

from __future__ import annotations

from collections.abc import Iterator

from jupyter_gpu.fitting.operators.table import Axis, Use, axis_of, rank_of, rule


@rule("bitsandbytes::gemm_4bit bitsandbytes::gemv_4bit")
def _product(use: Use) -> Iterator[Axis]:
    return (axis_of(use, dim, A=dim) for dim in range(rank_of(use, "A") - 1))


@rule("bitsandbytes::dequantize_4bit bitsandbytes::dequantize_blockwise")
def _dequantized(use: Use) -> Iterator[Axis]:
    """It has no axis. The rule only tells that it is pure, so that it can be put off."""
    return iter(())
