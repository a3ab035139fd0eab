"""All that follows from an operator, its other arguments and the shapes of its operands."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from jupyter_gpu.fitting.operators import (
    BATCHNORM,
    PRIVATE,
    SUMMED,
    Axis,
    Operator,
    Use,
    axes,
    device_of,
    is_foreign,
    named_tensors,
    results_in,
)
from jupyter_gpu.fitting.programs import Call, Slot, Special, View
from jupyter_gpu.fitting.recording.checks import Checks
from jupyter_gpu.fitting.utils import host, internals, settings
from jupyter_gpu.fitting.utils.logs import log

_MOST_KNOWN = 1 << 14
_META = torch.device("meta")
_CPU_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
_OURS = "jupyter_gpu::"
_RUN_AT_ONCE = {
    *("resize", "resize_as", "set"),  # they change which memory a tensor has
    *("lift", "lift_fresh"),  # they return their operand, which may be NumPy's memory
    "_efficientzerotensor",  # its result has no memory
    *("_cudnn_rnn", "_cudnn_rnn_backward", "mkldnn_rnn_layer", "mkldnn_rnn_layer_backward"),
}
_INDEXING = "index", "index_put", "_index_put_impl"
_PLAIN = bool, int, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format


@dataclass(frozen=True, eq=False)
class Form:
    call: Call | Special
    written: tuple[int, ...]  # positions among the operands
    layouts: tuple[View, ...]  # of the new storages
    devices: tuple[torch.device, ...]  # of each of those
    axes: tuple[Axis, ...]
    is_linear: bool = False
    # What the call returns, with fake tensors, and for each the operand that it is, if any.
    returned: Any = None
    aliases: tuple[int | None, ...] = ()
    workspace: int = 0
    # With one more axis, for a call whose operand at that axis's `counter` holds 0, 1, 2, ...
    counted: Form | None = None
    card: int = 0  # that it runs on

    @functools.cached_property
    def nbytes(self) -> tuple[int, ...]:
        """Of each new storage."""
        return tuple(layout.extent for layout in self.layouts)

    def is_private(self, index: int) -> bool:
        return any(axis.outs[index] == PRIVATE for axis in self.axes)


class Forms:
    """Working one out takes as long as hundreds of operators, so they are kept."""

    def __init__(self, correct: Callable[..., Form] = lambda form, *_: form) -> None:
        """`correct` is given each new form, with its operator and arguments."""
        self._correct = correct
        self._known: dict[Hashable, Form | None] = {}
        self._last: dict[Hashable, tuple[Form, list[torch.Size]]] = {}  # with its operands' shapes
        self._checks = Checks()
        self._fake_mode = internals.fake_mode()

    def of(self, func: Any, operator: Operator, args: Any, kwargs: dict[str, Any]) -> Form | None:
        """None if the operator has to run at once."""
        try:
            key = key_of_call(func, args, kwargs), settings.current()
        except TypeError:
            return None
        if key not in self._known:
            try:
                self._remember(key, self._work_out(func, operator, args, kwargs))
            except torch.OutOfMemoryError:  # a fake tensor may carry a real constant
                return None
        return self._known[key]

    def of_empty(self, layout: View, device: torch.device) -> Form:
        key = layout, device
        if key not in self._known:
            along = tuple(Axis((), (dim,)) for dim in range(len(layout.size)))
            new = Form(Special.EMPTY, (), (layout,), (device,), along, card=device.index or 0)
            self._remember(key, new)
        form = self._known[key]
        assert form is not None
        return form

    def _remember(self, key: Hashable, form: Form | None) -> None:
        if len(self._known) > _MOST_KNOWN:
            self._known.clear()
        self._known[key] = form

    def _work_out(self, func: Any, operator: Operator, args: Any, kwargs: Any) -> Form | None:
        if is_foreign(operator.name) or operator.is_over_lists or operator.name in _RUN_AT_ONCE:
            return None
        names = (*operator.arguments[: len(args)], *kwargs)
        values = (*args, *kwargs.values())
        slots = tuple(_slots(values))
        real = [_at(values, slot) for slot in slots]
        device = device_of(operator.bind(args, kwargs))
        if not _may_meet(operator, device, real):
            return None

        blank = tuple(_without_tensors(value) for value in values)
        call = Call(func, operator, names, blank, len(args), slots, (), settings.current())
        kind = (
            func,
            names,
            call.settings,
            frozen(blank),
            tuple([(x.dtype, x.dim(), x.device) for x in real]),
        )
        alike = kind, *map(_pattern_of, real)
        form = self._by_analogy(alike, call, real) or self._by_faking(call, real)
        if form is None or any(host.overlaps(real[index]) for index in form.written):
            return None
        if not self._checks.passes(kind, call, form.axes, real):
            return None
        form = self._correct(form, func, args, kwargs)
        form = _on_card(form, device.index) if device.index else form
        if len(self._last) > _MOST_KNOWN:
            self._last.clear()
        self._last[alike] = form, [x.shape for x in real]
        return form

    def _by_faking(self, call: Call, real: list[Tensor]) -> Form | None:
        try:
            with internals.faking(self._fake_mode):
                fakes = [_empty(View.of(x), x.device) for x in real]
                args, kwargs = call.bind(fakes)
                returned = call.func(*args, **kwargs)
                if call.operator.name == _CPU_ATTENTION and real[0].dtype is torch.float64:
                    returned = returned[0], returned[1].double()  # torch 2.11 fakes it in float32
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # its result depends on the values, or the call is wrong
            log.debug("%s cannot be recorded: %.200r", call.func, error)
            return None
        if any(fake.shape != x.shape for fake, x in zip(fakes, real, strict=True)):
            return None  # it has resized its `out`
        if any(x.is_meta for x in results_in(returned)):
            return None
        return _form(call, call.operator.bind(args, kwargs), fakes, returned)

    def _by_analogy(self, alike: Hashable, call: Call, real: list[Tensor]) -> Form | None:
        """From a call that differed only along its axes, as with another length of sequence."""
        earlier, shapes = self._last.get(alike, (None, []))
        if earlier is None or call.names_a_size or earlier.written or earlier.counted:
            return None
        is_a_tuple = type(earlier.returned) is tuple
        returned = earlier.returned if is_a_tuple else (earlier.returned,)
        tensors = [each for each in returned if each is not None]
        if len(tensors) != len(earlier.layouts) or not all(isinstance(x, Tensor) for x in tensors):
            return None
        layouts = _resized(earlier, shapes, [x.shape for x in real])
        if layouts is None:
            return None
        made = (_empty(layout, _META) for layout in layouts)
        results = tuple(None if each is None else next(made) for each in returned)
        operands = [_empty(View.of(x), _META) for x in real]
        given = call.operator.bind(*call.bind(operands))
        form = _form(call, given, operands, results if is_a_tuple else results[0])
        return form and replace(form, devices=earlier.devices, counted=None)


def _on_card(form: Form, card: int) -> Form:
    return replace(form, card=card, counted=form.counted and _on_card(form.counted, card))


def _empty(like: View, device: torch.device) -> Tensor:
    return torch.empty_strided(like.size, like.stride, dtype=like.dtype, device=device)


def _pattern_of(tensor: Tensor) -> Hashable:
    """All that decides the order of a result's strides, beside the operator."""
    strides = tensor.stride()
    order = tuple(sorted(range(len(strides)), key=strides.__getitem__))
    return order, tuple(
        [(min(size, 2), not step) for size, step in zip(tensor.shape, strides, strict=True)]
    )


