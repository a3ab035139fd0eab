"""A dispatch mode that records a forward's operators, and notices its side effects.

Each tensor gets a hash of the operator that made it, of its operands' hashes and of its numbers
other than sizes. Two runs with the same hashes have computed the same expressions.
"""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from jupyter_gpu.fitting import capture
from jupyter_gpu.fitting.operators import (
    FACTORIES,
    Operator,
    Use,
    device_of,
    extent_in_bytes,
    is_for_a_subclass,
    named_tensors,
    on_meta,
    operator_of,
    results_in,
    view_without_data,
    without_data,
)
from jupyter_gpu.fitting.utils import host, internals, pytree
from jupyter_gpu.fitting.utils.errors import CannotSplit, Reason, blamed_on, is_oom, why_it_failed
from jupyter_gpu.fitting.verify.record import READ, Node, Root, Value

_SIZES = frozenset(
    ["size", "shape", "stride", "repeats", "N", "device", "layout", "pin_memory", "memory_format"]
)
RESHAPES = frozenset(
    ["view", "_unsafe_view", "_reshape_alias", "squeeze", "unsqueeze", "alias", "detach"]
)
_PLAIN_ARGUMENTS = (
    *(int, float, complex, str, bytes, type(None), np.generic),
    *(torch.dtype, torch.device, torch.layout, torch.memory_format),
)
_serials = itertools.count()
_names: Any = WeakIdKeyDictionary()  # of storages that were found. An id may be used again


class Hollowing(NamedTuple):
    """How a rehearsal of the whole batch meets an operator that has no room."""

    unaided: Callable[[], AbstractContextManager[Any]]  # within it, nothing is paged for one
    on_oom: Callable[[BaseException], object]


