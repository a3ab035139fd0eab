"""Puts a trace around a forward, with patches for what no dispatch mode sees."""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from jupyter_gpu.fitting import adapters, capture
from jupyter_gpu.fitting.batching import Collector, InTiles, Term, rows_of
from jupyter_gpu.fitting.utils import internals
from jupyter_gpu.fitting.utils.errors import CannotSplit, Reason
from jupyter_gpu.fitting.utils.modes import Settings
from jupyter_gpu.fitting.utils.placeholder import materialize
from jupyter_gpu.fitting.verify.reads import Path, listening
from jupyter_gpu.fitting.verify.record import GRAD_INPUT, GRAD_OUTPUT, LOSS, Node, Value
from jupyter_gpu.fitting.verify.trace import Trace
from jupyter_gpu.patching import Patched, Replaced, Undo

_READING = ("__int__", "__float__", "__index__", "tolist", "numpy", "__repr__")
_POINTING = ("data_ptr", "untyped_storage", "__dlpack__")
_HOOKING = ("register_hook", "retain_grad")
HOOKS = "its forward puts a hook on a gradient"
TAKES_AN_ADDRESS = "its forward hands the batch to a kernel outside PyTorch"


class Tracing(Collector):
    """`path` answers the reads of a micro-batch. Without it they get their own answers."""

    def __init__(
        self, trace: Trace, path: Path | None = None, figures: Collection[int] = ()
    ) -> None:
        super().__init__(figures)
        self.trace, self._path, self._tracer = trace, path, threading.get_ident()
        self._scalars: dict[int, Node | None] = {}  # from the inputs, each with its mask's tally

    @property
    def counts_scalars(self) -> bool:
        return True

    def note_scalar(self, position: int, scalar: Tensor) -> None:
        root = self.value_of(scalar).root
        if root.from_inputs and not (self.trace.is_hidden or capture.inside_checkpoint()):
            self._scalars[position] = root.tally

    def scalars(self) -> frozenset[int]:
        """The sums and means that may be figures for the whole batch, and were not collected."""
        return frozenset(i for i, tally in self._scalars.items() if not tally or tally.digest)

    @contextmanager
    def around(self) -> Iterator[None]:
        trace, data = self.trace, internals.tensor_method("data")
        patches: list[Any] = [(Tensor, "data", property(data.__get__, self._assigning(data)))]
        for names, look in (_READING, self._read), (_POINTING, self._point), (_HOOKING, self._hook):
            patches += [
                (Tensor, name, self._patched(getattr(Tensor, name), look)) for name in names
            ]
        patches += [(w.owner, w.name, self._whole(w)) for w in adapters.whole_functions()]
        patches.append((InTiles, "apply", self._in_tiles))
        with Undo(self._stop), Patched(patches), listening(self._forced_read):
            internals.insert_dispatch_mode(trace, lowest=False)
            yield

    def _stop(self) -> None:
        internals.remove_dispatch_mode(self.trace)

    def _sees(self) -> bool:
        trace = self.trace
        return trace.is_on and not trace.is_reading and threading.get_ident() == self._tracer

    def _patched(self, real: Any, look: Callable[[Tensor, Callable[[], Any]], Any]) -> Any:
        @functools.wraps(real)
        def method(tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
            if not self._sees() or capture.called_by_engine():
                return real(tensor, *args, **kwargs)
            return look(tensor, functools.partial(real, tensor, *args, **kwargs))

        return method

    def _whole(self, whole: adapters.Whole) -> Any:
        trace, name = self.trace, whole.name
        is_function = isinstance(whole.owner, type) and name == "apply"
        real = _applying(whole.owner) if is_function else getattr(whole.owner, name)

        @functools.wraps(real)
        def function(*args: Any, **kwargs: Any) -> Any:
            if not self._sees() or trace.is_hidden or trace.in_backward:
                return real(*args, **kwargs)
            args, kwargs = materialize((args, kwargs))
            if not (described := whole.describe(*args, **kwargs)):
                return real(*args, **kwargs)
            since = len(trace.nodes)
            with Replaced([(vars(trace), "is_hidden", True)]):
                result = real(*args, **kwargs)
            trace.note_whole(*described, result, since)
            return result

        return function

    def _in_tiles(self, work: Any, *tensors: Tensor) -> Any:
        """Its memory is none of a sample's, so it runs out of the trace's sight."""
        trace, real = self.trace, _applying(InTiles)
        if not self._sees():
            return real(work, *tensors)
        count, is_hollow = len(trace.roots), any(self.value_of(x).root.is_hollow for x in tensors)
        if is_hollow:  # only the trace can run that, and it takes no room
            work = replace(work, size=sys.maxsize, early=False)
        with Replaced([(vars(trace), "is_hidden" if is_hollow else "is_reading", True)]):
            result = real(work, *tensors)
        for root in trace.roots[count:]:
            root.is_counted = False
        trace.note_whole(
            "by_rows",
            _described(work.recipe, tensors) | {"rank": len(work.shape)},
            result,
            len(trace.nodes),
        )
        return result

    def value_of(self, tensor: Tensor) -> Value:
        with internals.no_torch_function():
            return self.trace.value_of(tensor)

    def _read(
        self, tensor: Tensor, read: Callable[[], Any], forced: bool = False, is_length: bool = False
    ) -> Any:
        trace, value = self.trace, self.value_of(tensor)
        if value.root.is_hollow:
            raise CannotSplit(Reason.TOO_LARGE)
        if trace.is_hidden:
            return read()
        # It may be on its way to a list or a log, which a second run would add to.
        is_figure = value.dtype != torch.bool and (
            value.dtype.is_floating_point or capture.called_by_user()
        )
        if value.root.from_inputs and is_figure and not is_length:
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

    def _forced_read(self, tensor: Tensor, read: Callable[[], Any], is_length: bool = False) -> Any:
        return self._read(tensor, read, True, is_length) if self._sees() else read()

    def _point(self, tensor: Tensor, point: Callable[[], Any]) -> Any:
        root = self.value_of(tensor).root
        if root.is_hollow:
            raise CannotSplit(Reason.TOO_LARGE)
        if root.from_inputs and not self.trace.is_hidden:
            self.trace.note_effect(TAKES_AN_ADDRESS)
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

    def term(self, options: dict[str, Any], by_class: bool, compute: Callable[[], Term]) -> Term:
        """A term is one event, since its sums are the engine's own to add up."""
        trace, operands, numbers = self.trace, list[tuple[str, Value]](), dict[str, Any]()
        for name, given in options.items():
            if rows := rows_of(given):  # its operands have the samples where it has them
                found = _described(rows.recipe, [x.value() for x in rows.recipe.operands])
                with internals.no_torch_function():
                    moved = [x.movedim(-1, rows.form.dim) for x in found["rows"]]
                operands += [(name, self.value_of(x)) for x in moved]
                operands += [("shared", self.value_of(x)) for x in found["shared"]]
                numbers[name] = found["recipe"]
            elif isinstance(given, Tensor):
                operands.append((name, self.value_of(materialize(given))))
            else:
                numbers[name] = given
        with Replaced([(vars(trace), "is_hidden", True)]):
            term = compute()
        results = [self.value_of(term.total), self.value_of(term.divisor)]
        trace.note_event(LOSS, operands, results, by_class=by_class, options=list(numbers.items()))
        return term

    def function(self, apply: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Runs a custom Function, and then its backward at once, while it has what it saved."""
        args = materialize(args)
        trace, inputs = self.trace, [x for x in args if isinstance(x, Tensor)]
        if not trace.is_hidden and any(self.value_of(x).root.is_hollow for x in inputs):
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
        if nodes and not (trace.in_backward or trace.is_hidden):
            uncounted: list[Any] = [
                (vars(trace), "in_backward", True),
                (vars(self), "_thread", None),
            ]
            with Replaced(uncounted), Settings(grad=False).applied():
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


def _applying(kind: Any) -> Callable[..., Any]:
    """The Function's `apply` as it is at the time of each call, past the patch on its own class."""
    return lambda *args, **kwargs: super(kind, kind).apply(*args, **kwargs)


def _described(recipe: Any, tensors: Any) -> dict[str, Any]:
    pairs = list(zip(recipe.operands, tensors, strict=True))
    return {
        "rows": [tensor for operand, tensor in pairs if operand.by_row],
        "shared": [tensor for operand, tensor in pairs if not operand.by_row],
        "recipe": str(recipe),
    }
