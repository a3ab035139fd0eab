"""A model's buffers before a call.

A deep network has hundreds of small ones, and a step would wait for a kernel for each. So those of
one device and dtype are saved in one flat tensor, and written back by one kernel.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from itertools import chain
from operator import attrgetter, methodcaller
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jupyter_gpu.fitting.capture.anatomy import Anatomy, values_of
from jupyter_gpu.fitting.capture.contents import unchanged
from jupyter_gpu.fitting.utils import host, internals

_SMALL = 1 << 14  # elements; larger buffers are copied only if they were seen to change
_LARGEST_COPY = 1 << 26  # bytes
_keys = methodcaller("keys")
_form = attrgetter("__class__", "layout", "is_nested", "dtype", "device", "ndim")


class _Arrangement(NamedTuple):
    """Positions among the buffers. It serves every call at which they have the same forms."""

    forms: list[Any]
    small: list[list[int]]  # in groups that can be concatenated
    large: list[int]


def _arranged(buffers: list[Any], forms: list[Any]) -> _Arrangement:
    dense = [i for i, buffer in enumerate(buffers) if buffer is not None and host.is_dense(buffer)]
    groups: dict[Any, list[int]] = defaultdict(list)
    large: list[int] = []
    for index in dense:
        buffer = buffers[index]
        is_small = buffer.numel() <= _SMALL
        (groups[buffer.device, buffer.dtype, buffer.ndim == 1] if is_small else large).append(index)
    return _Arrangement(forms, list(groups.values()), large)


class Buffers:
    """Which tensors they were, and the values of those that a forward may change."""

    def __init__(self, anatomy: Anatomy, training: list[Any], thorough: bool) -> None:
        """With `thorough`, large buffers are copied too, to learn whether they change."""
        self._anatomy = anatomy
        self._homes = [
            home
            for index, home, rests_in_eval in anatomy.buffers
            if not rests_in_eval or training[index] is not False
        ]
        self._counts = list(map(len, self._homes))
        self._keys: list[str] = list(chain.from_iterable(map(_keys, self._homes)))
        buffers = self._buffers = values_of(self._homes)
        forms = [None if x is None else (_form(x), x.numel()) for x in buffers]
        if anatomy.arrangement is None or anatomy.arrangement.forms != forms:
            anatomy.arrangement = _arranged(buffers, forms)
        arrangement: _Arrangement = anatomy.arrangement
        _, small, self._large = arrangement
        self._versions = internals.versions([buffers[index] for index in self._large])
        self._copies: list[tuple[list[Tensor], Tensor]] = []
        self._parts: list[tuple[list[Tensor], list[Tensor]]] | None = None
        self._storages: set[int] | None = None
        moving = self._moving() if self._large and anatomy.moving else ()
        for buffer in map(buffers.__getitem__, self._large):
            if id(buffer) in moving or (
                thorough and buffer.is_floating_point() and buffer.nbytes < _LARGEST_COPY
            ):
                self._copies.append(([buffer], host.copy(buffer).view(-1)))
        for positions in small:
            group = list(map(buffers.__getitem__, positions))
            flat = internals.concatenate(group)
            self._copies.append((group, host.copy(flat) if flat.is_cpu else flat))

    def _moving(self) -> set[int]:
        homes = (home for index, home, _ in self._anatomy.buffers if index in self._anatomy.moving)
        return set(map(id, values_of(homes)))

    def _places(self) -> Iterator[tuple[Any, str]]:
        homes = ([home] * count for home, count in zip(self._homes, self._counts, strict=True))
        return zip(chain.from_iterable(homes), self._keys, strict=True)

    def named(self) -> Iterator[tuple[str, Tensor]]:
        """As they are now."""
        return ((key, home[key]) for home, key in self._places() if home[key] is not None)

    def now(self) -> list[Tensor]:
        return [buffer for buffer in values_of(self._homes) if buffer is not None]

    def offload(self, unless: Callable[[int], bool]) -> None:
        """Moves the copies to the host, before the loss and the backward reach the step's peak."""
        for index, (buffers, flat) in enumerate(self._copies):
            if not (flat.is_cpu or unless(flat.nbytes)):
                self._copies[index], self._parts = (buffers, host.copy(flat)), None

    def covers(self, tensor: Tensor) -> bool:
        """Whether `restore` undoes a write to this tensor's memory."""
        storage = internals.storage_of(tensor)
        if self._storages is None or id(storage) not in self._storages:
            copied = chain.from_iterable(buffers for buffers, _ in self._copies)
            self._storages = {id(internals.storage_of(buffer)) for buffer in copied}
        return id(storage) in self._storages

    def lost(self) -> str | None:
        """The name of one that was changed in place and cannot be restored."""
        for index, version in zip(self._large, self._versions, strict=True):
            buffer = self._buffers[index]
            if internals.version(buffer) != version and not self.covers(buffer):
                return self._keys[index]
        return None

    def restore(self) -> None:
        if not unchanged(values_of(self._homes), self._buffers):
            for (home, key), buffer in zip(self._places(), self._buffers, strict=True):
                if isinstance(home, dict):
                    home[key] = buffer
        if self._parts is None:
            self._parts = [host.parts_for(*copy) for copy in self._copies]
        for buffers, parts in self._parts:
            host.overwrite_all(buffers, parts)

    def learn(self) -> None:
        """After a call with a thorough snapshot: notes the large ones that later ones must copy."""
        for (large, *_), flat in self._copies:
            if large.numel() > _SMALL and not torch.equal(host.copy(large).view(-1), flat):
                self._anatomy.moving.update(
                    index
                    for index, home, _ in self._anatomy.buffers
                    if any(buffer is large for buffer in home.values())
                )
