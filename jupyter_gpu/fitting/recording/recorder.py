"""Sees each operator above the pager, and records it or runs it now.

a view                              needs no data, also on a pending storage
an operand is pending               recorded, if it has a form
its results are large, in a step    recorded, if it has a form
anything else                       runs now, once its pending operands have been computed

An operator has a *form* if the shapes of its results follow from those of its operands.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from types import CodeType
from typing import Any

import torch
from torch import Tensor, is_inference_mode_enabled

from jupyter_gpu.fitting.execution import Executor
from jupyter_gpu.fitting.operators import (
    Operator,
    flat_tensors,
    is_foreign,
    named_tensors,
    operator_of,
    results_in,
)
from jupyter_gpu.fitting.paging import PagingMode
from jupyter_gpu.fitting.programs import View
from jupyter_gpu.fitting.recording.collectives import HeldReductions
from jupyter_gpu.fitting.recording.forms import (
    Form,
    Forms,
    can_be_recorded,
    is_plain,
    is_written,
)
from jupyter_gpu.fitting.recording.history import History
from jupyter_gpu.fitting.recording.in_place import FreshZeros
from jupyter_gpu.fitting.recording.native import NativeKernels
from jupyter_gpu.fitting.recording.pending import Storages
from jupyter_gpu.fitting.recording.record import Node, Value
from jupyter_gpu.fitting.recording.replacements import ALWAYS, is_better_as_it_is, replacements
from jupyter_gpu.fitting.recording.selections import Selections
from jupyter_gpu.fitting.recording.shortcuts import Shortcuts, Usual
from jupyter_gpu.fitting.recording.strides import RealStrides
from jupyter_gpu.fitting.recording.views import Views
from jupyter_gpu.fitting.utils import cards, errors, internals, pytree
from jupyter_gpu.fitting.utils.errors import FitbatchError
from jupyter_gpu.fitting.utils.internals import restrided, storage_of
from jupyter_gpu.fitting.utils.interrupts import held_back

aten = torch.ops.aten

_WORTH_RECORDING = 1 << 11  # bytes of a result whose operands all have their data
_READING_NO_DATA = {"is_same_size", "_has_compatible_shallow_copy_type"}
# These take only a shape from their operand, if they have one. By the name of their fill value.
_FILLING = {
    f"{prefix}{name}{suffix}": value
    for name, value in {
        "empty": None,
        "empty_strided": None,
        "zeros": 0,
        "ones": 1,
        "full": ...,
    }.items()
    for prefix, suffix in (("", ""), ("new_", ""), ("", "_like"))
}
_LIBRARIES = f"{Path(torch.__file__).parent}{os.sep}", f"{Path(__file__).parents[2]}{os.sep}"
_DRAWING_LIKE = {"rand_like", "randn_like", "randint_like"}
_SELECTING = {"nonzero", "masked_select", "_unique2", "unique_dim", "torchvision::nms"}


class Recorder:
    """The pager's mode hands it every operator. Threads share it, one at a time."""

    def __init__(
        self,
        mode: PagingMode,
        native_kernels: NativeKernels,
        compute: Callable[[list[Value]], None],
    ) -> None:
        """`compute` gives pending values their data."""
        self.is_recording = False  # whether a step that will not fit is under way
        self.lock = threading.RLock()
        self.executor = Executor(mode)
        self.storages = Storages(mode, self.executor)
        self.history = History()
        self.reductions = HeldReductions(self._run_now)
        self.has_varying_shapes = False  # whether values have decided a shape, in a real step
        self._native_kernels = native_kernels
        self.when_too_large: Callable[[], None] = lambda: None  # it may start recording
        self._mode = mode
        self._compute = compute
        self._selections = Selections(self.storages)
        self._replacements = replacements(self._now, self._selections)
        self._views = Views()
        self._real_strides = RealStrides()
        self._zeros = FreshZeros()
        self._shortcuts = Shortcuts()
        self._forms: Forms | None = None  # made once needed, since that imports much

    @property
    def can_take_over(self) -> bool:
        is_native = self._native_kernels.were_seen or self._mode.is_in_a_scope
        return self.history.is_on and not (is_native or self.executor.is_running)

    def is_empty(self, storage: torch.UntypedStorage) -> bool:
        return self.storages.is_empty(storage)

    def expose(self, tensors: Iterable[Tensor], may_write: bool) -> None:
        """For a door, through which their memory is about to be used."""
        storages = [storage_of(tensor) for tensor in tensors if is_plain(tensor)]
        for storage in storages if may_write else ():
            self._native_kernels.address_was_taken(storage)
            self.history.note_write([storage])
        pending, read = self.storages.pending, self.storages.read if may_write else {}
        if any(id(storage) in pending or id(storage) in read for storage in storages):
            with self.lock, internals.below_autograd():
                self._give_data(storages)
                for storage in storages if may_write else ():
                    self.storages.before_a_write(storage)

    @contextmanager
    def around_function(
        self, kind: type, is_backward: bool, scope: AbstractContextManager[None]
    ) -> Iterator[None]:
        """Within `scope`, operands have their data, and no operator is recorded."""
        if self._native_kernels.consists_of_operators(kind, is_backward):
            yield
        else:
            with scope, self._native_kernels.trial(kind, is_backward):
                yield

    def drop_activations(self) -> None:
        """Makes pending what the step has made for real, as far as that can be computed again."""
        with self.lock, internals.below_autograd(), held_back():
            history, self.history = self.history, History()
            for twin, storage in history.twins(self):
                if self._mode.nbytes_of(storage) >= _WORTH_RECORDING:
                    self.storages.take_the_place_of(twin, storage)

    def record_again(self, func: Any, given: dict[str, Any]) -> Any:
        """A call that has run before. None if it cannot be recorded."""
        operator = operator_of(func)
        given = {name: given[name] for name in operator.arguments if name in given}
        form = self._form_of(func, operator, (), given)
        return form and self._record(form, flat_tensors(given.values()))

    def laid_out(self, tensor: Tensor, layout: View) -> Tensor:
        """A pending tensor with those strides, which a kernel may have chosen for itself."""
        if View.of(tensor) == layout:
            return tensor
        assert self._forms is not None
        (result,) = self._add_node(self._forms.of_empty(layout, tensor.device), [])
        if self.record_again(aten.copy_.default, {"self": result, "src": tensor}) is None:
            raise FitbatchError(f"a tensor of {list(tensor.shape)} could not be copied")
        return result

    def _form_of(self, func: Any, operator: Operator, args: Any, kwargs: Any) -> Form | None:
        """None if the operator has to run at once."""
        self._forms = self._forms or Forms(self._real_strides.corrected)
        form = self._forms.of(func, operator, args, kwargs)
        is_elsewhere = form and form.devices and form.devices[0].type != cards.current().type
        return None if is_elsewhere or kwargs.get("pin_memory") else form

    def dispatch(self, func: Any, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        """Takes a shortcut if the call is like an earlier one."""
        if not (self.is_recording or self.storages.pending or self.storages.read):
            return self._run(func, operator, args, kwargs)
        operands: list[Tensor] = []
        key = self._shortcuts.key_of(func, operator, args, kwargs, operands)
        known = self._shortcuts.known.get(key)
        if type(known) is Usual:
            if (made := self._as_usual(known, operands)) is not None:
                return made
        # A view is of its base's kind, and a new tensor of the mode's.
        elif known and args[0].is_inference() == is_inference_mode_enabled():
            if type(known) is View:
                return restrided(args[0], known[0], known[1], known[2])
            return [restrided(args[0], *view[:3]) for view in known]  # type: ignore[index]

        self._shortcuts.forget_if_full()
        result = self._dispatch(func, operator, args, kwargs, key)
        # A view that writes, or that may reach beyond its operand, has to be made by its operator.
        if key and operator.is_view and not _is_an_odd_view(func):
            self._shortcuts.remember_view(key, operands, result)
        return result

    def _as_usual(self, usual: Usual, operands: list[Tensor]) -> Any:
        """Records it as the last call of its kind was. None if something stands against that."""
        form, grows, views, returned = usual
        if self._mode.local.scope is not None or cards.is_capturing():
            return None
        pending = self.storages.pending
        with self.lock:
            values = [pending.get(id(storage_of(operand))) for operand in operands]
            if not (any(values) or (grows and self.is_recording)):
                return None
            if self._selections.latest and self._selections.may_apply(form, values):
                return None
            if returned is not None:
                if not all(self._may_be_written_late(operands[index]) for index in form.written):
                    return None
                tensors = [*operands, *self._add_node(form, operands, views)]
                results = [None if place is None else tensors[place] for place in returned]
                return tuple(results) if type(form.returned) is tuple else results[0]
            # As `_add_node`, in half of its time, for nine calls in ten.
            ins: Any = list(zip(values, views))  # noqa: B905  `strict` doubles its time
            if None in values:
                for index, value in enumerate(values):
                    if value is None:
                        ins[index] = self._operand(storage_of(operands[index]), views[index])
            result = Value(form.nbytes[0], None, Node(form, ins, _calling_line()))
            return self.storages.new_tensor(result, form.layouts[0], form.devices[0])

    def _dispatch(
        self, func: Any, operator: Operator, args: Any, kwargs: Any, key: Hashable
    ) -> Any:
        """Decides as the table at the head of this file says."""
        pending = self.storages.pending
        tensors = flat_tensors((*args, *kwargs.values()))
        if operator.name.startswith("c10d::"):
            with self.lock:
                return self.reductions.dispatch(func, operator, args, kwargs)
        if self._is_the_hosts_work(tensors, kwargs):  # a loader's thread must not wait
            return self._run(func, operator, args, kwargs)
        with self.lock:
            waits = any(is_plain(x) and id(storage_of(x)) in pending for x in tensors)
            if operator.name in _READING_NO_DATA:
                return func(*args, **kwargs)
            if operator.is_view:
                if not (waits and self.is_empty(storage_of(tensors[0]))):
                    return self._mode.run(func, operator, args, kwargs)
                if (view := self._views.of(func, operator, args, kwargs)) is not None:
                    return view
            elif (waits or self.is_recording) and all(map(can_be_recorded, tensors)):
                result = self._try_to_record(func, operator, args, kwargs, waits, key)
                if result is not NotImplemented:
                    return result
            return self._run_now(func, operator, args, kwargs)

    def _is_the_hosts_work(self, tensors: list[Tensor], kwargs: dict[str, Any]) -> bool:
        device = kwargs.get("device")
        if not torch.cuda.is_initialized() or (device is not None and device.type != "cpu"):
            return False
        if not all(tensor.is_cpu for tensor in tensors):
            return False
        # A scalar on the host may be an operand or a result of one of the card's operators.
        keys = [id(storage_of(tensor)) for tensor in tensors if is_plain(tensor)]
        return not any(key in self.storages.pending or key in self.storages.read for key in keys)

    def _try_to_record(
        self,
        func: Any,
        operator: Operator,
        args: Any,
        kwargs: Any,
        waits: bool,
        key: Hashable,
    ) -> Any:
        if cards.is_capturing() or self._mode.is_in_a_scope:
            return NotImplemented
        is_replaced = func in self._replacements and not is_better_as_it_is(func, args)
        if is_replaced and (waits or operator.name in ALWAYS):
            with internals.under_mode(self._mode):
                result = self._replacements[func](*args, **kwargs)
            if result is not NotImplemented:
                return result
        if operator.name in _DRAWING_LIKE and waits:
            like = self._now(aten.empty_like.default, args[0])
            return self._mode.run(func, operator, (like, *args[1:]), kwargs)
        if operator.is_seeded and operator.draws(operator.bind(args, kwargs)):
            return NotImplemented

        if (form := self._form_of(func, operator, args, kwargs)) is None:
            return NotImplemented
        if operator.name in _FILLING and form.layouts:
            return self._fill(form, operator, args, kwargs)
        operands = flat_tensors((*args, *kwargs.values()))
        grows = _grows(form, operands)
        if key and not is_replaced:
            self._shortcuts.remember_call(key, operands, form, grows)
        if not (waits or grows):
            return NotImplemented
        if not all(self._may_be_written_late(operands[index]) for index in form.written):
            return NotImplemented
        if self._selections.latest:
            with internals.under_mode(self._mode):
                result = self._selections.on_all_rows(form, operands)
            if result is not NotImplemented:
                return result
        if form.counted and self._counts_up(operands[form.counted.axes[0].counter or 0]):
            form = form.counted
        return self._record(form, operands)

    def _counts_up(self, indices: Tensor) -> bool:
        """Whether they are 0, 1, 2, ..., as in `x[torch.arange(len(x)), labels]`."""
        if id(storage_of(indices)) in self.storages.pending or max(indices.shape) < indices.numel():
            return False
        expected = self._now(
            aten.arange.default, indices.numel(), dtype=indices.dtype, device=indices.device
        )
        return bool(self._now(aten.equal.default, indices, expected.view(indices.shape)))

    def _fill(self, form: Form, operator: Operator, args: Any, kwargs: Any) -> Tensor:
        """As an empty tensor that is then filled, which waits for no operand and has every axis."""
        assert self._forms is not None
        (layout,), (device,) = form.layouts, form.devices
        if self.is_recording and layout.extent >= _WORTH_RECORDING:
            (result,) = self._add_node(self._forms.of_empty(layout, device), [])
        else:
            options = {"dtype": layout.dtype, "device": device}
            empty = aten.empty_strided.default
            result = self._mode.run(empty, operator_of(empty), layout[:2], options)
        value = _FILLING[operator.name]
        value = operator.bind(args, kwargs)["fill_value"] if value is ... else value
        if value is not None:
            with internals.under_mode(self._mode):
                result.fill_(value)
        return result

    def _may_be_written_late(self, tensor: Tensor) -> bool:
        storage = storage_of(tensor)
        if id(storage) in self.storages.pending:
            return True
        return not (self.is_shared(storage) or self._mode.nbytes_of(storage) % tensor.itemsize)

    def is_shared(self, storage: torch.UntypedStorage) -> bool:
        """Whether somebody outside PyTorch has its address, as NumPy may."""
        return not storage.resizable() or self._mode.is_pinned(storage)

    def _record(self, form: Form, operands: list[Tensor]) -> Any:
        new = iter(self._add_node(form, operands))
        aliases = iter(form.aliases)

        def real(fake: Tensor) -> Tensor:
            if (index := next(aliases)) is not None:
                return operands[index]
            if fake.numel():
                return next(new)
            return torch.empty_strided(
                fake.shape, fake.stride(), dtype=fake.dtype, device=fake.device
            )

        return pytree.swap(form.returned, Tensor, real)

    def _add_node(
        self, form: Form, operands: list[Tensor], views: list[View] | None = None
    ) -> list[Tensor]:
        """Returns the tensors on its new storages."""
        storages = list(map(storage_of, operands))
        ins = list(map(self._operand, storages, views or map(View.of, operands)))
        node = Node(form, ins, _calling_line())
        self.history.note_write([storages[index] for index in form.written])
        for index, position in enumerate(form.written):
            new = Value(ins[position][0].nbytes, node=node, index=index)
            self.storages.overwrite(storages[position], new)
        results = enumerate(
            zip(form.layouts, form.nbytes, form.devices, strict=True), len(form.written)
        )
        return [
            self.storages.new_tensor(Value(nbytes, None, node, index), layout, device)
            for index, (layout, nbytes, device) in results
        ]

    def _operand(self, storage: torch.UntypedStorage, view: View) -> tuple[Value, View]:
        if value := self.storages.pending.get(id(storage)):
            return value, view
        if not self.is_shared(storage):
            return self.storages.value_of(storage), view
        # It may change unseen, so the node gets a copy of the part that it reads.
        part = View.flat(view.extent, view.dtype)._replace(offset=view.offset)
        copy = self._now(aten.clone.default, internals.tensor_on(storage, *part))
        return Value(view.extent, storage_of(copy)), view._replace(offset=0)

    def _now(self, func: Any, /, *args: Any, **kwargs: Any) -> Any:
        """For operands that have their data, or of which only the shape is read."""
        with internals.no_modes():
            return self._mode.run(func, operator_of(func), args, kwargs)

    def _run_now(self, func: Any, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        given = operator.bind(args, kwargs)
        operands = [
            (name, storage)
            for name, tensor in named_tensors(given)
            for storage in internals.storages_in(tensor)
        ]
        self._give_data([storage for _, storage in operands])
        for name, storage in operands:
            if is_written(operator, name, given) or is_foreign(operator.name):
                self.storages.before_a_write(storage)
        return self._run(func, operator, args, kwargs)

    def _run(self, func: Any, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Any:
        if in_place := self._zeros.in_place(func, args):
            func, operator = in_place, operator_of(in_place)
        try:
            result = self._mode.run(func, operator, args, kwargs)
        except RuntimeError as error:
            if not (errors.operator_in(error) and not errors.reason_of(error) and self._give_way()):
                raise
            errors.forget(error)
            return self.dispatch(func, operator, args, kwargs)
        self._zeros.note(operator, result)
        if operator.is_view or self.is_recording:
            return result
        if self._mode.is_in_a_scope:  # native code may write to whatever is made there
            written = results_in(result) + flat_tensors(args if operator.writes else ())
            self.history.note_write([storage_of(x) for x in written if is_plain(x)])
            return result
        self._native_kernels.after(operator, args, kwargs, result)
        if self.history.is_on:
            self._real_strides.note(func, args, kwargs, result)
            self.history.note(func, operator, operator.bind(args, kwargs), result)
            self.has_varying_shapes |= _shape_depends_on_values(operator, args)
        return result

    def _give_way(self) -> bool:
        """For an operator that paging cannot make fit. Returns whether to try it again."""
        if self._mode.is_in_a_scope:
            if can_leave := self._native_kernels.trial_is_clean:
                self._mode.leave_scope()
            return can_leave
        if self.is_recording:
            return False
        self.when_too_large()
        return self.is_recording

    def _give_data(self, storages: list[torch.UntypedStorage]) -> None:
        pending = self.storages.pending
        if values := [pending[id(storage)] for storage in storages if id(storage) in pending]:
            self._compute(values)


def _shape_depends_on_values(operator: Operator, args: Any) -> bool:
    if operator.name == "index":
        return any(index is not None and index.dtype is torch.bool for index in args[1])
    return operator.name in _SELECTING


def _is_an_odd_view(func: Any) -> bool:
    name = func.__name__.partition(".")[0]
    return bool(name.endswith("_") or name == "as_strided")


def _grows(form: Form, operands: list[Tensor]) -> bool:
    """Whether it makes activations. Labels and masks are often read, and take little room."""
    largest = max((View.of(operand).extent for operand in operands), default=0)
    return any(
        layout.extent >= _WORTH_RECORDING
        and (layout.dtype.is_floating_point or layout.extent > 4 * largest)
        for layout in form.layouts
    )


def _calling_line() -> tuple[CodeType, int] | None:
    """The innermost that is neither ours nor PyTorch's. The backward's thread has none."""
    frame: Any = sys._getframe(3)
    while frame and _is_a_library(frame.f_code.co_filename):
        frame = frame.f_back
    return frame and (frame.f_code, frame.f_lineno)


@functools.lru_cache(1 << 10)
def _is_a_library(file: str) -> bool:
    return file.startswith(_LIBRARIES)