def _resized(form: Form, before: list[torch.Size], now: list[torch.Size]) -> list[View] | None:
    """The results' layouts. None unless each change in the operands is one of a whole axis."""
    expected = [list(shape) for shape in before]
    sizes = [list(layout.size) for layout in form.layouts]
    for axis in form.axes:
        along = [(index, dim) for index, dim in enumerate(axis.ins) if dim is not None]
        length = now[along[0][0]][along[0][1]]
        for index, dim in along:
            expected[index][dim] = length
        for size, dim in zip(sizes, axis.outs, strict=True):
            if dim == PRIVATE and size:  # only its kernel can tell
                return None
            if dim >= 0:
                size[dim] = length
    if expected != list(map(list, now)) or not all(layout.is_dense for layout in form.layouts):
        return None
    return [layout.resized(tuple(size)) for layout, size in zip(form.layouts, sizes, strict=True)]


def _may_meet(operator: Operator, device: torch.device, operands: list[Tensor]) -> bool:
    """Whether a recorded operator may take those of its operands that are on other devices."""
    strangers = [x for x in operands if x.device != device]
    if operator.name in ("_to_copy", "copy"):  # from card to card, and never to or from the host
        return all(x.is_cuda and device.type == "cuda" for x in strangers)
    # A scalar on the host is a number to any kernel. Indices and our seeds may be there too.
    takes_any = operator.name.startswith(_OURS) or operator.name in _INDEXING
    return takes_any or all(x.is_cpu and not x.dim() for x in strangers)


