"""Tells cheaply that a micro-batch runs as an earlier one did, which was traced.

A trace costs each operator about as much as ten kernel launches. But PyTorch's functions run the
same operators whenever they get the same arguments. So while a micro-batch is traced, the functions
that it calls are written down, one line each:

    the function, its numbers, and for each tensor the line that made it or the object that it is

A later micro-batch of the same shapes is held to those lines, each before its function runs. At
the first that differs it stops, and is traced after all. So a transcript never decides that a call
may be split: it only saves the trace where that would find nothing new.

Whatever a line cannot describe leaves the transcript incomplete, and then it is not used: an
argument that is neither a tensor nor a constant, a function that is not PyTorch's, a subclass of
the user's. A tensor that was made out of sight is another object each time, and so never matches.
"""

from __future__ import annotations

import enum
import inspect
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from jupyter_gpu.fitting import capture
from jupyter_gpu.fitting.utils import internals, placeholder, pytree
from jupyter_gpu.fitting.verify.reads import Outdated
from jupyter_gpu.patching import Undo

_OF_TORCH = torch.dtype, torch.device, torch.layout, torch.memory_format
_CONSTANTS = frozenset([int, float, complex, str, type(None), type(...), *_OF_TORCH])
_TRUTHS = {False: object(), True: object()}  # as an index, True is not 1
_METADATA = placeholder.METADATA


class Departed(Outdated):
    """The micro-batch has left its transcript."""


class Transcript:
    """It holds no tensor."""

    def __init__(self) -> None:
        self.lines: list[Any] = []
        self.found: list[weakref.ref[Tensor]] = []  # weights and the like, in the order of use
        self.is_complete = False

    @contextmanager
    def written(self, inputs: list[Any]) -> Iterator[None]:
        writer = _Writer(self, inputs)
        with writer.on():
            yield
        self.is_complete = bool(self.lines) and writer.is_sure

    @contextmanager
    def followed(self, inputs: list[Any]) -> Iterator[None]:
        """Raises Departed, also if the forward has caught that or turned it into another error."""
        reader = _Reader(self, inputs)
        try:
            with reader.on():
                yield
        except Exception:
            if reader.is_sure:
                raise
        if not reader.is_sure or reader.position != len(self.lines):
            raise Departed


class _Describer(TorchFunctionMode):
    """Turns each call of a torch function into a line."""

    def __init__(self, transcript: Transcript, inputs: list[Any]) -> None:
        self.position, self.is_sure = 0, True
        self._lines, self._found, self._count = transcript.lines, transcript.found, 0
        # By id: the tensor, its name, and if the forward made it, its version at that time.
        self._known: dict[int, tuple[weakref.ref[Tensor], Any, int | None]] = {
            id(leaf): (weakref.ref(leaf), str(index), None)
            for index, leaf in enumerate(inputs)
            if isinstance(leaf, Tensor)
        }

    @contextmanager
    def on(self) -> Iterator[None]:
        with Undo(lambda: internals.remove_mode(self)):
            internals.insert_mode(self)
            yield

    def _take(self, line: Any) -> None:
        raise NotImplementedError

    def _find(self, tensor: Tensor) -> None:
        raise NotImplementedError

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _METADATA:
            return func(*args, **kwargs) if kwargs else func(*args)
        with internals.no_torch_function():
            named = (*kwargs, self._described(kwargs.values())) if kwargs else ()
            real = inspect.unwrap(func) if hasattr(func, "__wrapped__") else func  # as in a patch
            self._take((real, types, self._described(args), named))
        self.position += 1
        position = self.position
        result = func(*args, **kwargs) if kwargs else func(*args)
        tensors = (result,) if type(result) is Tensor else pytree.tensors_in(result)
        for index, tensor in enumerate(tensors):
            known = self._known.get(id(tensor))
            if known is None or known[0]() is not tensor:
                with internals.no_torch_function():
                    version = internals.version(tensor)
                self._known[id(tensor)] = weakref.ref(tensor), (position, index), version
        return result

    def _described(self, values: Any) -> list[Any]:
        found = []
        for value in values:
            kind = type(value)
            if kind in _CONSTANTS:
                found.append(value)
            elif kind is bool:
                found.append(_TRUTHS[value])
            elif isinstance(value, Tensor):
                known = self._known.get(id(value))
                if known is None or known[0]() is not value:
                    self._find(value)
                    self._count += 1
                    form = self._count, value.dtype, value.is_nested or value.shape
                    known = self._known[id(value)] = weakref.ref(value), form, None
                _, name, version = known  # which shows a write that was no torch function's
                writes = 0 if version is None else internals.version(value) - version
                found.append((name, value.requires_grad, writes))
            elif isinstance(value, tuple | list):
                found.append([kind, self._described(value)])
            elif kind is slice:
                found.append([kind, self._described((value.start, value.stop, value.step))])
            elif isinstance(value, int | float | str | enum.Enum):
                found.append([kind, value])
            else:
                self.is_sure = False
        return found


class _Writer(_Describer):
    def _take(self, line: Any) -> None:
        home = getattr(line[0], "__module__", None) or "torch"
        is_torchs = home.partition(".")[0] == "torch" and not internals.is_extension(line[0])
        self.is_sure &= is_torchs and not any(map(capture.is_users_class, line[1]))
        self._lines.append(line)

    def _find(self, tensor: Tensor) -> None:
        self._found.append(weakref.ref(tensor))


class _Reader(_Describer):
    def _take(self, line: Any) -> None:
        lines, position = self._lines, self.position
        if not (self.is_sure and position < len(lines) and lines[position] == line):
            self.is_sure = False
            raise Departed

    def _find(self, tensor: Tensor) -> None:
        if self._count >= len(self._found) or self._found[self._count]() is not tensor:
            self.is_sure = False
