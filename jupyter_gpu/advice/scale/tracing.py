"""Counts tensor bytes operator by operator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from jupyter_gpu.advice.scale.expression import tensors_in
from jupyter_gpu.fitting.utils import internals
from jupyter_gpu.fitting.utils.storages import LiveBytes

# The inference path of nn.Transformer is one operator that allocates much inside: step into it.
_FUSED = ("aten::_transformer_encoder_layer_fwd", "aten::_native_multi_head_attention")
# BatchNorm's operators change these arguments, although their schemas do not say so.
_STATISTICS = ("running_mean", "running_var")


class Tracer(internals.TorchDispatchMode):
    """`timeline` has, for each operator, the bytes allocated under the tracer and still alive.

    `before_write` gets each storage from outside the tracer that an operator is about to change.
    """

    def __init__(self, before_write: Callable[[torch.UntypedStorage], None] | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.timeline: list[int] = []
        self.live = LiveBytes()
        self._before_write = before_write
        self._made: WeakSet[torch.UntypedStorage] = WeakSet()

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name, arguments, written, _ = internals.describe(func)
        if self._before_write is not None:
            given = dict(zip(arguments, args, strict=False)) | kwargs
            targets = tensors_in([given.get(key) for key in (*written, *_STATISTICS)])
            targets += tensors_in([vars(t) for t in targets])  # a wrapper subclass's data
            for storage in _storages(targets):
                if storage not in self._made:
                    self._before_write(storage)
        if name in _FUSED and args[0].device.type in ("cpu", "cuda") and not args[0].is_nested:
            with self:
                result = internals.run_kernel(func, args[0].device, *args, **kwargs)
        else:
            result = func(*args, **kwargs)
        inputs = {id(storage) for storage in _storages(tensors_in((args, kwargs)))}
        for storage in _storages(tensors_in(result)):
            if id(storage) not in inputs:
                self.live.add(storage)
                self._made.add(storage)
        self.timeline.append(self.live.now)
        return result


def _storages(tensors: list[Tensor]) -> list[torch.UntypedStorage]:
    dense = [internals.parts_of_sparse(t)[1] if t.is_sparse else t for t in tensors]
    return [t.untyped_storage() for t in dense if t.layout == torch.strided]
