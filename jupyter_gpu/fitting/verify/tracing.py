"""Puts a trace around a forward, with patches for what no dispatch mode sees."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from jupyter_gpu.fitting import capture
from jupyter_gpu.fitting.batching import Term
from jupyter_gpu.fitting.utils import internals
from jupyter_gpu.fitting.utils.errors import CannotSplit, Reason
from jupyter_gpu.fitting.utils.modes import Settings
from jupyter_gpu.fitting.verify.reads import Path, listening
from jupyter_gpu.fitting.verify.record import GRAD_INPUT, GRAD_OUTPUT, LOSS, Value
from jupyter_gpu.fitting.verify.trace import Trace
from jupyter_gpu.patching import Patched, Replaced, Undo

_READING = ("__int__", "__float__", "__index__", "tolist", "numpy", "__repr__")
_POINTING = ("data_ptr", "untyped_storage", "__dlpack__")
_HOOKING = ("register_hook", "retain_grad")
HOOKS = "its forward puts a hook on a gradient"


class Tracing:
    """`path` answers the reads of a micro-batch. Without it they get their own answers."""

    def __init__(self, trace: Trace, path: Path | None = None) -> None:
        self.trace, self._path, self._thread = trace, path, threading.get_ident()

    @contextmanager
    def around(self) -> Iterator[None]:
        trace, data = self.trace, internals.tensor_method("data")
        patches: list[Any] = [(Tensor, "data", property(data.__get__, self._assigning(data)))]
        for names, look in (_READING, self._read), (_POINTING, self._point), (_HOOKING, self._hook):
            patches += [
                (Tensor, name, self._patched(getattr(Tensor, name), look)) for name in names
            ]
        with Undo(self._stop), Patched(patches), listening(self._forced_read):
            internals.insert_dispatch_mode(trace, lowest=False)
            yield

    def _stop(self) -> None:
        internals.remove_dispatch_mode(self.trace)

    def _sees(self) -> bool:
        trace = self.trace
        return trace.is_on and not trace.is_reading and threading.get_ident() == self._thread

    def _patched(self, real: Any, look: Callable[[Tensor, Callable[[], Any]], Any]) -> Any:
        @functools.wraps(real)
        def method(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if not self._sees() or capture.called_by_engine():
                return real(tensor, *args, **kwargs)
            return look(tensor, functools.partial(real, tensor, *args, **kwargs))

        return method

    def value_of(self, tensor: Tensor) -> Value:
        with internals.no_torch_function():
            return self.trace.value_of(tensor)

    def _read(self, tensor: Tensor, read: Callable[[], Any], forced: bool = False) -> Any:
        trace, value = self.trace, self.value_of(tensor)
        if value.root.is_hollow:
            raise CannotSplit(Reason.TOO_LARGE)
        # It may be on its way to a list or a log, which a second run would add to.
        is_figure = value.dtype != torch.bool and (
            value.dtype.is_floating_point or capture.called_by_user()
        )
        if value.root.from_inputs and is_figure:
            trace.note_effect("its forward reads a number from the batch")
        try:
            trace.is_reading = True
            answer = self._path.answer(tensor, read) if forced and self._path else read()
        finally:
            trace.is_reading = False
        if trace.strict:
            trace.note_read([value], answer, forced)
            if forced and value.root.from_inputs and capture.inside_checkpoint():
                raise CannotSplit("its forward takes a decision inside a checkpoint")
        return answer

    def _forced_read(self, tensor: Tensor, read: Callable[[], Any]) -> Any:
        return self._read(tensor, read, forced=True) if self._sees() else read()

    def _point(self, tensor: Tensor, point: Callable[[], Any]) -> Any:
        root = self.value_of(tensor).root
        if root.is_hollow:
            raise CannotSplit(Reason.TOO_LARGE)
        if root.from_inputs:
            self.trace.note_effect("its forward hands the batch to a kernel outside PyTorch")
        return point()

    def _hook(self, _: Tensor, hook: Callable[[], Any]) -> Any:
        self.trace.note_effect(HOOKS)
        return hook()

    def _assigning(self, data: Any) -> Callable[[Tensor, Tensor], None]:
        def assign(tensor: Tensor, values: Tensor) -> None:
            if self._sees():
                self.trace.note_effect("its forward assigns to a tensor's .data")
            data.__set__(tensor, values)

        return assign

    def loss(self, options: dict[str, Any], by_class: bool, compute: Callable[[], Term]) -> Term:
        """A built-in loss is one event, since its sums are the engine's own to add up."""
        trace = self.trace
        operands = [(k, self.value_of(x)) for k, x in options.items() if isinstance(x, Tensor)]
        try:
            trace.is_hidden = True
            term = compute()
        finally:
            trace.is_hidden = False
        numbers = {k: x for k, x in options.items() if not isinstance(x, Tensor)}
        results = [self.value_of(term.total), self.value_of(term.divisor)]
        trace.note_event(LOSS, operands, results, by_class=by_class, **numbers)
        return term

    def function(self, apply: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Runs a custom Function, and then its backward at once, while it has what it saved."""
        trace, inputs = self.trace, [x for x in args if isinstance(x, Tensor)]
        if any(self.value_of(tensor).root.is_hollow for tensor in inputs):
            raise CannotSplit(Reason.TOO_LARGE)  # it might read them past the dispatcher
        kept: list[Tensor] = []

        def pack(tensor: Tensor) -> int:
            trace.note_saved(tensor)
            kept.append(tensor.detach())
            return len(kept) - 1

        with torch.autograd.graph.saved_tensors_hooks(pack, kept.__getitem__):
            result = apply(*args, **kwargs)
        outputs = result if isinstance(result, tuple) else (result,)
        nodes = [x.grad_fn for x in outputs if isinstance(x, Tensor) and x.grad_fn]
        if nodes and not trace.in_backward:
            with Replaced([(vars(trace), "in_backward", True)]), Settings(grad=False).applied():
                self._backward(nodes[0], args, outputs)
        kept.clear()
        return result

    def _backward(self, node: Any, args: Any, outputs: tuple[Any, ...]) -> None:
        grad_outputs = [torch.zeros_like(x) if isinstance(x, Tensor) else None for x in outputs]
        for output, gradient in zip(outputs, grad_outputs, strict=True):
            if gradient is not None:
                operand = [("self", self.value_of(output))]
                self.trace.note_event(GRAD_OUTPUT, operand, [self.value_of(gradient)])
        found = node.apply(*grad_outputs)
        for arg, gradient in zip(
            args, found if isinstance(found, tuple) else (found,), strict=False
        ):
            if isinstance(arg, Tensor) and arg.requires_grad and gradient is not None:
                pair = [("self", self.value_of(arg)), ("gradient", self.value_of(gradient))]
                self.trace.note_event(GRAD_INPUT, pair, [])
