"""What the engine cannot learn about a library by watching it. Each library has one file.

An adapter is imported once its library has been, and never imports that first. It may have:

    WHOLE        functions that a trace is to take as one operator, whatever runs inside them
    modules      all that a model is made of, itself first
    state        the weights of a model that are really its buffers
    statistics   those among them that are running statistics
    context      what a call's caller has set outside the model, for the runs that come later
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from jupyter_gpu.fitting.adapters.finders import finder_above
from jupyter_gpu.fitting.adapters.whole import PYTORCH, Whole

__all__ = [
    "Whole",
    "context_of",
    "finder_above",
    "loaded",
    "modules_of",
    "state_of",
    "statistics_of",
    "whole_functions",
]

# The module that each adapter needs.
_NEEDS = {
    "keras": "keras.src.backend.torch.trainer",
    "transformers": "transformers.generation.utils",
    "trl": "trl.kernels.chunked_logprob",
}


def loaded(name: str) -> ModuleType | None:
    library = sys.modules.get(_NEEDS[name])
    if library is None or getattr(library.__spec__, "_initializing", False):
        return None
    return importlib.import_module(f"{__name__}.{name}")


def whole_functions() -> list[Whole]:
    found = [whole for name in _NEEDS for whole in getattr(loaded(name), "WHOLE", ())]
    return PYTORCH + found


def _owner(model: nn.Module) -> Any:
    return adapter if (adapter := loaded("keras")) and adapter.owns(model) else None


def modules_of(model: nn.Module) -> list[nn.Module]:
    return adapter.modules(model) if (adapter := _owner(model)) else list(model.modules())


def state_of(model: nn.Module) -> list[Tensor] | None:
    """None unless the model is one of an adapter's, which draws from that state alone."""
    return adapter.state(model) if (adapter := _owner(model)) else None


def statistics_of(model: nn.Module) -> list[Tensor]:
    return adapter.statistics(model) if (adapter := _owner(model)) else []


def context_of(model: nn.Module) -> Callable[[], AbstractContextManager[Any]]:
    """At the start of a call. The result is entered around each micro-batch and rehearsal."""
    return adapter.context() if (adapter := _owner(model)) else nullcontext
