"""The magics: arguments in, a call, a view out."""

from __future__ import annotations

from IPython.core.interactiveshell import InteractiveShell

from jupyter_gpu.magics import (
    cell,
    companion,
    fitbatch,
    gpu,
    hint,
    memory,
    records,
    replay,
    runs,
    scale,
    use,
    watch,
)
from jupyter_gpu.magics.extension import Extension

# Each feature is a module with `install(extension)`. `gpu` is last: its manual lists the others.
_FEATURES = (
    replay,
    companion,
    cell,
    fitbatch,
    watch,
    records,
    runs,
    memory,
    hint,
    scale,
    use,
    gpu,
)

_loaded: dict[InteractiveShell, Extension] = {}


def load(shell: InteractiveShell) -> None:
    unload(shell)
    extension = _loaded[shell] = Extension(shell)
    for feature in _FEATURES:
        feature.install(extension)


def unload(shell: InteractiveShell) -> None:
    if shell in _loaded:
        _loaded.pop(shell).cleanup.close()
