"""What each torch function does with the placeholder of a wide tensor. None means no rule."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from jupyter_gpu.fitting.batching import losses
from jupyter_gpu.fitting.batching.rows import layout
from jupyter_gpu.fitting.batching.rows.recipe import Node, Operand, Recipe, Step, tried
from jupyter_gpu.fitting.batching.rows.value import Form, Rows, rows_of
from jupyter_gpu.fitting.utils import host, internals, placeholder, pytree
from jupyter_gpu.fitting.utils.modes import Settings
from jupyter_gpu.fitting.utils.placeholder import Lazy

_CASTS = frozenset(["float", "double", "half", "bfloat16", "to", "type_as"])
_ENTRYWISE = frozenset(
    [
        "detach",
        "clone",
        "masked_fill",
        "where",
        "softplus",
        "logsigmoid",
        "log_sigmoid",
        "gelu",
        "silu",
        "eq",
        "ne",
        "lt",
        "le",
        "gt",
        "ge",
        "__pow__",
        "__rpow__",
        "__rsub__",
        "__rdiv__",
        "__rtruediv__",
        "__truediv__",
        "__neg__",
        "__mul__",
        "__rmul__",
        "__add__",
        "__radd__",
        "__sub__",
        "__eq__",
        "__ne__",
        "__lt__",
        "__le__",
        "__gt__",
        "__ge__",
        "__and__",
        "__or__",
        "__invert__",
    ]
)
_KEEPING_THE_WIDTH = frozenset(["softmax", "log_softmax", "cumsum"])
# Each with the position of its `dim`.
_NARROWING = dict.fromkeys(
    [
        "sum",
        "mean",
        "amax",
        "amin",
        "max",
        "min",
        "argmax",
        "argmin",
        "logsumexp",
        "var",
        "std",
        "any",
        "all",
        "gather",
    ],
    1,
) | {"topk": 2, "norm": 2, "take_along_dim": 2}
_LINEAR = F.linear
_LOSSES = {f.__name__: f for f in (*losses.BUILTIN_LOSSES, F.kl_div)}


def started(input: Tensor, weight: Tensor, bias: Any, budget: int) -> Tensor:
    hidden = input if torch.is_grad_enabled() else input.detach()
    args = Operand(hidden, True), *(x if x is None else Operand(x, False) for x in (weight, bias))
    step = Step(_LINEAR, args, {}, Settings.now())
    found = tried(step, _without_rows([]))
    form = Form(
        len(weight), input.dim() - 1, found.dtype, found.device, found.requires_grad, budget
    )
    return Rows(Recipe(step), form).placeholder()


def _without_rows(wide: list[Rows]) -> Callable[[Node], Tensor]:
    forms: dict[Node, Form] = {rows.recipe.last: rows.form for rows in wide}

    def like(node: Node) -> Tensor:
        if isinstance(node, Operand):
            x = node.tensor
            if not node.by_row:
                return x
            width, dtype, device, trained = x.shape[-1], x.dtype, x.device, x.requires_grad
        else:
            form = forms[node]
            width, dtype, device, trained = form.width, form.dtype, form.device, form.requires_grad
        return torch.empty(0, width, dtype=dtype, device=device, requires_grad=trained)

    return like


def apply(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = getattr(function, "__name__", "")
    tensors = list(pytree.tensors_in((args, kwargs)))
    wide = [rows for tensor in tensors if (rows := rows_of(tensor))]
    ours = (getattr(function, "__module__", None) or "torch").startswith(("torch", "jupyter_gpu"))
    if not (wide and ours) or "out" in kwargs or kwargs.get("inplace") or internals.in_transform():
        return None
    if not all(type(tensor) is Lazy or host.is_dense(tensor) for tensor in tensors):
        return None
    if name in _LOSSES:
        return _loss(function, name, args, kwargs)
    if name in _ENTRYWISE or _is_pointwise(name):
        return _entrywise(function, args, kwargs, wide)
    if not args or rows_of(args[0]) is not wide[0] or len(wide) > 1:
        return None
    if name in _CASTS or name == "cpu":
        return _cast(function, name, args, kwargs, wide[0])
    if name in _KEEPING_THE_WIDTH or name in _NARROWING:
        return _along_a_dim(function, name, args, kwargs, wide[0])
    return layout.rearranged(function, name, args, kwargs, wide[0])


Rows.rules = staticmethod(apply)


@functools.cache
def _is_pointwise(name: str) -> bool:
    packet = None if name.endswith("_") else getattr(torch.ops.aten, name, None)
    overloads = [getattr(packet, overload) for overload in packet.overloads()] if packet else []
    return any(torch.Tag.pointwise in x.tags for x in overloads) and name not in _NARROWING


def _step(function: Any, args: Any, kwargs: Any, first: Rows) -> Step | None:
    """With the other operands broadcast to the rows of `first`."""
    shape, dim = first.like.shape, first.form.dim
    for tensor in pytree.tensors_in((args, kwargs)):
        if rows := rows_of(tensor):
            if (rows.like.shape, rows.form.dim) != (shape, dim):
                return None
        elif tensor.dim() > len(shape) or any(
            own not in (1, size) and place != dim - len(shape)
            for place, own, size in zip(
                range(-1, -len(shape) - 1, -1), tensor.shape[::-1], shape[::-1], strict=False
            )
        ):
            return None

    def node(tensor: Tensor) -> Node:
        if rows := rows_of(tensor):
            return rows.recipe.last
        tensor = placeholder.as_it_is_now(placeholder.materialize(tensor))
        if not tensor.dim() or (tensor.dim() == 1 and first.is_last):
            return Operand(tensor, False)
        tensor = tensor[(None,) * (len(shape) - tensor.dim())].movedim(dim, -1)
        if tensor.shape[:-1].numel() == 1 < math.prod(first.shape):
            return Operand(tensor.reshape(-1), False)
        return Operand(tensor.expand(*first.shape, -1), True)

    args, kwargs = pytree.swap((tuple(args), kwargs), Tensor, node)
    return Step(function, args, kwargs, Settings.now())


def _tried(step: Step | None, wide: list[Rows]) -> Any:
    try:
        return step and tried(step, _without_rows(wide))
    except (RuntimeError, TypeError, ValueError, IndexError):
        return None  # the real operation will raise the real error


def _longer(step: Step | None, wide: list[Rows]) -> Tensor | None:
    """The placeholder of a step that keeps the width."""
    found, form = _tried(step, wide), wide[0].form
    if step is None or not isinstance(found, Tensor) or found.shape != (0, form.width):
        return None
    if found.device != form.device:
        return None
    form = replace(form, dtype=found.dtype, requires_grad=found.requires_grad)
    return Rows(Recipe(step), form, torch.empty_like(wide[0].like, dtype=found.dtype)).placeholder()


def _entrywise(function: Any, args: Any, kwargs: Any, wide: list[Rows]) -> Tensor | None:
    return _longer(_step(function, args, kwargs, wide[0]), wide)


def _cast(function: Any, name: str, args: Any, kwargs: Any, rows: Rows) -> Tensor | None:
    form = rows.form
    if "memory_format" in kwargs or kwargs.get("copy"):
        return None
    with internals.no_modes():
        rest = pytree.swap(
            (args[1:], kwargs), Tensor, lambda x: torch.empty(0).to(x.device, x.dtype)
        )
        found = function(torch.empty(0, dtype=form.dtype, device=form.device), *rest[0], **rest[1])
    if (found.device, found.dtype) == (form.device, form.dtype):
        return args[0]  # type: ignore[no-any-return]
    if found.is_cpu and found.device != form.device and not form.requires_grad:
        return rows.on_host().to(found.dtype)
    same_device = found.device == form.device
    return _entrywise(Tensor.to, (args[0], found.dtype), {}, [rows]) if same_device else None


def _along_a_dim(function: Any, name: str, args: Any, kwargs: Any, rows: Rows) -> Any:
    position, rank = _NARROWING.get(name, 1), rows.like.dim()
    dims = (
        args[position]
        if len(args) > position
        else kwargs.get("dim", -1 if name == "topk" else None)
    )
    if dims is None and name in ("sum", "mean") and len(args) == 1 and not kwargs:
        return _total(rows, rows.recipe.last, name == "mean", early=False)
    dims = [dims] if type(dims) is int else dims
    if not isinstance(dims, tuple | list) or [dim % rank for dim in dims] != [rows.form.dim]:
        return None
    if len(args) > position:
        args = (*args[:position], -1, *args[position + 1 :])
    else:
        kwargs = kwargs | {"dim": -1}
    if name in _KEEPING_THE_WIDTH:
        return _entrywise(function, args, kwargs, [rows])
    others = list(pytree.tensors_in((args[1:], kwargs)))
    if any(
        tuple(x.movedim(rows.form.dim, -1).shape[:-1]) != rows.shape
        for x in others
        if x.dim() == rank
    ):
        return None
    if any(x.dim() != rank for x in others):
        return None
    step = _step(function, args, kwargs, rows)
    if (found := _tried(step, [rows])) is None:
        return None
    results = [
        x.movedim(-1, rows.form.dim).contiguous() if x.dim() == rank and not rows.is_last else x
        for x in rows.work(step).run()
    ]
    return results[0] if isinstance(found, Tensor) else type(found)(results)


def _total(rows: Rows, step: Step, mean: bool, early: bool, dtype: Any = None) -> Tensor:
    work = rows.work(step)
    tensors = [operand.tensor for operand in work.recipe.operands]
    narrow = {x.dtype for x in tensors} | {
        d for s in work.recipe.steps for _, d in s.settings.autocast
    }
    # In float16 the gradient has to be made at GradScaler's scale, which is not known yet.
    early = early and torch.float16 not in narrow and torch.is_grad_enabled()
    early = early and any(tensor.requires_grad for tensor in tensors)
    (total,) = replace(work, summed=True, early=early).run()
    if dtype is None:
        with internals.no_modes():  # autocast has a say
            sample = torch.empty(0, dtype=rows.form.dtype, device=rows.device)
            dtype = (sample.mean() if mean else sample.sum()).dtype
    return (total / rows.like.numel() if mean else total).to(dtype)


def _by_class(loss: Any, scores: Tensor, target: Tensor, **options: Any) -> Tensor:
    found: Tensor = loss(scores, target if target.is_floating_point() else target[:, 0], **options)
    return found


def _loss(function: Any, name: str, args: Any, kwargs: Any) -> Tensor | None:
    loss = _LOSSES[name]
    for operand in (
        x for t in pytree.tensors_in((args, kwargs)) if (r := rows_of(t)) for x in r.recipe.by_row
    ):
        source = operand.tensor.value if type(operand.tensor) is Lazy else None
        if source and (fused := source.postpone(loss, args, kwargs)) is not None:
            return fused  # type: ignore[no-any-return]
    try:
        bound = inspect.signature(loss).bind(*args, **kwargs)
    except TypeError:
        return None
    bound.apply_defaults()
    options = dict(bound.arguments)
    reduction, scores, target = options["reduction"], options["input"], options["target"]
    rows = rows_of(scores)
    known = reduction in ("none", "sum", "mean") or (reduction, name) == ("batchmean", "kl_div")
    if not (rows and known and options["size_average"] is None and options["reduce"] is None):
        return None
    if reduction == "mean" and name != "kl_div":
        return (
            losses.term_of(loss, options).value() if losses.options_of(loss, (), options) else None
        )
    wide = [found for x in pytree.tensors_in(options) if (found := rows_of(x))]
    options["reduction"] = "none"
    if loss in losses.BY_CLASS:
        step = _step_by_class(loss, options, rows)
    elif target.shape == scores.shape:
        step = _step(loss, (), options, rows)
    else:
        return None
    if step is None or (found := _tried(step, wide)) is None:
        return None
    if reduction == "none":
        return rows.work(step).run()[0] if loss in losses.BY_CLASS else _longer(step, wide)
    total = _total(rows, step, reduction == "mean", True, found.dtype)
    return total / len(scores) if reduction == "batchmean" else total


def _step_by_class(loss: Any, options: dict[str, Any], rows: Rows) -> Step | None:
    scores, target, weight = (options.pop(key) for key in ("input", "target", "weight"))
    by_index = not target.is_floating_point()
    if rows.form.dim != 1 or tuple(target.shape) != (rows.shape if by_index else scores.shape):
        return None
    step = _step(_by_class, (scores, target.unsqueeze(1) if by_index else target), {}, rows)
    options["weight"] = weight if weight is None else Operand(weight, False)
    return step and Step(_PARTIALS[loss], step.args, options, step.settings)


_PARTIALS = {
    loss: functools.update_wrapper(functools.partial(_by_class, loss), loss)
    for loss in losses.BY_CLASS
}
