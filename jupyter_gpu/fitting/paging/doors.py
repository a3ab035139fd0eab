"""The ways to a storage's memory that pass no dispatch mode."""

from __future__ import annotations

import functools
import itertools
import os
import sys
import traceback
import weakref
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from types import FrameType
from typing import Any

import torch
import torch.utils.dlpack
from torch import Tensor

from jupyter_gpu.fitting.paging.mode import PagingMode
from jupyter_gpu.fitting.paging.store import STATE, WEIGHTS, Page, Tier
from jupyter_gpu.fitting.utils import host, internals, pytree
from jupyter_gpu.patching import Patch

_COPYING = ("tolist", "__repr__", "__deepcopy__")  # done with the memory when they return
_POINTING = ("data_ptr", "const_data_ptr")
_SHARING = ("numpy", "__dlpack__", "share_memory_")  # for good
# These ask for the storage of all that they save, only to tell which are shared.
_SAVERS = (
    "safetensors.",
    "huggingface_hub.",
    "transformers.modeling_utils.",
    "transformers.pytorch_utils.",
    "accelerate.utils.modeling.",
)
# The rest of these libraries only compares the addresses of weights and optimizer state. That of an
# activation it may hand to a kernel.
_ONLY_LOOKING = ("jupyter_gpu.", "transformers.", "accelerate.", "peft.", "diffusers.")
_ALL_TIERS = frozenset(Tier)
_WEIGHTS_AND_STATE = WEIGHTS.union(STATE)
_CONSTRUCTORS = (
    *((torch, name) for name in ("tensor", "as_tensor", "asarray")),
    (Tensor, "new_tensor"),
)
_NEW_STORAGES = ("clone", "to", "cuda")  # as `deepcopy` and `torch.load` make them


