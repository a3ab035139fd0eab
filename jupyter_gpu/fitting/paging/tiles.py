"""Runs an operator whose operands and results do not fit on the device together.

Everything else has left by then. Along an axis of the operator, each tile's share of the operands
is copied to the device, and its share of the results to the host. The results are tensors that are
away from the start. An operator with no axis that helps runs on the host instead, on the copies.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor

from jupyter_gpu.fitting.operators import (
    PRIVATE,
    SUMMED,
    Axis,
    Operator,
    Use,
    axes,
    call_with,
    device_of,
    extent_in_bytes,
    named_tensors,
    on_meta,
    operator_of,
    results_in,
    without_data,
)
from jupyter_gpu.fitting.paging import extensions
from jupyter_gpu.fitting.paging.store import Store, Tier
from jupyter_gpu.fitting.utils import host, internals, pytree
from jupyter_gpu.fitting.utils.errors import half_done, is_oom
from jupyter_gpu.fitting.utils.logs import log

_SHARE_OF_ROOM = 0.45  # the rest is for the kernel's temporaries
_SIZES = ("size", "input_sizes", "input_size")  # arguments that repeat the result's shape
_CPU = torch.device("cpu")


class Oversized:
    """One call of such an operator."""

    def __init__(
        self, store: Store, func: Any, given: dict[str, Any], need: int, is_loading: bool
    ) -> None:
        """While a model `is_loading`, what is made or moved in may be one of its weights."""
        self.need = need  # what it is known to allocate when it runs whole, workspaces included
        self._store, self._func, self._given = store, func, given
        self._operator, self._device = operator_of(func), device_of(given)
        self._operands = named_tensors(given)
        self._written = [x for name, x in self._operands if name in self._operator.writes]
        self._may_be_a_weight = is_loading and self._operator.name in (*_EMPTY, "_to_copy")

    def run(self, room: int, on_oom: Callable[[BaseException], object]) -> Any:
        """Raises NotImplementedError, before it has changed anything, if there is no way."""
        operator, tensors = self._operator, [tensor for _, tensor in self._operands]
        moving_in = self._device != _CPU and tensors and all(tensor.is_cpu for tensor in tensors)
        odd = any(not host.is_array(t) or t.is_conj() or t.is_neg() for t in tensors)
        if (
            odd
            or (moving_in and not self._may_be_a_weight)
            or operator.draws(self._given)
            or operator.name in ("resize", "set")
        ):
            raise NotImplementedError
        self._store.wait()
        self._room = room
        try:
            likes = on_meta(self._func, self._given)
        except (RuntimeError, NotImplementedError):  # as where a shape depends on the values
            return self._on_the_host([])
        if operator.name in _EMPTY:
            return self._away_from_the_start(likes)
        results = results_in(likes)
        use = Use(operator.name, operator.is_pointwise, self._given, self._operands, results)
        plans = [self._plan(axis, results, room) for axis in axes(use) or ()]
        count, axis, length = min(filter(None, plans), default=(0, None, 0), key=lambda p: p[0])
        leaves = self._device == _CPU and not all(tensor.is_cpu for tensor in tensors)
        if axis is None or leaves or moving_in:
            return self._on_the_host(results)
        log.debug("Running %s in %d tiles", operator.name, count)
        made = iter(self._in_tiles(axis, length, -(-length // count), results, on_oom))
        return pytree.swap(likes, Tensor, lambda _: next(made))

    def _plan(self, axis: Axis, results: list[Tensor], room: int) -> tuple[int, Axis, int] | None:
        """The number of tiles along this axis, and its length."""
        is_unusual = axis.counter is not None or axis.granule > 1
        if PRIVATE in axis.outs or is_unusual or self._operator.name in _UNTILED:
            return None
        outs = [None if dim == SUMMED else dim for dim in axis.outs]
        pairs = [*zip([t for _, t in self._operands], axis.ins, strict=True)]
        whole = sum(_size(t) for t, dim in pairs if dim is None and self._is_away(t))
        whole += sum(4 * _size(t) for t, dim in zip(results, outs, strict=True) if dim is None)
        cut = [(t, dim) for t, dim in (*pairs, *zip(results, outs, strict=True)) if dim is not None]
        length = cut[0][0].shape[cut[0][1]]
        each = max(sum(_size(tensor) for tensor, _ in cut), self.need) / max(length, 1)
        most = int((room - whole) * _SHARE_OF_ROOM / max(each, 1)) or int(each < room - whole)
        return (math.ceil(length / most), axis, length) if most > 0 and length else None

    def _is_away(self, tensor: Tensor) -> bool:
        return self._store.on_host(tensor) is not None

    def _readable(self, tensor: Tensor) -> Tensor:
        copy = self._store.on_host(tensor)
        return tensor if copy is None else copy

    def _on_device(self, tensor: Tensor, part: Tensor) -> Tensor:
        return part.to(tensor.device, copy=True) if self._is_away(tensor) else part

    def _in_tiles(
        self,
        axis: Axis,
        length: int,
        size: int,
        likes: list[Tensor],
        on_oom: Callable[[BaseException], object],
    ) -> list[Tensor]:
        results: list[Any] = self._written or [None] * len(likes)
        wholes = [
            self._on_device(tensor, self._readable(tensor)) if dim is None else None
            for (_, tensor), dim in zip(self._operands, axis.ins, strict=True)
        ]
        start = 0
        while start < length:
            size = min(size, length - start)
            try:
                parts = self._tile(axis, start, size, wholes)
            except RuntimeError as error:
                if size == 1 and start and self._written and is_oom(error):
                    half_done(error, self._operator.name)
                if size == 1 or not is_oom(error):
                    raise
                on_oom(error)
                self.need = max(self.need, self._room * length // size)
                size //= 2
                continue
            for index, (part, dim) in enumerate(zip(parts, axis.outs, strict=True)):
                if dim != SUMMED:
                    if results[index] is None:
                        results[index] = self._away_from_the_start(_laid_out(likes[index], part))
                    self._readable(results[index]).narrow(dim, start, size).copy_(part)
                elif results[index] is None:
                    results[index] = part.float() if part.element_size() == 2 else part
                else:
                    results[index].add_(part)
            start += size
            del parts, part
        pairs = zip(results, likes, strict=True)
        return [x if x.dtype == like.dtype else x.to(like.dtype) for x, like in pairs]

    def _tile(self, axis: Axis, start: int, size: int, wholes: list[Any]) -> list[Tensor]:
        given, pieces = dict(self._given), iter(zip(axis.ins, wholes, strict=True))
        for name in given.keys() & _SIZES:
            given[name] = [size if i == axis.outs[0] else n for i, n in enumerate(given[name])]

        def piece(tensor: Tensor) -> Tensor:
            dim, whole = next(pieces)
            if dim is None:
                return cast(Tensor, whole)
            part = self._on_device(tensor, self._readable(tensor).narrow(dim, start, size))
            keeps_gaps = self._operator.takes_any_strides or not tensor.is_contiguous()
            return part if keeps_gaps and "cudnn_" not in self._operator.name else part.contiguous()

        return results_in(call_with(self._func, given, piece))

    def _away_from_the_start(self, like: Tensor) -> Tensor:
        size = int(like.storage_offset()) * like.element_size() + extent_in_bytes(like)
        buffer = self._store.buffers.take(max(size, 1), card=None)
        if buffer is None and self._may_be_a_weight:
            buffer = self._store.places.scratch.take(max(size, 1))
        if buffer is None:
            self._store.host_is_full = True
            raise NotImplementedError
        result = without_data(like, self._device)
        page = self._store.add(internals.storage_of(result), Tier.MADE, made=True)
        self._store.measure(page, size)
        self._store.place(page, Tier.MADE)
        self._store.left(page, buffer)
        return result

    def _on_the_host(self, likes: list[Tensor]) -> Any:
        resident = [t for _, t in self._operands if not (t.is_cpu or self._is_away(t))]
        written = self._written if extensions.is_an_extensions(self._operator) else []
        if not host.has_room_after_a_trim(sum(map(_size, [*likes, *likes, *resident, *written]))):
            self._store.host_is_full = True
            raise NotImplementedError
        log.debug("Running %s on the host", self._operator.name)
        copies: dict[int, Tensor] = {}

        def on_host(tensor: Tensor) -> Tensor:
            return copies.setdefault(id(tensor), self._readable(tensor).cpu())

        given = self._given | ({"device": _CPU} if "device" in self._given else {})
        if extensions.is_an_extensions(self._operator) and self._device != _CPU:
            # It may turn out to draw, so until its end it writes only to copies.
            for tensor in written:
                copies[id(tensor)] = host.copy(self._readable(tensor))
            on_copies = {name: pytree.swap(x, Tensor, on_host) for name, x in given.items()}
            result = extensions.run_through(_without_draws, self._func, (), on_copies)
            for tensor in filter(self._is_away, written):
                self._readable(tensor).copy_(copies[id(tensor)])
        else:
            result = call_with(self._func, given, on_host)
        originals = {id(copies[id(tensor)]): tensor for _, tensor in self._operands}
        for name, tensor in self._operands:
            is_written = name in self._operator.writes or name.startswith("running_")
            if is_written and not (place := self._readable(tensor)).is_cpu:
                place.copy_(copies[id(tensor)])

        def placed(values: Tensor) -> Tensor:
            if id(values) in originals or self._device == _CPU:
                return originals.get(id(values), values)
            made = self._away_from_the_start(values)
            self._readable(made).copy_(values)
            return made

        return pytree.swap(result, Tensor, placed)


# Their arguments tell the length of the axis in ways that `_SIZES` does not cover.
_UNTILED = "repeat", "native_group_norm", "native_group_norm_backward"
_EMPTY = "empty", "empty_strided", "new_empty", "new_empty_strided"


def _laid_out(like: Tensor, tile: Tensor) -> Tensor:
    """As the kernel has laid out a tile. A later `view` depends on that, and meta may differ."""
    order = sorted(range(like.dim()), key=lambda dim: -like.stride()[dim])
    if tile.permute(order).is_contiguous():
        return like
    order = sorted(range(like.dim()), key=lambda dim: -tile.stride()[dim])
    return torch.empty_permuted(like.shape, order, dtype=like.dtype, device="meta")


def _without_draws(func: Any, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
    """The host's generator would give other numbers than the card's."""
    if operator.draws(operator.bind(args, kwargs)):
        raise NotImplementedError
    return func(*args, **kwargs)


def _size(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()
