"""Views of pending tensors. PyTorch's own would refuse, since the storage is too small for them."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from torch import Tensor

from jupyter_gpu.fitting.operators import Operator, on_meta
from jupyter_gpu.fitting.programs import View
from jupyter_gpu.fitting.recording.forms import key_of_call
from jupyter_gpu.fitting.utils import internals, modes

_MOST_KNOWN = 1 << 14
_UNCHECKED = {"detach", "alias", "view", "_unsafe_view", "_reshape_alias"}
_FLAGGING = {"_conj", "_neg_view"}  # they set a bit, which no layout has


class Views:
    def __init__(self) -> None:
        self._known: dict[Hashable, View | list[View]] = {}

    def of(self, func: Any, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        """What the operator returns, or None if the data has to be computed first."""
        base, name = args[0], func.__name__
        if operator.name in _UNCHECKED and name != "view.dtype":
            return func(*args, **kwargs)
        if operator.name in _FLAGGING or base.is_conj() or base.is_neg():
            return None
        try:
            key = key_of_call(func, args, kwargs), base.storage_offset()
        except TypeError:
            return None
        if key not in self._known:
            if len(self._known) > _MOST_KNOWN:
                self._known.clear()
            like = on_meta(func, operator.bind(args, kwargs))
            self._known[key] = View.of(like) if isinstance(like, Tensor) else [*map(View.of, like)]
        found = self._known[key]
        with modes.inference(base.is_inference()):  # a view is of its base's kind
            if isinstance(found, list):
                return [_on_the_storage_of(base, view) for view in found]
            result = _on_the_storage_of(base, found)
        if name.partition(".")[0].endswith("_"):  # as `squeeze_`, which changes its own operand
            base.data = result
            return base
        return result


def _on_the_storage_of(base: Tensor, view: View) -> Tensor:
    if view.dtype is base.dtype:
        shift = view.offset - int(base.storage_offset())
        return internals.restrided(base, view.size, view.stride, shift)
    return internals.tensor_on(internals.storage_of(base), *view)
