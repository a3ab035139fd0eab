"""Takes back a cost that any dispatch mode has.

The backward of `x[index]`, `gather`, `max` and their like writes into a new tensor of zeros. Under
a mode it makes a copy of that instead, so a step that only just fits would run out.
"""

from __future__ import annotations

import threading
import weakref
from typing import Any

import torch

from jupyter_gpu.fitting.operators import Operator
from jupyter_gpu.fitting.utils import internals

aten = torch.ops.aten

_ZEROS = "zeros", "new_zeros", "zeros_like"
_IN_PLACE = {
    aten.index_put.default: aten.index_put_.default,
    aten.index_add.default: aten.index_add_.default,
    aten.scatter.src: aten.scatter_.src,
    aten.scatter_add.default: aten.scatter_add_.default,
    aten.masked_scatter.default: aten.masked_scatter_.default,
}


class FreshZeros(threading.local):
    _storage: weakref.ref[torch.UntypedStorage] | None = None  # that the last operator has made

    def note(self, operator: Operator, result: Any) -> None:
        if not operator.is_view:
            is_zeros = operator.name in _ZEROS and result.layout is torch.strided
            is_zeros = is_zeros and internals.is_called_by_autograd()
            self._storage = weakref.ref(internals.storage_of(result)) if is_zeros else None

    def in_place(self, func: Any, args: Any) -> Any:
        """The operator to run instead, if any."""
        if self._storage is None or func not in _IN_PLACE or torch.is_grad_enabled():
            return None
        is_fresh = (
            args[0].layout is torch.strided and internals.storage_of(args[0]) is self._storage()
        )
        return _IN_PLACE[func] if is_fresh and internals.is_called_by_autograd() else None