class Trace(internals.DispatchMode):
    """A `strict` one raises at a side effect, before that happens. Any other only notes it."""

    def __init__(
        self,
        inputs: list[Any],
        may_write: Callable[[Tensor], bool],
        strict: bool,
        hollowing: Hollowing | None = None,
        may_seed: bool = False,
    ) -> None:
        super().__init__()
        self.nodes: list[Node] = []
        self.roots: list[Root] = []
        self.effect: str | None = None  # the first one
        self.effects: set[str] = set()
        self.strict, self.hollowing = strict, hollowing
        self.is_on, self.has_checkpoint = True, False
        self.is_hidden = self.in_backward = self.is_reading = False
        self._may_write, self._may_seed = may_write, may_seed
        self.culprits: set[int] = set()  # the ids of the modules within which there was an effect
        self._is_hollow = False  # whether the last operator's results are
        self._values: dict[int, tuple[weakref.ref[Tensor], Value]] = {}
        self._made: dict[int, tuple[Root, dict[Hashable, Value]]] = {}  # by the storage's id
        self._input_storages: set[int] = set()
        with internals.no_torch_function():
            self.inputs = [self._input(index, leaf) for index, leaf in enumerate(inputs)]

    def _input(self, index: int, leaf: Any) -> Value | None:
        if not isinstance(leaf, Tensor):
            return None
        if _is_plain(leaf):
            self._input_storages.add(id(internals.storage_of(leaf)))
        return self._first(Root(hash(("input", index)), from_inputs=leaf.numel() > 1), leaf)

    def note_effect(self, what: str) -> None:
        self.effect = self.effect or what
        self.effects.add(what)
        self.culprits.update(capture.running_modules())
        if self.strict:
            raise CannotSplit(what)

    def _first(self, root: Root, tensor: Tensor) -> Value:
        root.first = self._register(tensor, root)
        return root.first

    def _register(self, tensor: Tensor, root: Root, *view: Any) -> Value:
        plain = _is_plain(tensor)
        shape = () if tensor.is_nested else tuple(tensor.shape)
        value = Value(root, shape, tensor.stride() if plain else (), tensor.dtype, *view)
        self._values[id(tensor)] = weakref.ref(tensor), value
        if root.is_made and plain and (made := self._made.get(id(internals.storage_of(tensor)))):
            made[1].setdefault(_place(tensor), value)
        return value

    def value_of(self, tensor: Tensor) -> Value:
        known = self._values.get(id(tensor))
        if known and known[0]() is tensor:
            return known[1]
        if not _is_plain(tensor):
            return self._first(Root(id(tensor)), tensor)
        storage = internals.storage_of(tensor)
        root, views = self._made.get(id(storage), (None, {}))
        if root and root.storage and root.storage() is storage:  # another object for that memory
            return views.get(_place(tensor)) or self._register(tensor, root)
        if storage not in _names:
            _names[storage] = next(_serials)
        return self._first(Root(hash((_names[storage], _place(tensor)))), tensor)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and is_for_a_subclass(types):
            return NotImplemented
        if args and internals.is_unwrapped_number(func, args[0]):
            self.note_effect("its TorchScript code computes with sizes")
            args = internals.wrap_number(args[0]), *args[1:]
        kwargs, operator = kwargs or {}, operator_of(func)
        with internals.no_torch_function():
            if not self.is_on or self.is_reading:
                return func(*args, **kwargs)
            if operator.is_composite:
                return internals.decompose(self, func, args, kwargs)
            given = operator.bind(args, kwargs)
            tensors, operands = named_tensors(given), []
            with self._checking():
                operands = [(name, self.value_of(tensor)) for name, tensor in tensors]
                if not operator.is_view:
                    self._look_for_effects(operator, given, tensors)
            try:
                self.is_reading = True  # what a kernel in Python does is the operator's affair
                with blamed_on("check"):
                    result = self._run(func, args, kwargs, given, operands)
            finally:
                self.is_reading = False
            with self._checking():
                self._record(operator, given, tensors, operands, result)
            return result

    @contextmanager
    def _checking(self) -> Iterator[None]:
        """A fault of ours ends the trace of a real call, and never the call."""
        try:
            with blamed_on("check"):
                yield
        except Exception as error:
            if self.strict:
                raise
            self.effect, self.is_on = str(why_it_failed(error)), False

    def _look_for_effects(
        self, operator: Operator, given: dict[str, Any], tensors: list[tuple[str, Tensor]]
    ) -> None:
        if self.hollowing and not self.has_checkpoint:
            self.has_checkpoint = capture.inside_checkpoint()
        if "c10d" in operator.name:
            self.note_effect("its forward communicates with other processes")
        generator = given.get("generator")
        if generator and not (self._may_seed or internals.is_default_generator(generator)):
            self.note_effect("its forward draws from a generator of its own")
        for name, tensor in tensors if operator.writes or given.get("training") else ():
            if name in operator.writes or (name.startswith("running_") and given.get("training")):
                self.note_write(tensor)

    def note_write(self, tensor: Tensor) -> None:
        if self.value_of(tensor).root.is_made or not tensor.numel():
            return
        if _is_plain(tensor) and id(internals.storage_of(tensor)) in self._input_storages:
            self.note_effect("its forward changes its input in place")
        elif not (_is_plain(tensor) and self._may_write(tensor)):
            self.note_effect("its forward changes a weight or another tensor in place")

    def _run(self, func: Any, args: Any, kwargs: Any, given: Any, operands: list[Any]) -> Any:
        """In a rehearsal of the whole batch, what has no room goes on as a shape without values."""
        self._is_hollow = False
        if not any(value.root.is_hollow for _, value in operands):
            try:
                with (
                    blamed_on("model"),
                    self.hollowing.unaided() if self.hollowing else nullcontext(),
                ):
                    return func(*args, **kwargs)
            except RuntimeError as error:
                if not (self.hollowing and is_oom(error)):
                    raise
                self.hollowing.on_oom(error)
        operator, self._is_hollow = operator_of(func), True
        try:
            with internals.no_modes():
                if operator.is_view:
                    return view_without_data(func, given)
                likes, device = on_meta(func, given), device_of(given)
                if not operator.writes:
                    return pytree.swap(likes, Tensor, lambda like: without_data(like, device))
        except RuntimeError:  # its result depends on the values
            raise CannotSplit(Reason.TOO_LARGE) from None
        for name, value in operands:
            value.root.is_hollow |= name in operator.writes
        return given[operator.writes[0]] if results_in(likes) else None

    def _record(
        self,
        operator: Operator,
        given: dict[str, Any],
        tensors: list[tuple[str, Tensor]],
        operands: list[tuple[str, Value]],
        result: Any,
    ) -> None:
        name, results, now = operator.name, results_in(result), len(self.nodes)
        if results and all(tensor.is_meta for tensor in results):  # only a shape is worked out
            return
        if name == "_cudnn_init_dropout_state":
            self._hide_cudnns_seed()
            return
        if name == "_cudnn_rnn":  # that state is its generator, and a new tensor after each seed
            given = given | {"dropout_state": None}
            tensors = [pair for pair in tensors if pair[0] != "dropout_state"]
            operands = [pair for pair in operands if pair[0] != "dropout_state"]
        values = iter(value for _, value in operands)
        given = {key: pytree.swap(x, Tensor, lambda _: next(values)) for key, x in given.items()}
        if not results and not operator.writes:  # as in `item()`
            if operands and result is not None:
                self.note_read([value for _, value in operands], result, forced=False)
            return
        if tally := self._tally_tested(name, given):
            tally.digest, operands = None, tally.use.operands
            name, given = "all", {"self": operands[0][1]}
        numbers = [_frozen(x) for key, x in given.items() if key not in _SIZES]
        if name == "arange":
            numbers = [given.get("start"), given.get("step"), given.get("dtype")]
        elif name in FACTORIES:
            operands, numbers = [], [given.get(key) for key in ("fill_value", "s", "low", "high")]
        elif name == "lift_fresh":
            with internals.no_modes():
                operands, numbers = [], [str(results[0].tolist())]
        elif (name == "slice" and tuple(results[0].shape) == operands[0][1].shape) or (
            name == "as_strided" and _moves_no_entry(given)
        ):
            name = "alias"
        trained = (
            [t.requires_grad for _, t in tensors] if operands and torch.is_grad_enabled() else []
        )
        digest = hash(
            (name, repr(numbers), *filter(None, (i * t for i, t in enumerate(trained, 1))))
        )
        node = Node(Use(name, operator.is_pointwise, given, operands, []), digest)
        node.is_hidden, node.in_backward = self.is_hidden, self.in_backward
        for _, value in operands:
            value.root.last_use = now
        if operator.is_view:
            self._record_view(node, hash((name, repr(numbers[1:]))), results)
        else:
            node.draws = operator.draws(given)
            node.written = [value for key, value in operands if key in operator.writes]
            self._record_results(node, results, any(trained))
        self.nodes.append(node)

    def _hide_cudnns_seed(self) -> None:
        """torch has just drawn and read it. It does so only after the generator has been set."""
        seeding = self.nodes[-3:]
        if [node.use.name for node in seeding] == ["empty", "random", READ]:
            for node in seeding:
                node.is_hidden = True

    def _tally_tested(self, name: str, given: dict[str, Any]) -> Node | None:
        """`mask.sum() == mask.numel()` is `mask.all()`, as transformers spells it."""
        tally = given["self"].root.tally if name == "eq" else None
        whole = tally and torch.Size(tally.use.operands[0][1].shape).numel() == given["other"]
        return tally if whole else None

    def _record_view(self, node: Node, step: int, results: list[Tensor]) -> None:
        name, parent = node.use.name, node.use.operands[0][1]
        same = name in RESHAPES or name == "expand"
        same = same and all(result.dtype == parent.dtype for result in results)
        for index, tensor in enumerate(results):
            path = parent.path if same else (*parent.path, hash((step, index)))
            node.use.results.append(self._register(tensor, parent.root, parent, name, path))
        node.is_view, node.digest = True, None if same else hash((parent.digest, step))

    def _record_results(self, node: Node, results: list[Tensor], trained: bool) -> None:
        use, now = node.use, len(self.nodes)
        from_inputs = any(value.root.from_inputs for _, value in use.operands)
        for value in node.written:
            value.root.content = hash((node.digest, value.root.content))
            value.root.from_inputs |= from_inputs
            value.root.is_trained |= trained
            value.root.tally = None
        for index, tensor in enumerate(() if node.written else results):
            root = Root(hash((node.digest, index, tensor.dtype)), None, True, from_inputs)
            if use.name == "clone":
                root.content, node.digest = use.operands[0][1].digest, None
            root.born = root.last_use = now
            root.is_trained, root.device = trained and tensor.is_floating_point(), tensor.device
            if _is_plain(tensor):
                storage, root.nbytes = internals.storage_of(tensor), extent_in_bytes(tensor)
                root.storage = weakref.ref(storage, _mourner(root, self.nodes))
                root.is_hollow = self._is_hollow
                self._made[id(storage)] = root, {}
            if use.name == "sum" and use.operands[0][1].dtype == torch.bool and not tensor.dim():
                root.tally = node
            root.is_last = use.name == "max" and tensor.dtype == torch.int64 and not tensor.dim()
            self.roots.append(root)
            use.results.append(self._first(root, tensor))
        use.results.extend(node.written)

    def note_whole(self, name: str, given: dict[str, Any], result: Any, since: int) -> None:
        """One operator, for a function whose own have been hidden since that position."""
        with self._checking(), internals.no_torch_function():
            self._record_whole(name, given, result, since)

    def _record_whole(self, name: str, given: dict[str, Any], result: Any, since: int) -> None:
        tensors = named_tensors(given)
        operands = [(key, self.value_of(tensor)) for key, tensor in tensors]
        results = [x for x in pytree.tensors_in(result) if not any(x is t for _, t in tensors)]
        inner = [self._made.get(id(internals.storage_of(x)), (Root(0), {}))[0] for x in results]
        inner = [root if root.storage and root.storage() is not None else Root(0) for root in inner]
        if any(root is value.root for root in inner for _, value in operands):
            raise CannotSplit(f"there is no rule for a view out of {name}")
        self._is_hollow = any(root.is_hollow for root in inner)
        operator = Operator(name, (), (), {}, False, False, False, False, False)
        self._record(operator, given, tensors, operands, results)
        node = self.nodes[-1]
        node.draws = any(hidden.draws for hidden in self.nodes[since:])
        for root, value in zip(inner, node.use.results, strict=True):
            value.root.saved, root.is_counted, root.from_inputs = root.saved, False, False

    def note_event(
        self, name: str, operands: list[tuple[str, Value]], results: list[Value], **given: Any
    ) -> None:
        digest = hash((name, repr([_frozen(x) for x in (*given.values(), operands)])))
        use = Use(name, False, given, operands, results)
        self.nodes.append(Node(use, digest, in_backward=self.in_backward))
        for index, value in enumerate(results):
            value.root.content = hash((digest, index))

    def note_read(self, values: list[Value], answer: Any, forced: bool) -> None:
        if not self.is_hidden:
            answer = None if values[0].root.is_last and not forced else answer  # it is a size
            operands = [("self", value) for value in values]
            self.note_event(READ, operands, [], answer=answer, forced=forced)

    def note_saved(self, tensor: Tensor) -> None:
        with internals.no_torch_function():
            root = self.value_of(tensor).root
        root.saved = len(self.nodes) if root.saved is None else root.saved

    def digests(self) -> frozenset[int]:
        """Of the forward. An operator that was run twice on the same operands counts once."""
        shown = (node for node in self.nodes if not (node.is_hidden or node.in_backward))
        return frozenset(node.digest for node in shown if node.digest is not None)


