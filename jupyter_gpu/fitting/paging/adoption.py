"""Makes pages of the tensors that were there before the mode came on, at the first OOM.

Callers hold the pager's lock.
"""

from __future__ import annotations

import gc
import weakref

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from jupyter_gpu.fitting.paging.books import Books
from jupyter_gpu.fitting.paging.models import Models
from jupyter_gpu.fitting.paging.optimizers import state_of, weights_of
from jupyter_gpu.fitting.paging.store import Tier
from jupyter_gpu.fitting.utils import graph, heap, host, internals


def adopt_older(books: Books, models: Models, optimizers: weakref.WeakSet[Optimizer]) -> None:
    """In the order in which they should leave. It adds those that it finds to `optimizers`."""
    objects = gc.get_objects()
    tensors = [x for x in heap.arrays(objects) if type(x) is Tensor or host.is_weight(x)]
    optimizers.update(heap.optimizers(objects))
    if any(issubclass(type(x), torch.cuda.CUDAGraph) for x in objects):
        books.forbid_older()  # it may have anything's address
    modules = [x for x in objects if issubclass(type(x), nn.Module)]
    del objects
    for optimizer in optimizers:
        mark_state(books, optimizer, Tier.IDLE_STATE)
        _adopt_weights(books, optimizer)
    _adopt_saved(books, tensors)
    for tensor in tensors:
        books.page_of(tensor)
    for module in modules if torch.cuda.is_initialized() else ():
        models.take(module)


def mark_state(books: Books, optimizer: Optimizer, tier: Tier) -> None:
    """Puts the optimizer's state in that tier, but for what may not move."""
    for tensor in state_of(optimizer):
        page = books.page_of(tensor, tier)
        if page and page.tier is not Tier.FIXED:
            books.store.place(page, tier)


def _adopt_weights(books: Books, optimizer: Optimizer) -> None:
    for weight in weights_of(optimizer):
        books.page_of(weight)
        if weight.is_leaf and weight.grad is not None:
            books.page_of(weight.grad, Tier.MADE)


def _adopt_saved(books: Books, tensors: list[Tensor]) -> None:
    """What their graphs keep for the backward, the earliest first."""
    nodes = graph.walk(map(graph.node_of, tensors))
    for node in sorted(nodes, key=internals.sequence_number):
        for tensor in internals.peek_saved(node):
            is_older = host.is_weight(tensor) or graph.node_of(tensor) is None
            books.page_of(tensor, Tier.OLDER if is_older else Tier.MADE)
