"""Records the way that a forward takes: the truth values that Python reads from tensors."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from jupyter_gpu.fitting import capture
from jupyter_gpu.fitting.capture import Line
from jupyter_gpu.fitting.utils import internals
from jupyter_gpu.patching import Patched, Undo

_COMPARING = ("equal", "allclose")
_READING = ("__bool__", "__int__", "__float__", "item", "tolist", "numpy", *_COMPARING)
_NUMBERS = (int, float, list, np.ndarray)

NODES = Line("the graph", 0, is_users=False)  # its size shows branches that read no truth value
Path = dict[Line, tuple[Hashable, ...]]
_paths: dict[int, Path] = {}  # by thread


def branches(path: Path) -> frozenset[tuple[Line, Hashable]]:
    return frozenset((line, branch) for line in path if line != NODES for branch in path[line])


def _noting(read: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(read)
    def noted(*args: Any, **kwargs: Any) -> Any:
        result = read(*args, **kwargs)
        path = _paths.get(threading.get_ident())
        of_a_mask = type(result) in _NUMBERS and args[0].dtype is torch.bool
        if path is not None and (type(result) is bool or of_a_mask) and (line := capture.reader()):
            values = np.asarray(result)
            path[line] = (*path.get(line, ()), (values.any(), values.all()))
        return result

    return noted


@functools.cache
def _patches(may_compile: bool) -> list[tuple[Any, str, Any, Any]]:
    """Each owner, name, own value and replacement. A function mode would slow every operator."""
    hide: Any = torch.compiler.disable if may_compile else lambda function: function
    places = [(Tensor, name) for name in _READING] + [(torch, name) for name in _COMPARING]
    return [(o, name, vars(o).get(name), hide(_noting(getattr(o, name)))) for o, name in places]


@contextmanager
def recorded(path: Path) -> Iterator[None]:
    patches, thread = _patches(internals.compiler_is_loaded()), threading.get_ident()
    free = [(owner, name, new) for owner, name, own, new in patches if vars(owner).get(name) is own]
    since = internals.next_sequence_number()
    with Undo(lambda: _paths.pop(thread, None)), Patched(free):
        _paths[thread] = path
        yield
    path[NODES] = (internals.next_sequence_number() - since,)
