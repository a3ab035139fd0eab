"""The proof behind a split, for those who only want to know where a batch's samples lie."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import nullcontext

from torch import Tensor, nn

from jupyter_gpu.fitting import capture
from jupyter_gpu.fitting.batching import InDims
from jupyter_gpu.fitting.utils import self_test
from jupyter_gpu.fitting.utils.logs import log_fault
from jupyter_gpu.fitting.verify import Hollowing, prove


def share_kept_apart(
    module: nn.Module, inputs: Sequence[Tensor], dims: Sequence[int | None]
) -> float:
    """How much of `module(*inputs)` is proven not to mix the entries along those dimensions."""
    if self_test.of_forward():
        return 0
    try:
        anatomy = capture.anatomy_of(module)
        call = capture.Call(module, anatomy, "forward", module.forward, tuple(inputs), {})
        call.remember(learning=True)
        prove(call, Hollowing(nullcontext, lambda error: None), InDims(tuple(dims)))
    except Exception as refusal:
        log_fault("Not proven", refusal)
        return min(getattr(refusal, "progress", 0), 0.99)
    finally:
        capture.forget_anatomies()
    return 1
