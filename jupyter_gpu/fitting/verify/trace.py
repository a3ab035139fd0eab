"""Watches every operator of a trial: what derives from the samples, and what memory it takes."""

from __future__ import annotations

import functools
import itertools
import re
import weakref
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from jupyter_gpu.fitting import capture
from jupyter_gpu.fitting.batching import Traced
from jupyter_gpu.fitting.utils import errors, host, internals, tolerances
from jupyter_gpu.fitting.utils.errors import CannotSplit, blamed_on
from jupyter_gpu.fitting.utils.pytree import tensors_in
from jupyter_gpu.fitting.utils.storages import LiveBytes

_T = TypeVar("_T")
_ACROSS_A_DIM = re.compile(
    r"(nan)?(sum|mean|median)|prod|(a|arg|cum)?(min|max)|aminmax|any|all|(var|std)(_mean)?|mode"
    r"|(linalg_vector_)?norm|log(cum)?sumexp|kthvalue|count_nonzero|_(log_|safe_)?softmax"
    r"|cumsum|cumprod|topk|roll|flip"
)
_CONTRACTING = {"mm": "self", "bmm": "self", "mv": "self", "dot": "self"} | {
    "addmm": "mat1", "baddbmm": "batch1", "addmv": "mat",
}  # fmt: skip
_ROUNDING = frozenset([*_CONTRACTING, "convolution", "sum", "mean"])
_COUNTING = frozenset(["nonzero", "masked_select", "_unique2", "unique_dim"])
_ALONG_DIM = re.compile(r"gather|scatter(_add|_reduce)?|index_(select|add|copy|fill|reduce)")
_POOLING = (
    "index_add",
    "index_reduce",
    "scatter_add",
    "scatter_reduce",
    "bincount",
    "histc",
    "_unique2",
    "unique_dim",
)
_TALLYING = ("sum", "nansum", "count_nonzero", "cumsum", *_POOLING)
_COMPARING = frozenset(["eq", "ne", "lt", "le", "gt", "ge"])
_DRAWS = {"bernoulli": 1, "randint": 0, "random": 0, "multinomial": 0}


class Event(NamedTuple):
    """An operator that combined entries along some dimensions, and the sizes of those."""

    name: str
    sizes: tuple[int, ...]
    bounds: tuple[int, ...] = ()  # of a slice


@dataclass
class Origin:
    """Where the contents of one storage come from."""

    samples: bool = False  # from the samples of the batch
    counted: bool = False  # its length depends on their values
    events: int = 0  # a bit for each Event on the way
    fresh: bool = True  # allocated during the run
    serial: int = field(default_factory=itertools.count().__next__)