def _form(call: Call, given: dict[str, Any], operands: list[Tensor], returned: Any) -> Form | None:
    operator = call.operator
    outputs = returned if type(returned) is tuple else (returned,)
    results = [(slot, _at(outputs, slot)) for slot in _slots(outputs)]
    aliases = tuple(_position(result, operands) for _, result in results)
    # A result with no entries needs no data, and is made at once.
    is_new = [
        alias is None and x.numel() > 0 for alias, (_, x) in zip(aliases, results, strict=True)
    ]
    new = [pair for pair, flag in zip(results, is_new, strict=True) if flag]
    if any(x.layout is not torch.strided for _, x in new):
        return None
    if any(x.storage_offset() or x.is_conj() or x.is_neg() for _, x in new):
        return None
    # Each has to have a storage to itself, which a schema may fail to deny.
    storages = {internals.storage_of(x) for _, x in new}
    if len(storages) < len(new) or storages.intersection(map(internals.storage_of, operands)):
        return None
    names = [call.names[position] for position, _ in call.operands]
    written = tuple(i for i, name in enumerate(names) if is_written(operator, name, given))
    if not (new or written) or (len(written) > 1 and operator.name not in BATCHNORM):
        return None

    found = []
    use = Use(
        operator.name, operator.is_pointwise, given, named_tensors(given), results_in(returned)
    )
    order = [_position(operand, [x for _, x in use.operands]) for operand in operands]
    for axis in _true_axes(use):
        ins = [axis.ins[index] for index in order if index is not None]
        outs = [dim for dim, flag in zip(axis.outs, is_new, strict=True) if flag]
        if written:
            if aliases != written or axis.outs[0] in (SUMMED, PRIVATE):
                continue
            ins[written[0]], outs = axis.outs[0], [axis.outs[0]]
        counter = None if axis.counter is None else order.index(axis.counter)
        found.append(axis._replace(ins=tuple(ins), outs=tuple(outs), counter=counter))

    call = replace(call, results=tuple(slot for slot, _ in new))
    layouts = tuple(View.of(result) for _, result in new)
    if "empty" not in operator.name:  # a kernel's own padding would hide where the samples lie
        layouts = tuple(each if each.is_dense else each.resized(each.size) for each in layouts)
    is_linear = _is_linear(operator, operands, results_in(returned))
    devices = tuple(result.device for _, result in new)
    plain = tuple(axis for axis in found if axis.counter is None)
    form = Form(
        call, written, layouts, devices, plain, is_linear, returned, aliases, _workspace(use)
    )
    counted = [axis for axis in found if axis.counter is not None][:1]
    return replace(form, counted=replace(form, axes=(*counted, *plain))) if counted else form


def _workspace(use: Use) -> int:
    if use.name.startswith(_OURS):
        return int(use.given["workspace"])
    if use.name == "bitsandbytes::gemm_4bit":  # for many rows, it dequantizes the weight first
        return math.prod(use.given["shapeB"]) * int(use.results[0].itemsize)
    if use.name == "sum" and use.given["self"].dtype is torch.bool:  # which it converts first
        return int(use.given["self"].numel() * use.results[0].itemsize)
    return 0


def is_plain(tensor: Tensor) -> bool:
    """Whether it has a storage of its own."""
    return host.is_array(tensor) and not internals.has_own_dispatch(tensor)


def can_be_recorded(tensor: Tensor) -> bool:
    is_flagged = tensor.is_conj() or tensor.is_neg() or internals.is_zero_tensor(tensor)
    return is_plain(tensor) and not is_flagged


def is_written(operator: Operator, name: str, given: dict[str, Any]) -> bool:
    """BatchNorm's schema does not tell that it advances its statistics."""
    return name in operator.writes or (name.startswith("running_") and bool(given.get("training")))


def _true_axes(use: Use) -> list[Axis]:
    if use.name in BATCHNORM and use.given["training"]:
        return []
    # Without an operand along it, the length of the axis is somewhere among the arguments.
    return [axis for axis in axes(use) or () if any(dim is not None for dim in axis.ins)]


def _is_linear(operator: Operator, operands: list[Tensor], results: list[Tensor]) -> bool:
    if operator.name == "_to_copy" and operands[0].dtype is torch.float16:
        return False  # the whole sum has to overflow where the plain one does, for a GradScaler
    count = {"add": 2, "clone": 1, "_to_copy": 1}.get(operator.name)
    return count == len(operands) and all(x.is_floating_point() for x in (*operands, *results))


def _slots(values: Sequence[Any]) -> Iterator[Slot]:
    for position, value in enumerate(values):
        if isinstance(value, Tensor):
            yield position, None
        elif isinstance(value, list | tuple):
            yield from ((position, i) for i, x in enumerate(value) if isinstance(x, Tensor))


def _at(values: Sequence[Any], slot: Slot) -> Tensor:
    position, index = slot
    tensor: Tensor = values[position] if index is None else values[position][index]
    return tensor


def _position(tensor: Tensor, among: list[Tensor]) -> int | None:
    return next((index for index, other in enumerate(among) if other is tensor), None)


def _without_tensors(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_without_tensors(item) for item in value]
    return None if isinstance(value, Tensor) else value


def key_of_call(func: Any, args: Any, kwargs: dict[str, Any]) -> Hashable:
    """The same for calls that differ only in their operands' data. It raises as `frozen` does."""
    return func, frozen(args), frozen(list(kwargs.items()))


def frozen(value: Any) -> Any:
    """Raises TypeError for an argument that may change, or is not known, such as a generator."""
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.device
    if isinstance(value, list | tuple):
        return tuple([frozen(item) for item in value])
    if type(value) in (float, complex):  # by its text, since -0.0 == 0.0 and nan != nan
        return type(value), repr(value)
    if type(value) not in _PLAIN:
        raise TypeError
    return type(value), value  # since 1 == True
