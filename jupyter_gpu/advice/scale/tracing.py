"""Counts tensor bytes operator by operator."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from jupyter_gpu.advice.scale.expression import tensors_in
from jupyter_gpu.fitting.utils import internals
from jupyter_gpu.fitting.utils.storages import LiveBytes

# The inference path of nn.Transformer is one operator that allocates much inside: step into it.
_FUSED = ("aten::_transformer_encoder_layer_fwd", "aten::_native_multi_head_attention")


class Tracer(internals.TorchDispatchMode):
    """`timeline` has, for each operator, the bytes allocated under the tracer and still alive."""

    def __init__(self, before_write: Callable[[object], None] | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.timeline: list[int] = []
        self.live = LiveBytes()
        self._before_write = before_write

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name, arguments, written, _ = internals.describe(func)
        if self._before_write is not None and written:
            given = dict(zip(arguments, args, strict=False)) | kwargs
            self._before_write([given.get(key) for key in written])
        if name in _FUSED and args[0].device.type in ("cpu", "cuda") and not args[0].is_nested:
            with self:
                result = internals.run_kernel(func, args[0].device, *args, **kwargs)
        else:
            result = func(*args, **kwargs)
        inputs = {id(storage) for storage in _storages(tensors_in((args, kwargs)))}
        for storage in _storages(tensors_in(result)):
            if id(storage) not in inputs:
                self.live.add(storage)
        self.timeline.append(self.live.now)
        return result


def _storages(tensors: list[Tensor]) -> list[torch.UntypedStorage]:
    dense = [internals.parts_of_sparse(t)[1] if t.is_sparse else t for t in tensors]
    return [t.untyped_storage() for t in dense if t.layout == torch.strided]
