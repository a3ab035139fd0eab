"""One call of a model, with all that it takes to make it again."""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, nullcontext
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn

from jupyter_gpu.fitting import adapters
from jupyter_gpu.fitting.capture.anatomy import Anatomy, values_of
from jupyter_gpu.fitting.capture.snapshot import Snapshot
from jupyter_gpu.fitting.utils import host, internals, pytree, rng
from jupyter_gpu.fitting.utils.modes import Settings
from jupyter_gpu.fitting.utils.rng import RngState
from jupyter_gpu.patching import Undo

_LARGEST_COPY = 1 << 30
_device, _HOST = attrgetter("device"), {torch.device("cpu")}
_serials = itertools.count()
_NO_RNG_STATE = RngState(())


class Call:
    """`function(*args, **kwargs)`, where the function is a method of the module."""

    def __init__(
        self,
        module: nn.Module,
        anatomy: Anatomy,
        method: str,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> None:
        self.module, self.anatomy, self.method, self.function = module, anatomy, method, function
        self.args, self.kwargs = args, kwargs
        self.tree: pytree.Tree | None = None
        if len(args) == 1 and not kwargs and type(args[0]) is Tensor:
            self.spec: pytree.TreeSpec = _ONE_TENSOR
            self.leaves = self.tensors = [args[0]]
        else:
            self.tree = pytree.Tree((args, kwargs))
            self.spec, self.leaves = self.tree.spec, self.tree.leaves
            self.tensors = [leaf for leaf in self.leaves if isinstance(leaf, Tensor)]
        self.count, self.serial = len(self.leaves), next(_serials)
        self.within: str | None = None  # a model that runs once, of which this is a part
        self.part_of: str | None = None  # a model that cannot be split itself
        self.fused = False  # whether a loss was computed along with it
        self.trained = False  # whether its forward has run a backward
        self.settings = Settings.now()
        self.context = adapters.context_of(module) if anatomy.is_adapted else nullcontext
        self.tile_budget = _LARGEST_COPY  # the bytes that a tile of its logits may take
        self.weights = anatomy.weights()
        self.versions = list(map(internals.version, self.tensors))
        self.weight_versions = internals.versions(self.weights)
        self.collectives = internals.collectives_so_far()
        self.copies: dict[int, Tensor] = {}  # of inputs, by position in `tensors`
        self.attempted = False  # whether it has run on the user's own arguments
        self.since = internals.next_sequence_number()
        self._computed: list[tuple[dict[str, Any], str, Tensor]] | None = None
        self._devices: set[torch.device] | None = None  # of the weights

    def remember(self, learning: bool = False) -> None:
        """Takes the snapshot. A `learning` one also copies what few forwards ever change."""
        anatomy = self.anatomy
        self.snapshot, self._learning = Snapshot(self.module, anatomy, learning), learning
        self.rng_state = _NO_RNG_STATE
        if anatomy.may_draw:
            sources = rng.generators(self.devices(), anatomy.is_custom)
            self.rng_state = RngState(sources + anatomy.generators)
        if learning or anatomy.changes_inputs:
            self.copy_inputs()

    def finish(self) -> tuple[dict[tuple[int, str], Any], list[int]]:
        """After the forward: the attributes that it set, and the inputs that it changed."""
        changes, inputs = self.snapshot.changes(), self.changed_inputs()
        if changes:
            self.snapshot.learn(changes)
        if self._learning:
            self.snapshot.buffers.learn()
        self.anatomy.changes_inputs |= bool(inputs)
        self.anatomy.changes_state |= bool(changes)
        return changes, inputs

    def copy_inputs(self) -> None:
        self.copies = {
            index: host.copy(tensor)
            for index, tensor in enumerate(self.tensors)
            if host.is_dense(tensor)
            and tensor.nbytes < _LARGEST_COPY
            and host.has_room(tensor.nbytes)
            and not host.overlaps(tensor)
        }

    @property
    def name(self) -> str:
        return type(internals.uncompiled_module(self.module)).__name__

    def devices(self) -> set[torch.device]:
        if self._devices is None:
            self._devices = set(map(_device, self.weights))
        return (self._devices | set(map(_device, self.tensors))) - _HOST

    def shares(self) -> dict[torch.device, float]:
        """How its memory is spread over its devices: evenly, until a proof has measured that."""
        devices = self.devices()
        return self.anatomy.shares or dict.fromkeys(devices, 1 / max(len(devices), 1))

    def work(self) -> int:
        """A measure of how much memory the call takes, to compare it with others of its model."""
        return max(1, sum(tensor.numel() for tensor in self.tensors))

    def signature(self) -> Hashable:
        """Calls with the same signature can be split in the same way."""
        first = next((leaf.shape for leaf in self.tensors if leaf.dim() and not leaf.is_nested), ())
        leaves = [
            (
                getattr(leaf, "dtype", None),
                getattr(leaf, "requires_grad", None),
                tuple((size in first[:1], size in first[1:2]) for size in extent(leaf)),
            )
            for leaf in self.inputs()
        ]
        return pytree.outline(self.spec), *leaves, self.snapshot.switches(), self.settings

    def numbers(self) -> tuple[Any, ...]:
        """All else that the forward is given or finds on the model, and that is not a tensor."""
        others = [pickle.dumps(leaf) for leaf in self.leaves if not isinstance(leaf, Tensor)]
        return *self.snapshot.numbers(), *others, *pytree.numbers(self.spec)

    def build(self) -> list[Any]:
        """What a proof takes to be unchanged while a cell runs. It holds no tensor."""
        weights = [(id(x), x.dtype, x.device) for x in self.weights]
        return [*weights, *map(id, self.anatomy.descendants), *self.anatomy.variables.code]

    def original(self) -> Any:
        self.attempted = True
        return self.function(*self.args, **self.kwargs)

    def computed_weights(self) -> list[tuple[dict[str, Any], str, Tensor]]:
        if self._computed is None:
            self._computed = self.anatomy.computed_weights(self.module)
        return self._computed

    def inputs(self) -> list[Any]:
        """All that a gradient may flow to, apart from leaves of the graph."""
        return self.leaves + [tensor for *_, tensor in self.computed_weights()]

    def running_statistics(self) -> list[Tensor]:
        if self.anatomy.is_adapted:
            return adapters.statistics_of(self.module)
        root = [self.module] if internals.keeps_running_statistics(self.module) else []
        norms = (norm for norm in (*root, *self.anatomy.norms) if norm.training)
        buffers = values_of(map(internals.buffers_of, norms))
        return [buffer for buffer in buffers if buffer is not None and buffer.is_floating_point()]

    def changed_inputs(self) -> list[int]:
        versions = list(map(internals.version, self.tensors))
        if versions == self.versions:
            return []
        return [i for i, version in enumerate(versions) if version != self.versions[i]]

    def obstacle(self) -> str | None:
        """Why the call cannot be made again, if so."""
        if self.trained:
            return f"{self.name} had run a backward inside its forward. Start with --micro-batch N."
        versions = internals.versions(self.weights)
        if versions != self.weight_versions:
            return f"the weights of {self.name} have changed since its forward began."
        if self.tensors and any(
            i not in self.copies or self.tensors[i].requires_grad for i in self.changed_inputs()
        ):
            return (
                f"an input of {self.name} was changed in place. "
                "Write `x = x - 1` rather than `x -= 1`."
            )
        if name := self.snapshot.buffers.lost():
            return f"{self.name} has changed its buffer {name!r}, and there is no copy of it."
        return None

    def rewind(self) -> None:
        """Takes back what an attempt did to the model, the generators and the arguments."""
        self.snapshot.restore()
        self.rng_state.restore()
        if self.attempted:
            if self.tree:
                self.tree.restore()
            for index, values in self.copies.items():
                host.overwrite(self.tensors[index], values)
        self.accept_versions()

    def accept_versions(self) -> None:
        self.versions = list(map(internals.version, self.tensors))
        self.weight_versions = internals.versions(self.weights)

    def bind(self, leaves: list[Any]) -> None:
        """Gives the call other arguments, or with an empty list lets go of them."""
        self.leaves, self.tree, self.copies, self.attempted = leaves, None, {}, False
        self.tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        self.args, self.kwargs = (), {}
        if leaves:
            self.args, self.kwargs = pytree.build(self.spec, leaves)
            self.tree = pytree.Tree((self.args, self.kwargs))
            self.versions = list(map(internals.version, self.tensors))
            self.since = internals.next_sequence_number()
            self.collectives = internals.collectives_so_far()
            if self.anatomy.changes_inputs:
                self.copy_inputs()

    @contextmanager
    def bound_to(self, leaves: list[Any]) -> Iterator[None]:
        self.bind(leaves[: self.count])
        try:
            yield
        finally:
            self.bind([])

    def has_cudnn_dropout(self) -> bool:
        """cuDNN's RNNs draw from a state of their own, which cannot be saved.

        They seed it from the generator whenever that has been set. So two runs draw alike only if
        the generator is set before both, and then neither draws what the plain cell would have.
        """
        rnns = [self.module] if isinstance(self.module, nn.RNNBase) else self.anatomy.rnns
        return any(rnn.training and rnn.dropout > 0 and self.weights[0].is_cuda for rnn in rnns)

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Goes back to the call's start for a while, and then returns to the present."""
        state, rng_state = Snapshot(self.module, self.anatomy), RngState(self.rng_state.sources)
        with Undo(state.restore), Undo(rng_state.restore):
            self.snapshot.restore()
            self.rng_state.restore()
            yield


def extent(leaf: Any) -> tuple[int, ...]:
    """The sizes of the dimensions along which a leaf could be split."""
    if isinstance(leaf, Tensor):
        return tuple(leaf.shape) if leaf.layout is torch.strided and not leaf.is_nested else ()
    return tuple(leaf.shape) if hasattr(leaf, "shape") else (len(leaf),)


_ONE_TENSOR = pytree.Tree(((torch.empty(0, device="meta"),), {})).spec
