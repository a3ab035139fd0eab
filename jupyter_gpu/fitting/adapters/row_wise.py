"""Libraries' Functions and modules that keep samples apart, although no rule shows it."""

from __future__ import annotations

import sys
from collections.abc import Iterator

from torch import nn

# By module and name, the positions of the arguments that have the samples.
_FUNCTIONS = {
    ("liger_kernel.ops.rms_norm", "LigerRMSNormFunction"): (0,),
    ("liger_kernel.ops.layer_norm", "LigerLayerNormFunction"): (0,),
    ("liger_kernel.ops.swiglu", "LigerSiLUMulFunction"): (0, 1),
    ("liger_kernel.ops.geglu", "LigerGELUMulFunction"): (0, 1),
    ("liger_kernel.ops.rope", "LigerRopeFunction"): (0, 1, 2, 3),
}
_OF_EXPERTS = 0, 1, 2  # the tokens, their experts, and those experts' shares


def row_wise_in(model: nn.Module) -> Iterator[tuple[type, tuple[int, ...]]]:
    """Each class, with the positions of the samples among the arguments of a call."""
    for (home, name), positions in _FUNCTIONS.items():
        if function := getattr(sys.modules.get(home), name, None):
            yield function, positions
    for module in model.modules():
        # transformers' experts sort the tokens of the whole batch, and put them back in order.
        is_theirs = type(module).__module__.startswith("transformers.models.")
        if is_theirs and vars(module).get("_is_expert_parallel") is False:
            yield type(module), _OF_EXPERTS
