"""Places on disk for weights: the file that they were loaded from, and a scratch file.

Both are mapped, so the system keeps as much of them in RAM as it can spare, and no more.
"""

from __future__ import annotations

import mmap
import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from jupyter_gpu.fitting.paging.buffers import Storage
from jupyter_gpu.fitting.utils import host, internals
from jupyter_gpu.fitting.utils.errors import FitbatchError

_MAPS = Path("/proc/self/maps")  # only Linux has it
_COMPARED_AT_ONCE = 1 << 22  # bytes
_SLAB = 1 << 28  # bytes of the scratch files, each of which holds a descriptor
_SHARE_OF_DISK = 1 / 2  # of what is free


class Origin(NamedTuple):
    """Where a weight's bytes may lie. That is only a hint until they have been compared."""

    path: str
    offset: int


class _Mapping(mmap.mmap):
    """Private, so that nothing can reach the file through it."""

    file: tuple[int, int]  # its device and inode
    path: str
    descriptor: int
    stamp: tuple[int, int]
    lent: set[int]  # the offsets. Each goes to one weight, which may be written to


def _stamp_of(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


class ModelFiles:
    def __init__(self) -> None:
        self._regions: list[tuple[range, Origin | None]] = []
        self._mappings: weakref.WeakValueDictionary[str, _Mapping] = weakref.WeakValueDictionary()
        self._behind: weakref.WeakKeyDictionary[Storage, _Mapping] = weakref.WeakKeyDictionary()

    def origin_of(self, source: Tensor) -> Origin | None:
        """For a host tensor that is being copied to the card. transformers maps its files."""
        storage = internals.storage_of(source)
        if storage.resizable() or not _MAPS.exists():
            return None
        address = storage.data_ptr() + int(source.storage_offset()) * source.itemsize
        if not any(address in region for region, _ in self._regions):
            self._regions = [_region_in(line) for line in _MAPS.read_bytes().splitlines()]
        for region, origin in self._regions:
            if origin and address in region:
                return origin._replace(offset=origin.offset + address - region.start)
        return None

    def look_again(self) -> None:
        """Another file may be where an earlier one was."""
        self._regions = []

    def same_bytes(self, origin: Origin, data: Storage) -> Storage | None:
        """That part of the file, if it is what the card has."""
        try:
            if not os.path.isfile(origin.path):  # it may be a device
                return None
            mapping = self._mapping_for(origin)
            array = np.frombuffer(mapping, np.uint8, data.nbytes(), origin.offset)
        except (OSError, ValueError):  # it has gone, or is shorter now
            return None
        if not _is_safetensors(mapping):
            return None
        theirs, ours = torch.from_numpy(array), host.as_bytes(data, data.device)
        parts = zip(theirs.split(_COMPARED_AT_ONCE), ours.split(_COMPARED_AT_ONCE), strict=True)
        if not all(_words(in_file).equal(_words(part.cpu())) for in_file, part in parts):
            return None
        mapping.lent.add(origin.offset)
        storage = internals.storage_of(theirs)
        self._behind[storage] = mapping
        return storage

    def _mapping_for(self, origin: Origin) -> _Mapping:
        status, mapping = os.stat(origin.path), self._mappings.get(origin.path)
        now = (status.st_dev, status.st_ino), _stamp_of(status)
        if mapping is None or origin.offset in mapping.lent or (mapping.file, mapping.stamp) != now:
            descriptor = os.open(origin.path, os.O_RDONLY)
            try:
                mapping = _Mapping(descriptor, 0, access=mmap.ACCESS_COPY)
            except (OSError, ValueError):
                os.close(descriptor)
                raise
            weakref.finalize(mapping, os.close, descriptor)
            mapping.path, mapping.descriptor, mapping.lent = origin.path, descriptor, set()
            mapping.file, mapping.stamp = now
            self._mappings[origin.path] = mapping
        return mapping

    def has(self, storage: Storage) -> bool:
        return storage in self._behind

    def is_in(self, storage: Storage, status: os.stat_result) -> bool:
        mapping = self._behind.get(storage)
        return mapping is not None and mapping.file == (status.st_dev, status.st_ino)

    def has_changed(self, storage: Storage) -> bool:
        """A file that was deleted or replaced is still whole. One that was written to is not."""
        mapping = self._behind.get(storage)
        return mapping is not None and _stamp_of(os.fstat(mapping.descriptor)) != mapping.stamp

    def check(self, storage: Storage) -> None:
        """Before it is read."""
        if self.has_changed(storage):
            raise FitbatchError(
                f"{self._behind[storage].path} has been written to, while %%fitbatch was reading "
                "weights from it that do not fit on the GPU. Load the model again."
            )


def _region_in(line: bytes) -> tuple[range, Origin | None]:
    addresses, _, offset, _, _, *name = os.fsdecode(line).split(maxsplit=5)
    start, end = (int(each, 16) for each in addresses.split("-"))
    is_of_a_file = name and name[0].startswith("/")
    return range(start, end), Origin(name[0], int(offset, 16)) if is_of_a_file else None


def _is_safetensors(mapping: mmap.mmap) -> bool:
    """Of this format alone we know the writer, and so learn before a file is overwritten."""
    length_of_header = int.from_bytes(mapping[:8], "little")
    return mapping[8:9] == b"{" and length_of_header < len(mapping)


def _words(data: Tensor) -> Tensor:
    """Eight bytes compare as quickly as one."""
    is_aligned = not (len(data) % 8 or data.storage_offset() % 8 or data.data_ptr() % 8)
    return data.view(torch.int64) if is_aligned else data


class Scratch:
    """Files without a name, which the system removes however the process ends."""

    def __init__(self) -> None:
        self._slabs: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
        self._open: weakref.ref[mmap.mmap] | None = None
        self._used = 0  # of the open slab
        self._lent: weakref.WeakSet[Storage] = weakref.WeakSet()

    def has(self, storage: Storage) -> bool:
        return storage in self._lent

    def room(self) -> int:
        taken = sum(map(len, self._slabs))
        try:
            return int(_SHARE_OF_DISK * (shutil.disk_usage(scratch_folder()).free + taken)) - taken
        except OSError:
            return 0

    def take(self, size: int) -> Storage | None:
        slab = self._open() if self._open else None
        if slab is None or self._used + size > len(slab):
            if (slab := self._new_slab(size)) is None:
                return None
            self._open, self._used = weakref.ref(slab), 0
        array = np.frombuffer(slab, np.uint8, size, self._used)
        self._used += -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        storage = internals.storage_of(torch.from_numpy(array))
        self._lent.add(storage)
        return storage

    def _new_slab(self, least: int) -> mmap.mmap | None:
        room = self.room()
        if least > room:
            return None
        size = max(least, min(_SLAB, room))
        with suppress(OSError), tempfile.TemporaryFile(dir=scratch_folder()) as file:
            # A write to a hole on a full disk would end the process.
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, size)
            slab = mmap.mmap(file.fileno(), size)
            self._slabs.add(slab)
            return slab
        return None


def scratch_folder() -> Path:
    """In the user's cache, since the folder for temporary files may itself be in RAM."""
    folder = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "jupyter_gpu")
    folder.mkdir(parents=True, exist_ok=True)
    return folder
