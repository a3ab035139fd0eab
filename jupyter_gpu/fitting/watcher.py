"""The tensor operations between a model call and its backward: the loss, above all.

A function mode sees each one. Those that need a gradient go on the tape, so that they can be
redone. One that runs out of memory is tried again under the pager, and failing that goes to
recovery.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from jupyter_gpu.fitting import recording
from jupyter_gpu.fitting.microbatch import Context
from jupyter_gpu.fitting.recording import DataAliases, Operation, Tape
from jupyter_gpu.fitting.recovery import Recovery
from jupyter_gpu.fitting.runner import Runner
from jupyter_gpu.fitting.utils import cards, interception, internals, placeholder, pytree
from jupyter_gpu.fitting.utils.errors import is_oom
from jupyter_gpu.fitting.utils.report import Where
from jupyter_gpu.oom import clear_frames

Place = tuple[Where, str | None]  # of an OOM, with the model's name

_GRAD: Any = Tensor.grad
_TRIVIAL = placeholder.METADATA | {
    _GRAD.__get__,
    _GRAD.__set__,
    Tensor.__hash__,
    internals.SET_GRAD_MODE,
}
_HOOKING = (Tensor.register_hook, Tensor.retain_grad)
_is_compiling, _is_traced = torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling


class Watcher(TorchFunctionMode):
    def __init__(
        self,
        context: Context,
        tape: Tape,
        runner: Runner,
        recovery: Recovery,
        place: Callable[[], Place],
    ) -> None:
        self._journal, self._last_chunk = context.journal, context.last_chunk
        self._tape, self._runner, self._recovery, self._place = tape, runner, recovery, place
        self._thread, self._data = threading.get_ident(), DataAliases()
        self.is_on = False  # a pause leaves this as it is

    def pause(self) -> None:
        """Turns the patches off too."""
        interception.listener = 0
        if self.is_on:
            internals.remove_mode(self)

    def resume(self, is_on: bool) -> None:
        self.is_on = is_on
        if is_on:
            internals.insert_mode(self)
        interception.listener = self._thread

    def close(self) -> None:
        interception.listener = 0
        internals.remove_mode(self)
        self.is_on = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            _is_traced()
            or func in _TRIVIAL
            or interception.listener != self._thread
            or _is_compiling()
        ):
            return func(*args, **kwargs) if kwargs else func(*args)
        if len(types) > 1 and placeholder.Lazy in types and set(types) - {placeholder.Lazy, Tensor}:
            # Another subclass may get there first, and take the placeholder for a plain tensor.
            args, kwargs = placeholder.materialize((args, kwargs))
        return self.operate(func, args, kwargs or {})

    def operate(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A tensor operation outside the models. The mode is off while this runs."""
        try:
            interception.listener = 0
            if function in _HOOKING:
                args = placeholder.materialize(args)
                result = function(*args, **kwargs)
                recording.watch_hook(function, args[0], result)
                return result
            entry = None
            if (
                torch.is_grad_enabled()
                and _needs_gradient(args, kwargs)
                and not cards.is_capturing()
            ):
                entry = Operation(function, args, kwargs, self._tape.margin)
            if waiting := self._runner.waiting:
                name, operands = (
                    getattr(function, "__name__", ""),
                    pytree.tensors_in((args, kwargs)),
                )
                if recording.changes_in_place(name, kwargs) or waiting.is_affected_by(
                    name, [*operands]
                ):
                    self._runner.settle()
            since = internals.next_sequence_number()
            collectives = internals.collectives_so_far()
            try:
                result = function(*args, **kwargs)
            except RuntimeError as error:
                result = self._operation_failed(function, args, kwargs, entry, error, collectives)
            if self._last_chunk.measuring:
                self._last_chunk.note(result)
            if args and (entry is None or function in recording.THROUGH_DATA):
                self._data.watch(function, args[0], result, kwargs)
            if entry is not None and not entry.released:
                entry.is_scalar = type(result) is Tensor and not result.dim()
                if internals.collectives_so_far() != collectives:
                    entry.flaw = "the loss exchanges data with other processes"
                if recording.attach(entry, entry.results(result, args), since):
                    self._tape.add(entry)
            return result
        finally:
            interception.listener = self._thread

    def _operation_failed(
        self,
        function: Any,
        args: Any,
        kwargs: Any,
        entry: Any,
        error: RuntimeError,
        collectives: int,
    ) -> Any:
        name = getattr(function, "__name__", "")
        if not is_oom(error) or internals.collectives_so_far() != collectives:
            raise error
        # Any other writes to a tensor only once it has all the memory that it needs.
        half_done = name.startswith(("_foreach", "_fused")) and name.endswith("_")
        if not (
            half_done or name in ("batch_norm", "instance_norm")
        ) and self._runner.guard.take_over(error):
            self._journal.oom(error, *self._place())
            clear_frames(error)
            if entry is not None and entry.rng_state:
                entry.rng_state.restore()
            try:
                return function(*args, **kwargs)
            except RuntimeError as again:
                return self._operation_failed(function, args, kwargs, entry, again, collectives)
        if recording.changes_in_place(name, kwargs) or self._place()[0] != "loss":
            raise error
        operands = list(pytree.tensors_in((args, kwargs)))
        return self._recovery.operation(lambda: function(*args, **kwargs), entry, operands, error)


def _needs_gradient(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if args and type(args[0]) is Tensor and args[0].requires_grad:
        return True
    return any(tensor.requires_grad for tensor in pytree.tensors_in((args, kwargs)))
