"""Which value each storage stands for, and how a pending one gets its data.

A pending storage is empty, like one that the pager has sent away. It is resized and filled once its
value has been computed. Every tensor on it, in Python or in autograd's graph, then has the data.
A storage that a recorded operator writes to is pending too, but keeps its old data until then.
"""

from __future__ import annotations

import functools
import weakref

import torch
from torch import Tensor

from jupyter_gpu.fitting.execution import Executor
from jupyter_gpu.fitting.paging import PagingMode
from jupyter_gpu.fitting.programs import Buffer, View
from jupyter_gpu.fitting.recording.record import Value
from jupyter_gpu.fitting.utils import internals

Storage = torch.UntypedStorage

_NEVER_COMPUTED = "This tensor has no data: its step failed before %%fitbatch had computed it."


class Storages:
    def __init__(self, mode: PagingMode, executor: Executor) -> None:
        self._mode = mode
        self._executor = executor
        self.pending: dict[int, Value] = {}  # by the storage's id
        # The data that a node still has to read, by the id of the storage that has it.
        self.read: weakref.WeakValueDictionary[int, Value] = weakref.WeakValueDictionary()
        self.lost: weakref.WeakSet[Storage] = weakref.WeakSet()  # those that were given up

    def is_empty(self, storage: Storage) -> bool:
        value = self.pending.get(id(storage))
        return value is not None and not value.replaces_data

    def value_of(self, storage: Storage) -> Value:
        value = self.pending.get(id(storage)) or self.read.get(id(storage))
        if value is None:
            value = self.read[id(storage)] = Value(self._mode.nbytes_of(storage), storage)
        return value

    def new_tensor(self, value: Value, layout: View, device: torch.device) -> Tensor:
        size, stride, _, dtype = layout
        tensor = internals.tensor_without_memory(size, stride, dtype, device)
        storage, store = internals.storage_of(tensor), self._mode.store
        self._stand_for(storage, value)
        if not store.is_following(device):
            with self._mode.lock:
                store.follow_stream(device)
        store.bar_reads(storage)
        return tensor

    def tensor_of(self, value: Value, view: View, device: torch.device) -> Tensor:
        """For a value whose own storage may have died, or have been written to since."""
        storage = value.storage
        if storage is None:
            storage = value.home() if value.home else None
            if storage is None or self.pending.get(id(storage)) is not value:
                value.replaces_data = False
                with internals.no_modes():
                    storage = internals.storage_of(self.new_tensor(value, view, device))
        with internals.no_modes():
            return internals.tensor_on(storage, *view)

    def overwrite(self, storage: Storage, new: Value) -> None:
        new.replaces_data = not self.is_empty(storage)
        self._stand_for(storage, new)

    def take_the_place_of(self, twin: Storage, storage: Storage) -> bool:
        """Drops the data of `storage`, which the pending `twin` has too. False if it must stay."""
        value = self.pending.get(id(twin))
        if value is None or id(storage) in self.read or id(storage) in self.pending:
            return False
        if value.nbytes != self._mode.nbytes_of(storage) or not self._mode.discard(storage):
            return False
        del self.pending[id(twin)]
        self._stand_for(storage, value)
        return True

    def _stand_for(self, storage: Storage, value: Value) -> None:
        key, pending = id(storage), self.pending
        # A callback in Python would swallow an interrupt that struck in it.
        value.home = weakref.ref(storage, functools.partial(pending.pop, key))
        pending[key] = value

    def before_a_write(self, storage: Storage) -> None:
        """The nodes that read it get a copy."""
        if (value := self.read.get(id(storage))) is not None:
            flat = View.flat(value.nbytes, torch.uint8)
            whole = internals.tensor_on(storage, *flat)
            copy = self._executor.clone(Buffer(flat, value.nbytes, storage.device), whole)
            value.storage = internals.storage_of(copy)
            del self.read[id(storage)]

    def fill(self, value: Value) -> None:
        """Moves a value that has been computed into the storage that stands for it."""
        home = value.home() if value.home else None
        if home is None or value.storage is None or self.pending.get(id(home)) is not value:
            return
        if value.replaces_data:
            self.before_a_write(home)
            flat = View.flat(value.nbytes, torch.uint8)
            self._executor.copy(*(internals.tensor_on(x, *flat) for x in (home, value.storage)))
        else:
            self._mode.move_into(home, value.storage)
        del self.pending[id(home)]
        value.storage = home
        self.read[id(home)] = value

    def give_up(self, first: int = 0) -> int:
        """Takes back the nodes from that number on. Returns the bytes of their storages."""
        lost = 0
        for newest in list(self.pending.values()):
            home = newest.home() if newest.home else None
            value = newest.before(first) if first else None
            if home is None or value is newest:
                continue
            lost += newest.nbytes
            if value is not None and value.node:
                value.replaces_data = newest.replaces_data
                self._stand_for(home, value)
                continue
            del self.pending[id(home)]
            if not newest.replaces_data:
                internals.bar_reads_for_good(home, _NEVER_COMPUTED)
                self.lost.add(home)
        return lost
