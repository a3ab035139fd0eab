"""Which variables hold tensor memory."""

from __future__ import annotations

import gc
import os
import sys
import sysconfig
import types
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor

_MAX_OBJECTS = 500_000  # for each variable, so that a huge object graph cannot stall the answer
_OPAQUE = (types.ModuleType, types.FrameType, types.CodeType, types.BuiltinFunctionType)

ELSEWHERE = "(other Python objects)"

_INSTALLED = "site-packages", "dist-packages", sysconfig.get_path("stdlib") + os.sep
_Block = tuple[str, int]  # a storage's device and address


@dataclass(frozen=True)
class Holder:
    """One variable's memory on one device."""

    name: str
    kind: str
    device: str
    size: int  # bytes that no holder before it accounts for
    shared: int  # further bytes, counted under the names in `shared_with`
    shared_with: tuple[str, ...]


def find_holders(
    namespace: Mapping[str, object], skip: Iterable[object] = (), *, complete: bool = False
) -> list[Holder]:
    """Largest first, accelerators before the host. Objects in `skip` are not looked into.

    A `complete` list has one more holder on each accelerator, for the tensors that no name reaches.
    """
    if "torch" not in sys.modules:
        return []
    namespace = {name: value for name, value in namespace.items() if isinstance(name, str)}
    closed = set(map(id, skip))
    owners: dict[_Block, str] = {}
    holders = []
    found = {name: _blocks(value, closed) for name, value in namespace.items()}

    # Weights belong to the model, not to its optimizer or to a variable for one of its layers.
    def precedence(name: str) -> tuple[int, bool, int]:
        size = sum(found[name].values()) if name.isidentifier() else 0  # others keep their order
        return _rank(namespace[name]), not name[:1].isalpha(), -size

    for name in sorted(filter(found.__getitem__, found), key=precedence):
        for device in sorted({device for device, _ in found[name]}):
            sizes: Counter[str] = Counter()
            for block, size in found[name].items():
                if block[0] == device:
                    sizes[owners.setdefault(block, name)] += size
            own = sizes.pop(name, 0)
            kind = _describe(namespace[name]) if name.isidentifier() else ""
            if own or name.isidentifier():
                holders.append(Holder(name, kind, device, own, sizes.total(), tuple(sizes)))
    rest: Counter[str] = Counter()
    for block, size in _blocks(_live_tensors() if complete else (), closed).items():
        if block not in owners and block[0] != "cpu":
            rest[block[0]] += size
    kind = "a module's globals, a cache or a thread"
    holders += [Holder(ELSEWHERE, kind, device, size, 0, ()) for device, size in rest.items()]
    return sorted(holders, key=lambda held: (held.device == "cpu", -held.size, -held.shared))


def bytes_by_device(roots: object) -> Counter[str]:
    """The tensor memory that can be reached from `roots`, each storage counted once."""
    sizes: Counter[str] = Counter()
    if "torch" in sys.modules:
        for (device, _), size in _blocks(roots, set()).items():
            sizes[device] += size
    return sizes


def live_bytes_by_device() -> Counter[str]:
    """The memory of every tensor that Python knows, whoever holds it."""
    return bytes_by_device(_live_tensors()) if "torch" in sys.modules else Counter()


def _live_tensors() -> list[Tensor]:
    tensor = sys.modules["torch"].Tensor
    return [item for item in gc.get_objects() if issubclass(type(item), tensor)]


def _internals() -> Any:
    """It imports torch, so it is for when a tensor has been found."""
    from jupyter_gpu.fitting.utils import internals

    return internals


def _rank(value: object) -> int:
    torch = sys.modules["torch"]
    kinds = (torch.nn.Module, torch.optim.Optimizer, torch.Tensor, object)
    if _is_view(value):
        return len(kinds)
    return next(rank for rank, kind in enumerate(kinds) if issubclass(type(value), kind))


def _is_view(value: Any) -> bool:
    return (
        issubclass(type(value), sys.modules["torch"].Tensor)
        and _internals().base_of(value) is not None
    )


