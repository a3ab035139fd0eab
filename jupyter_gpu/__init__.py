"""See what your GPU is doing in a notebook, and train through out-of-memory errors."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from jupyter_gpu.fitting import keeps_samples_apart as keeps_samples_apart
    from jupyter_gpu.script import fitbatch as fitbatch

__all__ = [
    "fitbatch",
    "history",
    "keeps_samples_apart",
    "load_ipython_extension",
    "unload_ipython_extension",
]

# Imported on first use, since they bring in torch and pandas.
_LAZY = {
    "fitbatch": "jupyter_gpu.script",
    "history": "jupyter_gpu.magics.records",
    "keeps_samples_apart": "jupyter_gpu.fitting",
}


def load_ipython_extension(shell: InteractiveShell) -> None:
    """Called by `%load_ext jupyter_gpu`."""
    from jupyter_gpu import magics

    magics.load(shell)


def unload_ipython_extension(shell: InteractiveShell) -> None:
    """Called by `%unload_ext jupyter_gpu`. Leaves no thread, hook or patch behind."""
    from jupyter_gpu import magics

    magics.unload(shell)


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(import_module(_LAZY[name]), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_LAZY})
