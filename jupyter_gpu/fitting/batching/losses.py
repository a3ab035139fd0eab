"""The built-in losses as a sum and a denominator, both of which add up over micro-batches."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from jupyter_gpu.fitting.utils import internals, modes, pytree, subclasses
from jupyter_gpu.fitting.utils.errors import CannotSplit
from jupyter_gpu.fitting.utils.placeholder import Lazy, materialize

BY_CLASS = (F.cross_entropy, F.nll_loss)
_ELEMENTWISE = (
    F.mse_loss, F.l1_loss, F.huber_loss, F.smooth_l1_loss,
    F.binary_cross_entropy, F.binary_cross_entropy_with_logits,
)  # fmt: skip
_WEIGHT_IS_A_FACTOR = (*BY_CLASS, F.binary_cross_entropy, F.binary_cross_entropy_with_logits)
_READING = ("__bool__", "__float__", "item", "tolist", "numpy")
BUILTIN_LOSSES: dict[Any, inspect.Signature] = {
    f: inspect.signature(f) for f in BY_CLASS + _ELEMENTWISE
}


class Term(NamedTuple):
    """A reduced loss, as two numbers that both add up over chunks."""

    total: Tensor
    divisor: Tensor  # of a mean: samples, unmasked tokens or class weights
    mean: bool
    dtype: torch.dtype

    def value(self) -> Tensor:
        return (self.total / self.divisor if self.mean else self.total.clone()).to(self.dtype)


def reduced(tensor: Tensor, mean: bool) -> Term:
    """The sum or the mean of all entries."""
    is_narrow = tensor.is_floating_point() and tensor.dtype.itemsize == 2
    if is_narrow and type(tensor) is not Lazy:
        total = tensor.sum(dtype=torch.float32)
    else:
        total = (tensor.float() if is_narrow else tensor).sum()
    total, sample = subclasses.bare(total), torch.ones(1, dtype=tensor.dtype, device=tensor.device)
    dtype = (sample.mean() if mean else sample.sum()).dtype  # autocast has a say
    return Term(total, total.new_full((), tensor.numel()), mean, dtype)


def added(terms: list[Term]) -> Term:
    """The term of a batch from those of its micro-batches."""
    total = torch.stack([term.total for term in terms]).sum()
    return terms[0]._replace(
        total=total, divisor=torch.stack([term.divisor for term in terms]).sum()
    )


def options_of(loss: Any, args: Any, kwargs: Any) -> dict[str, Any] | None:
    """The loss's arguments by name, or None for a form whose denominator is not known here."""
    try:
        bound = BUILTIN_LOSSES[loss].bind(*args, **kwargs)
    except TypeError:
        return None
    bound.apply_defaults()
    options = dict(bound.arguments)
    odd = ["size_average", "reduce"] + ([] if loss in _WEIGHT_IS_A_FACTOR else ["weight"])
    usual = all(options.get(name) is None for name in odd)
    tensors = all(isinstance(options[name], Tensor) for name in ("input", "target"))
    return (
        options if usual and tensors and options["reduction"] in ("mean", "sum", "none") else None
    )


def term_of(loss: Callable[..., Tensor], options: dict[str, Any]) -> Term:
    scores, target = options["input"], options["target"]
    narrow = scores.dtype.itemsize == 2 and not torch.is_autocast_enabled(scores.device.type)
    summed = options | {"reduction": "sum"}
    if narrow:  # a sum can leave the range of float16 where the mean does not
        summed = pytree.swap(summed, Tensor, lambda t: t.float() if t.dtype == scores.dtype else t)
    total = subclasses.bare(loss(**summed))
    with modes.grad(False):
        if loss not in BY_CLASS:
            count = total.new_full((), torch.broadcast_shapes(scores.shape, target.shape).numel())
        elif target.is_floating_point():
            count = total.new_full((), scores.numel() // scores.shape[min(1, scores.dim() - 1)])
        else:
            counted = target != options["ignore_index"]
            weight = options["weight"]
            if weight is not None:
                counted = weight[target.long() * counted].to(total.dtype) * counted
            count = counted.sum().to(total.dtype)
    dtype = scores.dtype if narrow and total.dtype == torch.float32 else total.dtype
    return Term(total, subclasses.bare(count), options["reduction"] == "mean", dtype)


class Formula(NamedTuple):
    """How a model made a scalar from built-in losses, numbers and inputs that have no samples."""

    function: Any  # or "term" or "input", with the position as `args`
    args: Any
    kwargs: Any = None

    def evaluate(self, terms: list[Term], inputs: list[Any]) -> Any:
        if self.function in ("term", "input"):
            return terms[self.args].value() if self.function == "term" else inputs[self.args]
        args, kwargs = pytree.swap(
            (self.args, self.kwargs), Formula, lambda inner: inner.evaluate(terms, inputs)
        )
        return self.function(*args, **kwargs)


class Traced(Tensor):
    """A built-in loss inside a model, or something computed from such losses alone."""

    formula: Formula | None = None
    inputs: dict[int, int]  # the positions of the call's unbatched inputs, by id

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = materialize((args, kwargs or {}))
        with internals.as_plain_tensors():
            result = func(*args, **kwargs)
            name = getattr(func, "__name__", "")
            if not isinstance(result, Tensor) or name == "__get__":
                if name in _READING:
                    raise CannotSplit("its forward looks at the value of its loss")
                if name in ("__setitem__", "register_hook", "retain_grad"):
                    args[0].formula = None
                return result
            operands = list(pytree.tensors_in((args, kwargs)))
            inputs = next(t.inputs for t in operands if isinstance(t, Traced))

            def formula_of(tensor: Tensor) -> Formula | None:
                if isinstance(tensor, Traced):
                    return tensor.formula
                return Formula("input", inputs[id(tensor)]) if id(tensor) in inputs else None

            formula = None
            if all(map(formula_of, operands)):
                formula = Formula(func, *pytree.swap((args, kwargs), Tensor, formula_of))
                if not torch.is_grad_enabled():
                    formula = Formula(Tensor.detach, (formula,), {})
            return traced(result, formula, inputs) if formula or type(result) is cls else result


def traced(tensor: Tensor, formula: Formula | None, inputs: dict[int, int]) -> Traced:
    found = tensor if isinstance(tensor, Traced) else subclasses.bare(tensor).as_subclass(Traced)
    found.formula, found.inputs = formula, inputs
    return found