def _describe(value: Any) -> str:
    from jupyter_gpu.fitting.utils.graph import node_of  # torch is there, since it holds a tensor

    if issubclass(type(value), sys.modules["torch"].Tensor) and not value.is_nested:
        shape = f"[{'×'.join(map(str, value.shape))}]" + " view" * _is_view(value)
        graph = ", with its graph" if node_of(value) is not None else ""
        return f"{str(value.dtype).removeprefix('torch.')} {shape}{graph}"
    if type(value) in (list, tuple, dict, set):
        return f"{type(value).__name__} of {len(value):,}"
    return type(value).__name__


def _blocks(root: object, closed: set[int]) -> dict[_Block, int]:
    """Follows the collector's references, so no property or `__iter__` of the user's runs."""
    tensor = sys.modules["torch"].Tensor
    array: Any = getattr(sys.modules.get("numpy"), "ndarray", ())
    untracked = array, dict, tuple  # the collector ignores a container of nothing but arrays
    blocks: dict[_Block, int] = {}
    seen: dict[int, object] = {}  # holds each object, or the id of a temporary would be reused
    pending: list[Any] = [root]
    while pending and len(seen) < _MAX_OBJECTS:
        item = pending.pop()
        if id(item) in seen or id(item) in closed or issubclass(type(item), _OPAQUE):
            continue
        seen[id(item)] = item
        if issubclass(type(item), tensor):
            pending += _inspect(item, blocks, seen)
        elif type(item) is types.FunctionType:
            pending += [item.__closure__, item.__defaults__]  # its globals are not its own
        elif issubclass(type(item), type):
            pending += [*vars(item).values(), *item.__bases__] if _is_users(item) else []
        else:
            inner = gc.get_referents(item)
            if issubclass(type(item), array) and (plain := array.view(item, array)).dtype == object:
                inner += plain.ravel().tolist()  # NumPy tells the collector nothing
            pending += [x for x in inner if gc.is_tracked(x) or issubclass(type(x), untracked)]
    return blocks


def _is_users(kind: type) -> bool:
    """Whether the class comes from the notebook or the user's own files."""
    home = kind.__module__
    if home in sys.builtin_module_names or home.partition(".")[0] in ("torch", "jupyter_gpu"):
        return False
    path = getattr(sys.modules.get(home), "__file__", None) or ""
    return not any(part in path for part in _INSTALLED)


def _inspect(tensor: Tensor, blocks: dict[_Block, int], seen: dict[int, object]) -> list[object]:
    """Notes the tensor's own storage, and returns what else it keeps alive."""
    torch = sys.modules["torch"]
    kept: list[object] = list(vars(tensor).values())  # a wrapper subclass has its data here
    try:
        if tensor.is_leaf or tensor.retains_grad:
            kept.append(tensor.grad)
        kept += _saved_for_backward(tensor.grad_fn, seen)
        if tensor.is_sparse:
            kept += _internals().parts_of_sparse(tensor)
        elif tensor.layout in (torch.sparse_csr, torch.sparse_bsr):
            kept += [tensor.crow_indices(), tensor.col_indices(), tensor.detach().values()]
        elif (storage := tensor.untyped_storage()).device.type != "meta" and storage.data_ptr():
            block = str(storage.device), storage.data_ptr()
            blocks[block] = max(storage.nbytes(), blocks.get(block, 0))
    except (RuntimeError, ValueError):
        pass  # lazy parameters and some subclasses have no storage
    return kept


def _saved_for_backward(root: Any, seen: dict[int, object]) -> Iterator[object]:
    """What a graph keeps until its backward runs: the cost of `losses.append(loss)`."""
    pending = [root]
    while pending:
        node = pending.pop()
        if node is None or id(node) in seen:
            continue
        seen[id(node)] = node
        pending += [parent for parent, _ in node.next_functions]
        for saved in _internals().saved_by(node):
            yield getattr(saved, "data", None)  # older releases do not show it
