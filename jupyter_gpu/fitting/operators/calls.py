"""Takes an operator's call apart, and makes it on tensors that have no data."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jupyter_gpu.fitting.utils import internals, modes, pytree

_META = torch.device("meta")
_PRODUCTS = re.compile("mm|mv|dot|conv|attention|rnn|cdist|euclidean|linear|::")
_STRIDED = ("mm", "addmm", "bmm", "baddbmm", "sum", "copy", "_to_copy", "cat", "fill")
_UNMARKED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")


class Operator(NamedTuple):
    """What its schema and its tags say."""

    name: str  # as in `Use`
    arguments: tuple[str, ...]
    writes: tuple[str, ...]
    defaults: dict[str, Any]
    is_view: bool
    is_pointwise: bool
    is_seeded: bool
    is_composite: bool  # made of others, and seen whole only in inference mode
    is_over_lists: bool
    is_a_product: bool  # so that its kernel depends on settings such as TF32
    returns_one_tensor: bool

    @property
    def takes_any_strides(self) -> bool:
        """Known of these. Another kernel may rely on its callers for contiguous operands."""
        return self.is_pointwise or self.name in _STRIDED

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """The arguments by name, in the schema's order."""
        found = self.defaults | dict(zip(self.arguments, args, strict=False)) | kwargs
        return {name: found[name] for name in self.arguments if name in found}

    def draws(self, given: dict[str, Any]) -> bool:
        rate = given.get("dropout_p", given.get("dropout", 1))
        return bool(self.is_seeded and rate and given.get("train") is not False)


OPERATORS: dict[int, Operator] = {}  # by the id of each that has been asked for, which is quicker


@functools.cache  # which also keeps it alive, so that its id stays its own
def operator_of(func: Any) -> Operator:
    full, arguments, writes, defaults = internals.describe(func)
    name = full.removeprefix("aten::")
    name = name if name.endswith("__") else name.removesuffix("_")
    reshapes = torch.Tag.inplace_view in func.tags and name not in ("resize", "resize_as", "set")
    OPERATORS[id(func)] = Operator(
        name,
        arguments,
        () if reshapes else writes,
        defaults,
        (func.is_view and name != "lift_fresh") or reshapes or name in _UNMARKED_VIEWS,
        torch.Tag.pointwise in func.tags,
        torch.Tag.nondeterministic_seeded in func.tags,
        internals.is_composite(func),
        "_foreach_" in name or (name.startswith("_fused_") and "grads" in arguments),
        bool(_PRODUCTS.search(name)),
        internals.types_returned(func) == ["Tensor"],
    )
    return OPERATORS[id(func)]


def flat_tensors(values: Any) -> list[Tensor]:
    """Those among an operator's arguments or results, which are never nested deeper than a list."""
    found = []
    for value in (values,) if isinstance(values, Tensor) else values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += [item for item in value if isinstance(item, Tensor)]
    return found


def results_in(result: Any) -> list[Tensor]:
    return flat_tensors(result) if isinstance(result, Tensor | list | tuple) else []


def named_tensors(given: dict[str, Any]) -> list[tuple[str, Tensor]]:
    return [(name, tensor) for name, value in given.items() for tensor in flat_tensors((value,))]


def is_for_a_subclass(types: tuple[type, ...]) -> bool:
    """A mode then declines, and sees the operators that the subclass runs on its inner tensors."""
    plain: Any = Tensor.__torch_dispatch__
    return any(getattr(kind, "__torch_dispatch__", plain) is not plain for kind in types)


def device_of(given: dict[str, Any]) -> torch.device:
    """Where the operator's results will be."""
    if (device := given.get("device")) is not None:
        return torch.empty(0, device=device).device  # with the current card's index
    devices = (tensor.device for tensor in flat_tensors(given.values()) if not tensor.is_cpu)
    return next(devices, torch.device("cpu"))


def call_with(func: Any, given: dict[str, Any], change: Callable[[Tensor], Tensor]) -> Any:
    """Calls the operator with each tensor changed, in the order of `named_tensors`."""
    return func(**{name: pytree.swap(value, Tensor, change) for name, value in given.items()})


def on_meta(func: Any, given: dict[str, Any]) -> Any:
    """The result's shapes, strides and dtypes. Raises RuntimeError if they cannot be told."""
    if not internals.runs_on_meta(func):
        raise NotImplementedError

    def like(tensor: Tensor) -> Tensor:
        size = tensor.storage_offset() * tensor.element_size() + extent_in_bytes(tensor)
        return internals.alias(torch.UntypedStorage(size, device=_META), tensor)

    if operator_of(func).name == "index" and "indices" in given:
        given = given | {"indices": [*_without_masks(given["indices"])]}
    return call_with(func, given | ({"device": _META} if "device" in given else {}), like)


def _without_masks(indices: list[Tensor | None]) -> Iterator[Tensor | None]:
    """Only the mask's values decide the shape of a boolean index, and those may be at hand."""
    for index in indices:
        if index is not None and index.dtype == torch.bool and internals.storage_of(index).nbytes():
            yield from [
                torch.empty(int(index.count_nonzero()), dtype=torch.int64, device=_META)
            ] * index.dim()
        else:
            yield index


def bytes_of_results(func: Any, given: dict[str, Any]) -> int | None:
    """None where that depends on the values, or nobody has said how to work it out."""
    try:
        return sum(map(extent_in_bytes, results_in(on_meta(func, given))))
    except Exception:
        return None


def extent_in_bytes(tensor: Tensor) -> int:
    """From its first entry to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    entries = 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0
    return entries * tensor.element_size()


def view_without_data(func: Any, given: dict[str, Any]) -> Any:
    """A view operator's result, for a tensor whose storage is empty. PyTorch's would refuse."""
    base = flat_tensors(given.values())[0]
    alias = functools.partial(internals.alias, internals.storage_of(base))
    with modes.inference(base.is_inference()):  # a view is of its base's kind
        return pytree.swap(on_meta(func, given), Tensor, alias)


def without_data(like: Tensor, device: torch.device) -> Tensor:
    """A tensor of that form on the device, whose storage is empty until it is resized."""
    return internals.alias(internals.storage_of(torch.empty(0, device=device)), like)
