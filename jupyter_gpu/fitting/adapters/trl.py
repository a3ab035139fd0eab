"""TRL scores tokens with a Function of its own, in tiles and on CUDA with Triton's kernels."""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor

from jupyter_gpu.fitting.adapters.whole import Described, Whole

_kernels = sys.modules["trl.kernels.chunked_logprob"]


def _log_probs(hidden: Tensor, weight: Tensor, bias: Any, targets: Tensor, *rest: Any) -> Described:
    """Its other tensors, the ids of a support or of tokens to score, have a row per token too."""
    ids = [x for x in rest if isinstance(x, Tensor)]
    options = [x for x in rest if not isinstance(x, Tensor)]
    given = {"rows": [hidden, targets, *ids], "shared": [weight, bias], "options": options}
    return "by_rows", given | {"rank": 1}


WHOLE = [Whole(_kernels.ChunkedLogProbFunction, "apply", _log_probs)]