class Trace(internals.TorchDispatchMode):
    """Makes the run repeatable and harmless: draws are constants, and outside writes undone."""

    def __init__(self, jitter: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.jitter = jitter  # add a rounding error, to see how far it carries
        self.events: list[Event] = []
        self.limits = 0  # bits of the events that cap a list of samples at a fixed length
        self.read = 0  # bits of the events whose results Python has read
        self._slices = self._tallies = 0
        self._real = 0  # bits of the events where a test of the whole is no `any` of its parts
        self.drew = False
        self.eps = 0.0
        self.float16 = False
        self.backward_to: set[tuple[int, ...]] | None = None  # the shapes of the weights
        self.live = LiveBytes(), LiveBytes()  # those that do not, and do, grow with the samples
        self.largest = 0
        self.made: Counter[torch.device] = Counter()  # bytes that grow with the samples
        self.written: list[tuple[Tensor, Tensor]] = []  # outside tensors, and what they held
        self._watching, self._in_operator = True, False
        self._origins: dict[int, tuple[weakref.ref[Any], Origin]] = {}

    def origin(self, tensor: Tensor) -> Origin:
        if isinstance(tensor, Traced):
            return Origin(samples=True)
        if not host.is_dense(tensor):
            return Origin(samples=not isinstance(tensor, torch.nn.Parameter), fresh=False)
        storage = tensor.untyped_storage()
        known = self._origins.get(id(storage))
        if known is None or known[0]() is not storage:
            known = self._origins[id(storage)] = weakref.ref(storage), Origin(fresh=False)
        return known[1]

    def survivors(self) -> list[weakref.ref[Any]]:
        """What the run made from the samples and is still alive."""
        return [
            ref for ref, o in self._origins.values() if o.fresh and o.samples and ref() is not None
        ]

    def undo_writes(self) -> None:
        for tensor, values in reversed(self.written):
            host.overwrite(tensor, values)

    def unseen(self, function: Callable[..., _T]) -> Callable[..., _T]:
        """The function, with its operators left out of the trace."""

        def call(*args: Any) -> _T:
            self._watching = False
            try:
                with blamed_on("check"):
                    return function(*args)
            finally:
                self._watching = True

        return call

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not self._watching:
            return func(*args, **(kwargs or {}))
        try:
            return self._watch(func, args, kwargs)
        except Exception as error:  # not `blamed_on`, which would cost every operator its time
            errors.tag(error, "model" if self._in_operator else "check")
            raise
        finally:
            self._in_operator = False

    def _operator(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Runs what may fail through the model's own fault."""
        self._in_operator = True
        result = function(*args, **kwargs)
        self._in_operator = False
        return result

    def _watch(self, func: Any, args: Any, kwargs: Any) -> Any:
        full_name, names, writes, defaults = internals.describe(func)
        if func.is_view and full_name not in ("aten::slice", "aten::select", "aten::lift_fresh"):
            return self._operator(func, *args, **(kwargs or {}))  # origins are kept by storage
        if "c10d" in full_name:
            raise CannotSplit("its forward communicates with other processes")
        name = full_name.partition("::")[2].rstrip("_")
        kwargs = dict(kwargs or {})
        given = defaults | dict(zip(names, args, strict=False)) | kwargs
        operands = list(tensors_in((args, kwargs)))
        origins = [self.origin(tensor) for tensor in operands]
        made = Origin(any(o.samples for o in origins), any(o.counted for o in origins))
        for origin in origins:
            made.events |= origin.events
        self._operator(_check_indices, name, given)
        if given.get("scale_grad_by_freq") and made.samples:
            raise CannotSplit("an embedding's gradient depends on how often the batch has a token")
        if made.samples and self.backward_to is None:
            self._note_event(name, given, made)
        targets = list(tensors_in([given.get(key) for key in writes])) if writes else []
        if targets and torch.Tag.inplace_view not in func.tags:
            self._back_up(targets)

        rate = "p" if name == "native_dropout" else "dropout_p"
        if given.get(rate):
            self.drew |= given.get("train") is not False
            args = tuple(0.0 if key == rate else arg for key, arg in zip(names, args, strict=False))
            kwargs |= {rate: 0.0} if rate in kwargs else {}
        result = self._operator(func, *args, **kwargs)
        outputs = list(tensors_in(result))
        if _is_a_draw(func):
            self._make_constant(name, given, outputs)
        for tensor in outputs + targets:
            self._note_output(tensor, made, name, operands, any(tensor is t for t in targets))
        return result

    def _note_event(self, name: str, given: dict[str, Any], made: Origin) -> None:
        masked = name == "index" and any(
            t.dtype == torch.bool for t in tensors_in(given["indices"])
        )
        if name in ("_local_scalar_dense", "is_nonzero", "equal", "allclose"):
            # Libraries read lengths to size their kernels, and anyone may assert on a mask.
            counted = given["self"].dtype != torch.bool and capture.called_by_user()
            self.read |= made.events if counted else made.events & self._real
        if name in _COMPARING and made.events & self._tallies and capture.called_by_user():
            other = given["other"]
            if isinstance(other, Tensor) or other != 0:
                self._real |= made.events & self._tallies
        made.counted |= masked or name in _COUNTING
        source = given.get(_CONTRACTING.get(name, "self"))
        if not (isinstance(source, Tensor) and host.is_dense(source) and source.dim()):
            return
        bit = 1 << len(self.events)
        bounds: tuple[int, ...] = ()
        if name == "slice":
            bounds = given["start"] or 0, min(given["end"] or 2**62, 2**62), given["step"]
            if bounds == (0, 2**62, 1):
                return
            self._slices |= bit
            if made.counted and source.shape[given["dim"]] < bounds[1] < 2**62:
                self.limits |= bit
        elif (
            name == "select"
        ):  # x[:, 0] shows that a second dimension is time, and holds no samples
            if given["dim"] % source.dim() == 0:
                return
            bounds = (given["index"],)
            self._slices |= bit
        elif name in _POOLING:
            if not capture.called_by_user():  # a library's experts gather their tokens like this
                return
            if "index" in given:  # into a table: it pools samples unless the table grows with them
                bounds, source = (source.shape[given["dim"]],), given["index"]
                given = {"dim": given["dim"] if source.dim() > 1 else None}
        elif name not in _CONTRACTING and (not _ACROSS_A_DIM.fullmatch(name) or "other" in given):
            return
        dims = -1 if name in _CONTRACTING else given.get("dim", given.get("dims"))
        dims = [dims] if isinstance(dims, int) else dims or range(source.dim())
        made.events |= bit
        self._tallies |= bit * (name in _TALLYING)
        self._real |= bit * source.is_floating_point()
        self.events.append(Event(name, tuple(source.shape[dim] for dim in dims), bounds))

    def _back_up(self, targets: list[Tensor]) -> None:
        for tensor in targets:
            outside = host.is_dense(tensor) and not self.origin(tensor).fresh
            if outside and tensor.numel() and not host.overlaps(tensor):
                self.written.append((tensor, host.copy(tensor)))

    def _make_constant(self, name: str, given: dict[str, Any], outputs: list[Tensor]) -> None:
        self.drew = True
        if name.startswith("rrelu"):
            outputs[0].copy_(torch.nn.functional.leaky_relu(given["self"], 0.25))
        elif name == "randperm":  # not the identity: a shuffle of the samples has to show
            outputs[0].copy_(outputs[0].sort().values.roll(1))
        elif name == "normal" and isinstance(given.get("mean"), Tensor):
            outputs[0].copy_(given["mean"] + 0.5 * given["std"])
        elif outputs:
            kind = name.removesuffix("_like")
            outputs[0].fill_(given.get("low", _DRAWS[kind]) if kind in _DRAWS else 0.5)

    def _note_output(
        self, tensor: Tensor, made: Origin, name: str, operands: list[Tensor], written: bool
    ) -> None:
        if not host.is_dense(tensor):
            return
        storage, origin = tensor.untyped_storage(), self.origin(tensor)
        aliased = any(host.is_dense(t) and t.untyped_storage() is storage for t in operands)
        if aliased and not written and name != "lift_fresh":
            origin.events |= made.events & self._slices
            return
        # These take only the dtype and device, or the shape, of their operand.
        if not (name.startswith("new_") or name.endswith("_like")):
            origin.counted |= made.counted
            origin.events |= made.events
        origin.samples |= made.samples and not (name.startswith("new_") and tensor.numel() == 1)
        if written or origin.fresh:
            return
        origin.fresh = True
        eps = tolerances.epsilon(tensor.dtype, tensor.device, name)
        self.eps = max(self.eps, eps * made.samples)
        if self.jitter and eps and name in _ROUNDING:
            signs = torch.arange(tensor.numel(), device=tensor.device).square_().remainder_(7) < 2
            tensor.mul_(signs.view(tensor.shape).to(tensor.dtype).mul_(2 * eps).add_(1 - eps))
        self.float16 |= tensor.dtype == torch.float16
        if self.backward_to is None or tuple(sorted(tensor.shape)) not in self.backward_to:
            self.live[made.samples].add(storage)
            self.largest = max(self.largest, made.samples * storage.nbytes())
            self.made[tensor.device] += made.samples * storage.nbytes()


@functools.cache
def _is_a_draw(operator: Any) -> bool:
    """Whether its result is a draw, rather than something that it applies dropout to."""
    name, arguments = internals.describe(operator)[:2]
    dropout = name == "aten::native_dropout" or {"dropout_p", "dropout"} & set(arguments)
    return torch.Tag.nondeterministic_seeded in operator.tags and not dropout


def _check_indices(name: str, given: dict[str, Any]) -> None:
    """On a GPU, an index out of range ends the CUDA context, and a wrong guess can cause one."""
    pairs: list[tuple[Tensor, int]] = []
    if _ALONG_DIM.fullmatch(name) and given["self"].dim():
        pairs = [(given["index"], given["self"].shape[given["dim"]])]
    elif name == "embedding":
        pairs = [(given["indices"], len(given["weight"]))]
    elif name in ("take", "put"):
        pairs = [(given["index"], given["self"].numel())]
    elif name in ("index", "index_put", "_index_put_impl"):
        dim = 0
        for index in given["indices"]:
            is_mask = index is not None and index.dtype in (torch.bool, torch.uint8)
            if index is not None and not is_mask and dim < given["self"].dim():
                pairs.append((index, given["self"].shape[dim]))
            dim += index.dim() if is_mask else 1
    for index, size in pairs:
        if (
            host.is_dense(index)
            and index.numel()
            and not -size <= index.min() <= index.max() < size
        ):
            raise IndexError(f"an index of {name} lies outside the {size} entries")
