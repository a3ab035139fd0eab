"""A dispatch mode that tries every axis that the table claims, on the operands that it meets."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from jupyter_gpu.fitting import operators
from jupyter_gpu.fitting.operators import PRIVATE, SUMMED

_SIZES = "size", "input_sizes", "input_size"  # arguments that repeat the result's shape


def _pieces(length):
    """Of unequal lengths where they can be, the first a single entry."""
    return [(0, 1), (1, length - 1)]


class Checking(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.checked = set()  # the names of the operators that were cut
        self.faults = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        operator = operators.operator_of(func)
        given = operator.bind(args, kwargs or {})
        # The table's axis for BatchNorm in training is the one that --micro-batch asks for.
        mixes = operator.name in operators.BATCHNORM and given["training"]
        has_no_values = "empty" in operator.name or operator.draws(given)
        is_dense = all(x.layout is torch.strided for _, x in operators.named_tensors(given))
        if is_dense and not (operator.is_view or mixes or has_no_values or "out" in given):
            self._check(func, operator, given)
        return func(*args, **(kwargs or {}))

    def _check(self, func, operator, given):
        operands = operators.named_tensors(given)
        whole = operators.results_in(operators.call_with(func, given, torch.clone))
        use = operators.Use(operator.name, operator.is_pointwise, given, operands, whole)
        shapes = [list(tensor.shape) for _, tensor in operands]
        try:
            for axis in operators.axes(use) or ():
                self._check_axis(func, use, axis)
        except Exception as error:
            numbers = {name: x for name, x in given.items() if name not in dict(operands)}
            self.faults.setdefault(str(func), f"{shapes} {numbers}: {error!r:.300}")

    def _check_axis(self, func, use, axis):
        pairs = [*zip((x for _, x in use.operands), axis.ins, strict=True)]
        pairs += zip(use.results, axis.outs, strict=True)
        lengths = {tensor.shape[dim] for tensor, dim in pairs if dim is not None and dim >= 0}
        assert len(lengths) == 1, axis
        (length,) = lengths
        if length < 2 or (axis.counter is not None and not _counts(use, axis)):
            return
        pieces = [_piece(func, use, axis, *piece) for piece in _pieces(length)]
        for expected, dim, *parts in zip(use.results, axis.outs, *pieces, strict=True):
            if dim != PRIVATE:
                got = sum(parts) if dim == SUMMED else torch.cat(parts, dim)
                torch.testing.assert_close(got, expected, equal_nan=True, msg=str(axis))
        self.checked.add(use.name)


def _counts(use, axis):
    indices = use.operands[axis.counter][1].movedim(axis.ins[axis.counter], -1)
    return bool((indices == torch.arange(indices.shape[-1], device=indices.device)).all())


def _piece(func, use, axis, start, length):
    given, places = dict(use.given), iter(enumerate(axis.ins))
    for name in given.keys() & _SIZES:
        given[name] = [length if dim == axis.outs[0] else n for dim, n in enumerate(given[name])]
    if "N" in given:
        given["N"] = length
    if "repeats" in given and axis.ins == (None,):
        given["repeats"] = [
            length if d == axis.outs[0] else n for d, n in enumerate(given["repeats"])
        ]

    def cut(tensor):
        index, dim = next(places)
        if dim is None:
            return tensor.clone()
        piece = tensor.narrow(dim, start, length).contiguous().clone()
        return piece - start if index == axis.counter else piece

    return operators.results_in(operators.call_with(func, given, cut))
