"""A record of the model calls and operations that lead to a loss, so that they can be redone.

An entry hangs on the graph node that it made, and dies with it.
"""

from __future__ import annotations

import functools
import itertools
import re
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor

from jupyter_gpu.fitting.capture import Call
from jupyter_gpu.fitting.planning import PLAIN, MicroBatch, Plan, Site
from jupyter_gpu.fitting.recording.holding import Held, Margin
from jupyter_gpu.fitting.utils import host, internals, pytree, rng, subclasses
from jupyter_gpu.fitting.utils.modes import Settings
from jupyter_gpu.fitting.utils.placeholder import Lazy
from jupyter_gpu.fitting.utils.rng import RngState

_LABEL = "jupyter_gpu"
_IN_PLACE = re.compile(r"__(setitem|i(add|sub|mul|div|truediv|pow))__")
_order = itertools.count()


class Ref(NamedTuple):
    """An output of an entry."""

    entry: Entry
    position: int


class Entry:
    """One thing that was done on the way to a loss: what went in, and what came out."""

    __slots__ = ("__weakref__", "flaw", "hooks", "inputs", "order", "outputs", "released")

    def __init__(self) -> None:
        self.order = next(_order)
        self.inputs: list[Ref | Held] = []
        self.outputs: list[weakref.ref[Tensor]] = []
        self.hooks: tuple[tuple[int, Any], ...] = ()  # for outputs; None stands for retain_grad
        self.flaw: str | None = None  # why it cannot be redone
        self.released = False

    def note(self, margin: Margin, tensor: Tensor) -> Ref | Held:
        source = label_of(tensor) or Held(tensor, margin)
        self.inputs.append(source)
        return source

    def release(self) -> None:
        """Its backward is over: like autograd, let go of everything."""
        self.inputs, self.released = [], True


class Operation(Entry):
    """A torch function outside the models."""

    __slots__ = ("args", "function", "in_place", "is_scalar", "kwargs", "rng_state", "settings")

    def __init__(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], margin: Margin
    ) -> None:
        super().__init__()
        self.function, self.settings = function, Settings.now()
        name = getattr(function, "__name__", "")
        self.in_place = changes_in_place(name, kwargs)
        note = functools.partial(self.note, margin)
        self.args = pytree.swap(args, Tensor, note)
        self.kwargs = pytree.swap(kwargs, Tensor, note) if kwargs else kwargs
        self.is_scalar = False
        self.rng_state = None
        if rng.may_draw(name):
            devices = {t.device for t in pytree.tensors_in(args) if not t.is_cpu}
            self.rng_state = RngState(rng.generators(devices, host=False))
        if self.in_place and args and isinstance(args[0], Tensor):
            self._keep_target(args[0])

    def _keep_target(self, target: Tensor) -> None:
        first = self.args[0]
        base = None if type(target) is Lazy else internals.base_of(target)
        if isinstance(first, Held):
            if base is None and host.is_dense(target) and not target.requires_grad:
                first.before = host.copy(target)
            else:
                self.flaw = "a part of a tensor was changed in place on the way to the loss"
        elif base is not None and (label := label_of(base)):
            self.inputs.append(label)

    def results(self, result: Any, args: tuple[Any, ...]) -> list[Any]:
        """The tensors that it made or changed, in an order that a redo repeats."""
        if type(result) is Tensor and not self.in_place:
            return [result]
        found: list[Any] = list(pytree.tensors_in(result))
        if self.in_place and args and isinstance(args[0], Tensor):
            found += [args[0], None if type(args[0]) is Lazy else internals.base_of(args[0])]
        return found

    def release(self) -> None:
        self.inputs, self.released, self.args, self.kwargs = [], True, (), {}


class ModelCall(Entry):
    """An outermost call of a module, and the plan that it was run by."""

    __slots__ = (
        "call",
        "dropped",
        "examined",
        "in_eval",
        "leaves",
        "name",
        "paged",
        "plan",
        "since",
        "site",
        "step",
        "trained",
        "trained_outputs",
        "until",
        "work",
    )

    def __init__(self, call: Call, site: Site, step: int, margin: Margin) -> None:
        super().__init__()
        self.call, self.site, self.step = call, site, step
        self.leaves = [self.note(margin, x) if isinstance(x, Tensor) else x for x in call.leaves]
        self.plan: Plan = PLAIN
        self.dropped = self.paged = False
        self.name, self.trained = call.name, call.settings.grad
        self.examined = False
        self.trained_outputs = 1
        self.in_eval = not call.module.training
        self.work, self.since = call.work(), call.since

    @property
    def is_split(self) -> bool:
        return isinstance(self.plan, MicroBatch)

    def finish(self, result: Any, plan: Plan) -> list[Any]:
        """The tensors that the call made: its result, what it left on modules, changed inputs."""
        call = self.call
        changes, changed = call.finish()
        self.plan, self.until = plan, internals.next_sequence_number()
        if type(result) is Tensor and not changes and not changed:
            return [result]
        found = pytree.Tree((result, [changes[place] for place in sorted(changes)])).leaves
        tensors = [leaf for leaf in found if isinstance(leaf, Tensor)]
        self.trained_outputs = sum(tensor.requires_grad for tensor in tensors)
        return tensors + [call.tensors[index] for index in changed]

    def arguments(self) -> list[Any] | None:
        """The call's leaves, unless some would have to be computed again."""
        if any(type(leaf) is Ref for leaf in self.leaves):
            return None
        return [leaf.value() if type(leaf) is Held else leaf for leaf in self.leaves]

    def keep_changed_inputs(self) -> None:
        for index in self.call.changed_inputs():
            held = self.inputs[index]
            if isinstance(held, Held):
                if index not in self.call.copies or self.call.tensors[index].requires_grad:
                    self.flaw = f"{self.call.name} changed its input in place"
                held.before = self.call.copies.get(index)

    def release(self) -> None:
        self.inputs, self.released, self.leaves = [], True, []
        del self.call