class Doors:
    """Each brings the storage back, and pins it for as long as its address may be in use.

    A custom autograd Function may hand anything that it is given or makes to a kernel of its own,
    so all that stays until it returns. An address taken within an operator or a `torch.save` holds
    for that, and any other until `unpin`.
    """

    def __init__(self, mode: PagingMode) -> None:
        self._mode = mode
        self._pointed_at: list[Page] = []
        self._patches: list[Patch] = []
        self._homes: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()

    def open(self) -> None:
        self._mode.around_native_code = self.scope
        wrappers: list[tuple[Any, str, Callable[[Any], Any]]] = [
            *((Tensor, name, self._copying) for name in _COPYING),
            *(
                (Tensor, name, self._showing_the_address)
                for name in _POINTING
                if hasattr(Tensor, name)
            ),
            *((Tensor, name, self._sharing) for name in _SHARING),
            (torch, "to_dlpack", self._sharing),
            (torch.utils.dlpack, "to_dlpack", self._sharing),
            *((torch.UntypedStorage, name, self._allocating) for name in _NEW_STORAGES),
            *((torch.UntypedStorage, x, self._filing) for x in internals.STORAGE_FILE_METHODS),
            (Tensor, "untyped_storage", self._showing_the_storage),
            (Tensor, "__reduce_ex__", self._pickling),
            *((torch.serialization, name, self._saving) for name in internals.SAVING_FUNCTIONS),
            (torch.serialization, "location_tag", self._naming_the_device),
            *((owner, name, self._backward) for owner, name in internals.function_backwards()),
        ]
        for owner, name, wrap in wrappers:
            real = getattr(owner, name)
            self._patch(owner, name, functools.wraps(real)(wrap(real)))
        interface = vars(Tensor)["__cuda_array_interface__"].fget
        self._patch(Tensor, "__cuda_array_interface__", property(self._sharing(interface)))

    def open_constructors(self) -> None:
        """These allocate past the mode. Compilers know them by identity, so it takes an OOM."""
        for owner, name in () if self._has("tensor") else _CONSTRUCTORS:
            real = getattr(owner, name)
            self._patch(owner, name, functools.wraps(real)(self._allocating(real)))

    def open_numbers(self) -> None:
        """`torch.tensor([loss])` reads its entries with all modes off. A scalar is never away."""
        if self._has("__float__"):
            return
        for name in ("__float__", "__int__", "__index__", "__bool__", "__complex__"):
            real = getattr(Tensor, name)
            self._patch(Tensor, name, functools.wraps(real)(self._copying(real)))

    def open_writers(self) -> None:
        """Once a file may be a weight's place."""
        library = sys.modules.get("safetensors.torch")
        if library and not self._has("serialize_file"):
            self._patch(library, "serialize_file", self._overwriting(library.serialize_file))

    def _overwriting(self, real: Any) -> Any:
        def serialize_file(tensors: Any, filename: Any, *args: Any, **kwargs: Any) -> Any:
            with suppress(FileNotFoundError), internals.no_modes(), self._mode.lock:
                self._mode.store.leave_file(os.stat(filename))
            return real(tensors, filename, *args, **kwargs)

        return serialize_file

    def _saving(self, real: Any) -> Any:
        """What `torch.save` has collected stays until it is written, whatever other threads do."""

        def save(*args: Any, **kwargs: Any) -> Any:
            local, pins = self._mode.local, list[Page]()
            outer = local.saving
            try:
                local.saving = pins if outer is None else outer
                return real(*args, **kwargs)
            finally:
                local.saving = outer
                self._mode.unpin(pins)

        return save

    def _naming_the_device(self, real: Any) -> Any:
        """A tensor that is saved from its copy is loaded to the card, like the others."""
        return lambda storage: self._homes.get(storage) or real(storage)

    def _allocating(self, real: Any) -> Any:
        def construct(*args: Any, **kwargs: Any) -> Any:
            return self._mode.retrying(functools.partial(real, *args, **kwargs))

        return construct

    def _patch(self, owner: Any, name: str, new: Any) -> None:
        if not isinstance(new, property):
            internals.hidden_from_the_compiler(new)
        self._patches.append(Patch(owner, name, new))
        self._patches[-1].apply()

    def _has(self, name: str) -> bool:
        return any(patch.name == name for patch in self._patches)

    def close(self) -> None:
        self._mode.around_native_code = nullcontext
        while self._patches:
            self._patches[-1].take_back()
            self._patches.pop()

    def unpin(self) -> None:
        self._mode.unpin(self._pointed_at)

    def _serves_a_kernel(self) -> bool:
        """Whether a kernel has started this thread. Its operands are pinned already."""
        return self._mode.local.serves_a_kernel

    def _hold(self, tensors: Iterable[Tensor], pins: list[Page], may_write: bool = True) -> None:
        mode = self._mode
        if self._serves_a_kernel():
            return
        if mode.is_in_a_kernel:
            # Its operands are pinned, and its temporaries are no pages. It may know of others.
            if not mode.store.away:
                return
            arrays = (x for x in map(internals.unwrapped, tensors) if host.is_array(x))
            tensors = [x for x in arrays if mode.store.find(internals.storage_of(x))]
        elif mode.books.above and mode.is_on:
            tensors = [internals.unwrapped(tensor) for tensor in tensors]
            with internals.no_torch_function():
                mode.books.above.expose(tensors, may_write)
        with internals.no_modes(), mode.lock:
            found = (mode.books.page_of(internals.unwrapped(x)) for x in tensors if mode.is_on)
            pages = [page for page in found if page]
            for page in pages:
                pins.append(page)
                page.pins += 1
            for page in pages:
                mode.retries.insist_on(page)
                if may_write and not mode.is_in_a_kernel:
                    mode.store.forget_backing(page)

    @contextmanager
    def scope(self, tensors: Iterable[Tensor], may_write: bool = True) -> Iterator[None]:
        """Within it, these tensors and those that this thread makes stay on the device."""
        local, pins = self._mode.local, list[Page]()
        outer = local.scope
        try:
            self._hold(tensors, pins, may_write)
            local.scope = pins
            yield
        finally:
            local.scope = outer
            self._mode.unpin(pins)

    def _copying(self, real: Any) -> Any:
        def method(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            with self.scope([tensor], may_write=False):
                return real(tensor, *args, **kwargs)

        return method

    def _filing(self, real: Any) -> Any:
        def method(storage: torch.UntypedStorage, *args: Any) -> Any:
            with self.scope([host.as_bytes(storage, storage.device)]):
                return real(storage, *args)

        return method

    def _pointing(self, real: Any) -> Any:
        def method(tensor: Tensor) -> Any:
            local = self._mode.local
            pins = local.operator, local.scope, local.saving
            self._hold([tensor], next((p for p in pins if p is not None), self._pointed_at))
            return real(tensor)

        return method

    def _sharing(self, real: Any) -> Any:
        def method(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if real.__name__ == "share_memory_" and tensor.is_cuda:  # for which it does nothing
                return tensor
            if real.__name__ == "numpy" and tensor.is_cuda:  # at most a copy, by an operator
                return real(tensor, *args, **kwargs)
            self._hold([tensor], [])
            return real(tensor, *args, **kwargs)

        return method

    def _pickling(self, real: Any) -> Any:
        def method(tensor: Tensor, protocol: int) -> Any:
            # `copy.copy` shares the storage. It comes here by way of any `__torch_function__`.
            callers = (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
            if not self._mode.store.away or "copy." in map(_module_of, callers):
                return real(tensor, protocol)
            values = self._where_it_lies(tensor, _ALL_TIERS)
            if values is not tensor:  # all else that a pickle keeps of a tensor
                with internals.no_modes():
                    values = values.as_subclass(type(tensor)).requires_grad_(tensor.requires_grad)
                vars(values).update(vars(tensor))
            return real(values, protocol)

        return method

    def around_function(
        self, kind: type, tensors: Iterable[Tensor], is_backward: bool
    ) -> AbstractContextManager[None]:
        """For the forward or the backward of a custom autograd Function."""
        if internals.is_checkpoint(kind):
            return nullcontext()
        above, scope = self._mode.books.above, self.scope(tensors)
        return above.around_function(kind, is_backward, scope) if above else scope

    def _showing_the_storage(self, real: Any) -> Any:
        """safetensors asks for every storage before it saves any, to find those that are shared."""
        pointing = self._pointing(real)

        def method(tensor: Tensor) -> Any:
            caller = sys._getframe(1)
            if not internals.in_optimizer_step(caller):  # else only a saver wants optimizer state
                tensor = self._where_it_lies(tensor, _only_looked_at_by(caller) or STATE)
            return pointing(tensor)

        return method

    def _showing_the_address(self, real: Any) -> Any:
        """It has to agree with the address of the storage, with which savers compare it."""
        pointing = self._pointing(real)

        def method(tensor: Tensor) -> Any:
            if self._mode.store.away and (tiers := _only_looked_at_by(sys._getframe(1))):
                tensor = self._where_it_lies(tensor, tiers)
            return pointing(tensor)

        return method

    def _where_it_lies(self, tensor: Tensor, tiers: Collection[Tier]) -> Tensor:
        """Its copy, if it is away and of those tiers. A checkpoint may not fit on the card."""
        mode = self._mode
        if self._serves_a_kernel() or not (mode.is_on and mode.store.away):
            return tensor
        if mode.books.above and not mode.is_in_a_kernel:  # a write to it may be pending
            with internals.no_torch_function():
                mode.books.above.expose([internals.unwrapped(tensor)], may_write=False)
        with internals.no_modes(), mode.lock:
            page = mode.books.page_of(internals.unwrapped(tensor))
            if page is None or page.tier not in tiers:
                return tensor
            if (values := mode.store.on_host(tensor)) is None:
                return tensor
            mode.store.wait()
            self._homes[internals.storage_of(values)] = str(tensor.device)
            return values

    def _backward(self, real: Any) -> Any:
        def method(node: Any, *args: Any) -> Any:
            kept = itertools.chain(
                pytree.tensors_in((args, vars(node))), internals.peek_saved(node)
            )
            with self.around_function(type(node), kept, is_backward=True):
                return real(node, *args)

        return method


def _only_looked_at_by(caller: FrameType) -> Collection[Tier]:
    """The tiers of which that caller is known to use no address on the card."""
    module = _module_of(caller)
    if module.startswith(_SAVERS):
        return _ALL_TIERS
    return _WEIGHTS_AND_STATE if module.startswith(_ONLY_LOOKING) else ()


def _module_of(frame: FrameType) -> str:
    """With a dot at its end, so that a prefix matches only whole names."""
    return f"{frame.f_globals.get('__name__')}."
