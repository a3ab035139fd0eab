"""Finds the process's tensors and optimizers, whoever holds them."""

from __future__ import annotations

import gc
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from jupyter_gpu.fitting.utils import graph, host, internals


def arrays(objects: Iterable[Any] | None = None) -> list[Tensor]:
    """The tensors that have a storage, among these objects or else among all."""
    objects = gc.get_objects() if objects is None else objects
    # By the type, since `isinstance` would ask proxies and lazy modules for their class.
    with internals.no_torch_function():
        return [x for x in objects if issubclass(type(x), Tensor) and _has_a_storage(x)]


def tensors_with_a_graph() -> list[Tensor]:
    with internals.no_torch_function():
        return [x for x in gc.get_objects() if issubclass(type(x), Tensor) and graph.node_of(x)]


def _has_a_storage(tensor: Tensor) -> bool:
    if torch.nn.parameter.is_lazy(tensor) or not host.is_array(tensor):
        return False
    try:
        internals.storage_of(tensor)
    except RuntimeError:  # an old output of a CUDA graph, or a wrapper of `vmap`'s
        return False
    return True


def optimizers(objects: Iterable[Any] | None = None) -> list[Optimizer]:
    """Without those that only wrap another, and have no state of their own."""
    objects = gc.get_objects() if objects is None else objects
    return [x for x in objects if issubclass(type(x), Optimizer) and "state" in vars(x)]


@contextmanager
def no_collections() -> Iterator[None]:
    """For work that makes many objects and no garbage, as planning does."""
    was_on = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_on:
            gc.enable()