def changes_in_place(name: str, kwargs: dict[str, Any]) -> bool:
    if name[-1:] == "_" and (name[-2:] != "__" or _IN_PLACE.fullmatch(name)):
        return name != "requires_grad_"
    return bool(kwargs) and (kwargs.get("inplace") is True or "out" in kwargs)


def label_of(tensor: Tensor) -> Ref | None:
    if type(tensor) is Lazy:
        return tensor.value.label  # type: ignore[no-any-return]
    node = tensor.grad_fn
    if node is None:
        return None
    found = node.metadata.get((_LABEL, tensor.output_nr))  # type: ignore[attr-defined]
    if found is None:
        return _label_alias(tensor, node)
    if found[1] != internals.version(tensor):
        found[0].entry.flaw = "a tensor was changed in place, out of autograd's sight"
    return found[0]  # type: ignore[no-any-return]


def _label_alias(tensor: Tensor, node: internals.Node) -> Ref | None:
    """`as_subclass`, with which fastai and MONAI cast, passes no mode. It is recorded on sight."""
    found = None
    while found is None and type(node).__name__ == "AliasBackward0":
        node, position = node.next_functions[0]
        found = node.metadata.get((_LABEL, position))
    if found is None or found[1] != internals.version(tensor):
        return None
    entry = Operation(subclasses.Dress(type(tensor)).make, (), {}, Margin())
    entry.args, entry.inputs = ([found[0], dict(vars(tensor))],), [found[0]]
    entry.outputs = [weakref.ref(tensor)]
    _put_label(label := Ref(entry, 0), tensor)
    return label


def labels_on(node: internals.Node) -> list[Ref]:
    items = node.metadata.items()
    return [found[0] for key, found in items if type(key) is tuple and key[0] == _LABEL]


def _put_label(label: Ref, tensor: Tensor) -> None:
    if node := tensor.grad_fn:
        node.metadata[_LABEL, tensor.output_nr] = label, internals.version(tensor)  # type: ignore[index]


def attach(entry: Entry, results: list[Any], since: int) -> bool:
    """Labels the results that the entry added to the graph. Returns whether there were any."""
    attached = False
    for position, tensor in enumerate(results):
        entry.outputs.append(_NOTHING if tensor is None else weakref.ref(tensor))
        if type(tensor) is Lazy:
            if tensor.value.label is None and tensor.value.like.requires_grad:
                tensor.value.label, attached = Ref(entry, position), True
                tensor.value.on_real = functools.partial(_put_label, tensor.value.label)
        elif tensor is not None and (node := tensor.grad_fn):
            known = (_LABEL, tensor.output_nr) in node.metadata
            if not known and internals.sequence_number(node) >= since:
                node.metadata[_LABEL, tensor.output_nr] = (
                    Ref(entry, position),
                    internals.version(tensor),
                )
                attached = True
    return attached


_NOTHING: Any = lambda: None  # noqa: E731


def closure(sources: Iterable[Ref | Held | None]) -> list[Entry]:
    """The entries that lead to these outputs, in the order in which they ran."""
    found: dict[int, Entry] = {}
    waiting = list(sources)
    while waiting:
        source = waiting.pop()
        if type(source) is Ref and source.entry.order not in found:
            found[source.entry.order] = source.entry
            waiting += source.entry.inputs
    return [found[order] for order in sorted(found)]


class Tape:
    """Knows the entries that are still alive, without keeping them so."""

    def __init__(self) -> None:
        self._entries: list[weakref.ref[Entry]] = []
        self._prune_at = 64
        self.margin = Margin()
        self.calls: list[weakref.ref[ModelCall]] = []  # those that wait for their backward

    def add(self, entry: Entry) -> None:
        self._entries.append(weakref.ref(entry))
        if type(entry) is ModelCall:
            self.calls.append(self._entries[-1])  # type: ignore[arg-type]
        if len(self._entries) > self._prune_at:
            self._entries = [reference for reference in self._entries if reference()]
            self._prune_at = 2 * len(self._entries) + 64
            self.waiting()

    def alive(self) -> list[Entry]:
        return [entry for reference in self._entries if (entry := reference())]

    def waiting(self) -> list[ModelCall]:
        calls = [call for ref in self.calls if (call := ref()) and not call.released]
        self.calls = list(map(weakref.ref, calls))
        return calls

    def tensors(self) -> list[Tensor]:
        """Every recorded tensor that somebody still holds."""
        outputs = (ref() for entry in self.alive() if not entry.released for ref in entry.outputs)
        return [tensor for tensor in outputs if tensor is not None and type(tensor) is not Lazy]
