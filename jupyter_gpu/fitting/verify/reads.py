"""Holds a micro-batch to the branches that the whole batch takes.

`if mask.any():` is a question about the whole batch. A micro-batch is told the answer that the
proof has, whatever its own. That answer was right if, and only if, the micro-batches' own answers
combine to it. If it was not, the call starts over under the proof for the other answer. The length
to which a packed sequence is padded is such a question too.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jupyter_gpu.fitting import capture
from jupyter_gpu.fitting.utils import internals
from jupyter_gpu.patching import Patched, Undo

_FORCED = ("__bool__", "item")
Listener = Callable[..., Any]  # like `Path.answer`

_listeners: dict[int, tuple[Listener, int]] = {}  # by thread, with the backward that it is in


class Read(NamedTuple):
    """A value that the forward read, and how the micro-batches' own combine to it."""

    answer: Any
    combine: (
        Callable[..., Any] | None
    )  # max for any(), min for all(), None if the samples have no say


class Outdated(Exception):
    """This call is not like the one that was proven. Its first answers may be known."""

    def __init__(self, answers: tuple[Any, ...] | None = None) -> None:
        super().__init__()
        self.answers = answers


class Path:
    """Follows the micro-batches of one pass through the reads of a proof."""

    def __init__(self, reads: tuple[Read, ...]) -> None:
        self._reads, self._position = reads, 0
        self._own: dict[int, Any] = {}  # the answers so far, combined
        self._other: Outdated | None = None  # kept, since the forward might catch it

    @contextmanager
    def followed(self) -> Iterator[None]:
        self.begin()
        with listening(self.answer, any(type(read.answer) is int for read in self._reads)):
            yield
        self.finish()

    def begin(self) -> None:
        """Before one micro-batch. An OOM may have cut the last one short."""
        self._position = 0

    def finish(self) -> None:
        if self._other or self._position != len(self._reads):
            raise self._other or Outdated()

    def answer(self, _: Tensor, read: Callable[[], Any], is_length: bool = False) -> Any:
        position, own = self._position, read()
        self._position += 1
        if position >= len(self._reads):
            self._other = Outdated()
            raise self._other
        expected = self._reads[position]
        if expected.combine:
            self._own[position] = expected.combine(own, self._own.get(position, own))
            own = expected.combine(own, expected.answer)
        if repr(own) != repr(expected.answer):
            self._other = self._turning(position, own)
            raise self._other
        return expected.answer

    def _turning(self, position: int, answer: Any) -> Outdated:
        return Outdated((*(read.answer for read in self._reads[:position]), answer))

    def confirm(self) -> None:
        """After all micro-batches."""
        for position, own in sorted(self._own.items()):
            if own != self._reads[position].answer:
                raise self._turning(position, own)


def _intercepted(real: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
    @functools.wraps(real)
    def read(tensor: Tensor) -> Any:
        thread = threading.get_ident()
        listener = _listeners.pop(thread, None)  # a subclass or a mode comes through here twice
        if listener is None:
            return real(tensor)
        try:
            if internals.running_backward() != listener[1] or capture.called_by_engine():
                return real(tensor)
            return listener[0](tensor, functools.partial(real, tensor))
        finally:
            _listeners[thread] = listener

    return read


def _padding(real: Callable[..., Any]) -> Callable[..., Any]:
    def pad(data: Tensor, sizes: Tensor, batch_first: bool, value: float, length: int) -> Any:
        listener, backward = _listeners.get(threading.get_ident(), (None, 0))
        if listener and internals.running_backward() == backward:
            length = listener(sizes, lambda own=length: int(own), is_length=True)
        return real(data, sizes, batch_first, value, length)

    return pad


@functools.cache
def _patches(may_compile: bool) -> list[tuple[Any, str, Any]]:
    """A function mode would slow every operator."""
    hide: Any = torch.compiler.disable if may_compile else lambda function: function
    return [(Tensor, name, hide(_intercepted(internals.tensor_method(name)))) for name in _FORCED]


@contextmanager
def listening(listener: Listener, lengths: bool = True) -> Iterator[None]:
    """Within it, the listener answers this thread's `bool(tensor)` and `tensor.item()`."""
    thread = threading.get_ident()
    padding = [(*internals.PAD_PACKED, _padding(getattr(*internals.PAD_PACKED)))] if lengths else []
    with (
        Undo(lambda: _listeners.pop(thread, None)),
        Patched(_patches(internals.compiler_is_loaded()) + padding),
    ):
        _listeners[thread] = listener, internals.running_backward()
        yield
