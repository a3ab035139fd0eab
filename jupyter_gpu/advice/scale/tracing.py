"""Counts tensor bytes operator by operator.

Unlike the CUDA allocator's peak counter this works on any device, and resets nothing of the user's.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from jupyter_gpu.advice.scale.expression import tensors_in

# The inference path of nn.Transformer is one operator that allocates much inside: step into it.
_FUSED = ("aten::_transformer_encoder_layer_fwd", "aten::_native_multi_head_attention")
_BACKENDS = {"cpu": torch._C.DispatchKey.CPU, "cuda": torch._C.DispatchKey.CUDA}


class Tracer(TorchDispatchMode):
    """`timeline` has, for each operator, the bytes allocated under the tracer and still alive."""

    def __init__(self, before_write: Callable[[object], None] | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.timeline: list[int] = []
        self.live = 0
        self._before_write = before_write
        self._storages: dict[int, weakref.ref[Any]] = {}

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if self._before_write is not None and func._schema.is_mutable:
            for position, formal in enumerate(func._schema.arguments):
                if formal.alias_info is not None and formal.alias_info.is_write:
                    given = args[position] if position < len(args) else kwargs.get(formal.name)
                    self._before_write(given)
        if (
            func._schema.name in _FUSED
            and args[0].device.type in _BACKENDS
            and not args[0].is_nested
        ):
            backend = _BACKENDS[args[0].device.type]
            with self:
                result = func.redispatch(torch._C.DispatchKeySet(backend), *args, **kwargs)
        else:
            result = func(*args, **kwargs)
        inputs = {id(storage) for storage in _storages(tensors_in((args, kwargs)))}
        for storage in _storages(tensors_in(result)):
            if id(storage) not in inputs and id(storage) not in self._storages:
                self._track(storage)
        self.timeline.append(self.live)
        return result

    def _track(self, storage: torch.UntypedStorage) -> None:
        key, size = id(storage), storage.nbytes()

        def release(_: object) -> None:
            self.live -= size
            del self._storages[key]

        # torch keeps a storage's Python object alive for as long as any tensor uses the storage.
        self._storages[key] = weakref.ref(storage, release)
        self.live += size


def _storages(tensors: list[Tensor]) -> list[torch.UntypedStorage]:
    dense = [t._values() if t.is_sparse else t for t in tensors]
    return [t.untyped_storage() for t in dense if t.layout == torch.strided]
