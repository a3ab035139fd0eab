"""What the engine cannot learn about a library by watching its operators.

An adapter is imported once its library has been, and never imports that first.
"""

from __future__ import annotations

import importlib
import sys
from types import ModuleType

from jupyter_gpu.fitting.adapters.finders import finder_above
from jupyter_gpu.fitting.adapters.row_wise import row_wise_in

__all__ = ["finder_above", "loaded", "row_wise_in"]

# The module that each adapter needs.
_NEEDS = {
    "transformers": "transformers.generation.utils",
    "pretrained": "transformers.modeling_utils",
}


def loaded(name: str) -> ModuleType | None:
    library = sys.modules.get(_NEEDS[name])
    if library is None or getattr(library.__spec__, "_initializing", False):
        return None
    return importlib.import_module(f"{__name__}.{name}")
