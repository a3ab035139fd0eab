"""Tells the pager which tensors are weights, and which of those belong to the models in use."""

from __future__ import annotations

import weakref
from collections.abc import Iterable

from torch import Tensor, nn

from jupyter_gpu.fitting.paging.mode import PagingMode
from jupyter_gpu.fitting.paging.store import Page
from jupyter_gpu.fitting.utils import heap, internals


class Models:
    """Its callers hold the pager's lock, with all modes off."""

    def __init__(self, mode: PagingMode) -> None:
        self._mode = mode
        self._in_use: weakref.WeakSet[nn.Module] = weakref.WeakSet()

    def take(self, module: nn.Module, tensors: Iterable[Tensor] | None = None) -> list[Page]:
        """Its own parameters and buffers, or those given. Returns the pages that may be moved."""
        mode = self._mode
        tensors = heap.arrays(_own(module) if tensors is None else tensors)
        pages = [page for x in tensors if x.is_cuda and (page := mode.books.page_of(x))]
        if isinstance(module, nn.RNNBase):  # cuDNN looks at their addresses past the mode
            for page in pages:
                mode.store.fix(page)
                mode.retries.insist_on(page)
        return list(filter(mode.weights.take, pages))

    def use(self, model: nn.Module) -> None:
        """All of its weights are in use from now on, also those that it has not come to yet."""
        if model not in self._in_use:
            self._in_use.add(model)
            self._mode.weights.use([page for each in model.modules() for page in self.take(each)])

    def step_ended(self) -> None:
        if self._mode.weights.retire_unused():
            self._in_use.clear()


def _own(module: nn.Module) -> list[Tensor | None]:
    """It may be half made."""
    return [x for key in internals.TENSOR_KEYS for x in vars(module).get(key, {}).values()]
