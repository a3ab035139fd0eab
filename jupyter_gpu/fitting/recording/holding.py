"""Keeps the operands that a redo would need, without raising the step's peak.

The tape has to keep a loss's one-hot targets or a model's input until the backward is over, where
the plain cell may free them much earlier. That is harmless on a card with memory to spare, and the
`Margin` tells when that is known. Otherwise the tape takes a `Lease`: it shares the tensor's
memory without owning the tensor, and at the moment when the plain cell would free that memory, it
moves the values to the host. Tensors that outlive the step are thus never copied.
"""

from __future__ import annotations

import functools
import logging
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from jupyter_gpu.fitting import planning
from jupyter_gpu.fitting.utils import host, internals, modes
from jupyter_gpu.fitting.utils.interception import interception_disabled

_log = logging.getLogger(__name__)
_ALWAYS = 1 << 14  # bytes in a step, so that a few labels never cost a wait for the card
_BLOCK = 512  # the least that CUDA's allocator hands out
_SHARE_OF_SPARE = 0.25
_NO_GRAPH = torch.empty(0, device="meta")


class Margin:
    """The bytes that watching may add to a step: hardly any, until steps have shown their peak."""

    def __init__(self) -> None:
        self.leases: weakref.WeakValueDictionary[int, Lease] = weakref.WeakValueDictionary()
        self.is_moot = False  # once calls are split, there is no plain peak to keep to
        self._size = self._left = _ALWAYS
        self._due = 2  # the first step has no optimizer state yet

    def allows(self, size: int) -> bool:
        if self.is_moot:
            return True
        if fits := size <= self._left:
            self._left -= max(size, _BLOCK)
        return fits

    def renew(self, steps: int, devices: Iterable[torch.device]) -> None:
        """After a backward. The cards are asked at steps 2, 4, 8 and so on."""
        if steps >= self._due:
            self._due = 2 * steps
            spare = [
                planning.never_used(device) for device in set(devices) if device.type == "cuda"
            ]
            self._size = _ALWAYS + int(_SHARE_OF_SPARE * min(spare, default=0))
        self._left = self._size


class Lease:
    """A tensor's memory for as long as anyone else holds the tensor, and then a copy of it."""

    def __init__(self, owner: Tensor) -> None:
        self.owner = weakref.ref(owner, functools.partial(_expire, weakref.ref(self)))
        self._alias: Tensor | None = owner.detach()
        self._device, self._last_version = owner.device, 0

    @property
    def version(self) -> int:
        return self._last_version if self._alias is None else internals.version(self._alias)

    def is_of(self, tensor: Tensor) -> bool:
        return self._alias is not None and internals.storage_of(
            self._alias
        ) is internals.storage_of(tensor)

    def offload(self) -> None:
        assert self._alias is not None
        storage = internals.storage_of(self._alias)
        if not storage.nbytes():  # the pager has it on the host already
            return
        with internals.no_modes():
            self._copy = host.copy(host.as_bytes(storage, self._device))
        self._last_version, self._alias = self.version, None

    def storage(self) -> torch.UntypedStorage:
        values = self._copy.to(self._device, copy=True) if self._alias is None else self._alias
        return internals.storage_of(values)


def _expire(reference: weakref.ref[Lease], _: object) -> None:
    """Runs wherever the owner is freed, which may be on a device thread in mid-backward."""
    try:
        if lease := reference():
            with interception_disabled():
                lease.offload()
    except Exception:
        _log.debug("An operand of the loss stays on its device", exc_info=True)


class _Graft(torch.autograd.Function):
    """`values`, with the place that `anchor` has in the graph."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, values: Tensor) -> Tensor:
        return values.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class Held:
    """A tensor that came from elsewhere. `before` has its values if the entry changed them."""

    __slots__ = ("_form", "_lease", "_version", "anchor", "before", "node")

    def __init__(self, tensor: Tensor, margin: Margin | None = None) -> None:
        self.anchor = tensor  # for its graph. Under a lease it has no values
        self.node: internals.Node = tensor.grad_fn
        self.before: Tensor | None = None
        self._lease: Lease | None = None
        self._version = internals.version(tensor)
        # The graph itself holds a leaf that needs a gradient.
        if margin and not margin.is_moot and (self.node or not tensor.requires_grad):
            with internals.as_plain_tensors():
                if _can_be_rebuilt(tensor) and not margin.allows(
                    internals.storage_of(tensor).nbytes()
                ):
                    self._take_lease(tensor, margin)

    def _take_lease(self, tensor: Tensor, margin: Margin) -> None:
        owner = tensor if (base := internals.base_of(tensor)) is None else base
        if internals.storage_of(owner) is not internals.storage_of(
            tensor
        ):  # after `owner.data = ...`
            return
        lease = margin.leases.get(id(owner))
        if lease is None or lease.owner() is not owner or not lease.is_of(tensor):
            lease = margin.leases[id(owner)] = Lease(owner)
        place = tensor.storage_offset(), tensor.shape, tensor.stride()
        self._form = weakref.ref(tensor), type(tensor), dict(vars(tensor)), tensor.dtype, place
        self._lease, self.anchor = lease, _NO_GRAPH
        if self.node:
            with modes.grad(True):
                self.anchor = _Graft.apply(tensor, tensor.new_empty(()).expand(tensor.shape))

    @property
    def is_changed(self) -> bool:
        now = self._lease.version if self._lease else internals.version(self.anchor)
        return now != self._version

    def value(self) -> Tensor:
        tensor = self._leased(self._lease) if self._lease else self.anchor
        return tensor if self.before is None else torch.empty_like(tensor).copy_(self.before)

    def _leased(self, lease: Lease) -> Tensor:
        original, kind, attributes, dtype, place = self._form
        if (tensor := original()) is not None:
            return tensor
        storage = lease.storage()
        with internals.no_modes():
            like = torch.empty(0, dtype=dtype, device="meta")
            like.set_(torch.UntypedStorage(0, device="meta"), *place)
            tensor = internals.alias(storage, like).detach()
        with modes.grad(True):
            rebuilt: Tensor = _Graft.apply(self.anchor, tensor) if self.node else tensor
            rebuilt = rebuilt if kind is Tensor else rebuilt.as_subclass(kind)
        vars(rebuilt).update(attributes)
        return rebuilt


def _can_be_rebuilt(tensor: Tensor) -> bool:
    """From its memory and its attributes. That takes in subclasses that only carry metadata."""
    return (
        type(tensor).__torch_dispatch__ is Tensor.__torch_dispatch__
        and not isinstance(tensor, torch.nn.Parameter)
        and host.is_array(tensor)
        and not (tensor.is_conj() or tensor.is_neg() or tensor.is_inference())
    )