def _moves_no_entry(given: dict[str, Any]) -> bool:
    """As when pooling to 1 × 1 gives its result the strides of channels_last."""
    source = given["self"]
    if given.get("storage_offset") is not None or tuple(given["size"]) != source.shape:
        return False
    strides = zip(source.shape, source.stride, given["stride"], strict=True)
    return all(size == 1 or old == new for size, old, new in strides)


def _mourner(root: Root, nodes: list[Node]) -> Callable[[object], None]:
    return lambda _: setattr(root, "died", len(nodes))


def _is_plain(tensor: Tensor) -> bool:
    return host.is_array(tensor) and (
        type(tensor) is Tensor or not is_for_a_subclass((type(tensor),))
    )


def _place(tensor: Tensor) -> Hashable:
    return tensor.storage_offset(), tuple(tensor.shape), tensor.stride(), tensor.dtype


def _frozen(argument: Any) -> Any:
    if isinstance(argument, Value):
        return argument.digest
    if isinstance(argument, list | tuple):
        return [_frozen(item) for item in argument]
    if isinstance(argument, np.ndarray):
        return argument.tolist()
    # Anything else may have a `repr` that reads it, as a storage's does, a byte at a time.
    return argument if isinstance(argument, _PLAIN_ARGUMENTS) else type(argument).__name__
