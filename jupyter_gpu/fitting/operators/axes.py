"""The table of axes, with one rule for each operator."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

SUMMED = -1  # in place of a result's dimension: the pieces' results add up
PRIVATE = -2  # the result only serves the operator's own backward, in a layout of its own


class Use(NamedTuple):
    """One call of an operator. Of its tensors only `shape` and `dtype` are read."""

    name: str  # without a namespace for aten, and without the underscore of an in-place form
    pointwise: bool  # by PyTorch's own tag
    given: dict[str, Any]  # the arguments by name, with defaults
    operands: list[tuple[str, Any]]  # each tensor among them, with its argument's name
    results: list[Any]


class Axis(NamedTuple):
    """For each operand its dimension, or None if it stays whole, and for each result its own."""

    ins: tuple[int | None, ...]
    outs: tuple[int, ...]
    counter: int | None = None  # an operand that must hold 0, 1, 2, ... along the axis


Rule = Callable[[Use], Iterator[Axis]]
_RULES: dict[str, Rule] = {}
_SPATIAL = re.compile(
    r"_?(adaptive_)?(avg|max)_(un)?pool(\d)d(_with_indices)?(_backward)?"
    r"|_?upsample_[a-z_]+(\d)d(_aa)?(_backward)?|re(flection|plication)_pad(\d)d(_backward)?"
)
_ATTENTION = re.compile(r"_scaled_dot_product_\w+_attention(_for_cpu)?")
BATCHNORM = frozenset(
    ["native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm", "_native_batch_norm_legit"]
)
FACTORIES = frozenset(
    prefix + name
    for name in ("empty", "empty_strided", "empty_permuted", "zeros", "ones", "full")
    for prefix in ("", "new_")
) | {"rand", "randn", "randint", "scalar_tensor"}


def axes(use: Use) -> list[Axis] | None:
    """None if the operator has no rule."""
    rule = _RULES.get(use.name)
    if rule is None and use.pointwise:
        rule = _pointwise
    elif rule is None and _SPATIAL.fullmatch(use.name):
        rule = _spatial
    elif rule is None and _ATTENTION.fullmatch(use.name):
        rule = _attention
    return None if rule is None or not use.results else list(rule(use))


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _axis(use: Use, outs: int | Sequence[int], **dims: int | None) -> Axis:
    """Operands that are not named stay whole, and results beyond `outs` are private."""
    outs = [outs] * len(use.results) if isinstance(outs, int) else list(outs)
    outs += [PRIVATE] * (len(use.results) - len(outs))
    return Axis(tuple(dims.get(name) for name, _ in use.operands), tuple(outs[: len(use.results)]))


def _broadcast(shape: Sequence[int], whole: Sequence[int], dim: int) -> int | None:
    """The dimension of `shape` that is `dim` once it has been broadcast to `whole`."""
    own = dim - len(whole) + len(shape)
    return own if own >= 0 and shape[own] == whole[dim] else None


def _dims(use: Use, rank: int) -> set[int]:
    """Those that the arguments name. None at all stands for every one."""
    named = use.given.get("dim", use.given.get("dims"))
    named = [named] if isinstance(named, int) else named or range(rank)
    return {dim % max(rank, 1) for dim in named}


def _rank(use: Use, name: str) -> int:
    return len(use.given[name].shape)


@_rule(
    """_to_copy copy clone fill zero empty_like zeros_like ones_like full_like rand_like randn_like
    randint_like bernoulli normal uniform exponential random native_dropout native_dropout_backward
    masked_fill where _prelu_kernel hardswish hardsigmoid hardtanh hardshrink softshrink softplus
    elu celu mish leaky_relu threshold gelu silu log_sigmoid_forward floor_divide complex polar
    hardswish_backward hardsigmoid_backward hardtanh_backward softplus_backward elu_backward
    mish_backward leaky_relu_backward __and__ __or__ __xor__ eq ne lt le gt ge rsub"""
)
def _pointwise(use: Use) -> Iterator[Axis]:
    whole = use.results[0].shape
    for dim in range(len(whole)):
        yield Axis(
            tuple(_broadcast(tensor.shape, whole, dim) for _, tensor in use.operands),
            tuple(dim if result.shape == whole else PRIVATE for result in use.results),
        )


@_rule(
    """mse_loss smooth_l1_loss huber_loss soft_margin_loss binary_cross_entropy
    binary_cross_entropy_with_logits"""
)
def _unreduced(use: Use) -> Iterator[Axis]:
    return _pointwise(use)  # a reduced loss has no dimension


@_rule(" ".join(FACTORIES))
def _factory(use: Use) -> Iterator[Axis]:
    return (_axis(use, dim) for dim in range(len(use.results[0].shape)))


def _other_than(use: Use, mixed: set[int], *names: str) -> Iterator[Axis]:
    """For operators that keep the rank. Without `names`, all operands of that rank take part."""
    whole = use.results[0].shape
    taking = [
        len(tensor.shape) == len(whole) and (not names or name in names)
        for name, tensor in use.operands
    ]
    shapes = [t.shape for (_, t), takes in zip(use.operands, taking, strict=True) if takes]
    for dim in sorted(set(range(len(whole))) - mixed):
        if all(shape[dim] == whole[dim] for shape in shapes):
            yield Axis(
                tuple(dim if takes else None for takes in taking),
                tuple(dim if len(r.shape) == len(whole) else PRIVATE for r in use.results),
            )


@_rule(
    """_softmax _log_softmax _safe_softmax _softmax_backward_data _log_softmax_backward_data cumsum
    cumprod logcumsumexp cummax cummin sort topk flip roll cat glu glu_backward scatter scatter_add
    scatter_reduce slice_backward slice_scatter _fft_r2c _fft_c2c _fft_c2r"""
)
def _along_a_dim(use: Use) -> Iterator[Axis]:
    return _other_than(use, _dims(use, len(use.results[0].shape)))


@_rule("gather index_select")
def _lookup(use: Use) -> Iterator[Axis]:
    yield from _along_a_dim(use)
    if _rank(use, "index") and (rank := _rank(use, "self")):
        dim = use.given["dim"] % rank
        yield _axis(use, dim, index=dim if use.name == "gather" else 0)


@_rule("index_add index_copy index_fill")
def _into_a_dim(use: Use) -> Iterator[Axis]:
    return _other_than(use, _dims(use, _rank(use, "self")), "self", "source")


def _leading(use: Use, trailing: int, *names: str) -> Iterator[Axis]:
    rank = len(use.results[0].shape)
    return _other_than(use, set(range(rank - trailing, rank)), *names)


def _spatial(use: Use) -> Iterator[Axis]:
    return _leading(use, int(re.findall(r"(\d)d", use.name)[0]))


@_rule("tril triu")
def _matrices(use: Use) -> Iterator[Axis]:
    return _leading(use, 2)


@_rule("pixel_shuffle pixel_unshuffle")
def _images(use: Use) -> Iterator[Axis]:
    return _leading(use, 3)


@_rule("native_layer_norm _fused_rms_norm")
def _normalized(use: Use) -> Iterator[Axis]:
    return _leading(use, len(use.given["normalized_shape"]), "input")


@_rule("constant_pad_nd")
def _padded(use: Use) -> Iterator[Axis]:
    last = _rank(use, "self") - 1
    return _other_than(use, {last - i // 2 for i, amount in enumerate(use.given["pad"]) if amount})


@_rule("repeat")
def _repeated(use: Use) -> Iterator[Axis]:
    whole = use.results[0].shape
    added = len(whole) - _rank(use, "self")
    for dim in range(len(whole)):
        if dim < added or use.given["self"].shape[dim - added] == 1:
            yield _axis(use, dim)
        elif use.given["repeats"][dim] == 1:
            yield _axis(use, dim, self=dim - added)


@_rule("stack")
def _stacked(use: Use) -> Iterator[Axis]:
    rank = len(use.results[0].shape)
    new = use.given["dim"] % rank
    return (_axis(use, dim + (dim >= new), tensors=dim) for dim in range(rank - 1))


@_rule(
    """sum nansum mean prod amax amin aminmax max min argmax argmin any all var std var_mean
    std_mean norm linalg_vector_norm logsumexp median kthvalue count_nonzero"""
)
def _reduced(use: Use) -> Iterator[Axis]:
    if "other" in use.given:
        yield from _pointwise(use)
        return
    rank = _rank(use, "self")
    gone, kept = _dims(use, rank), len(use.results[0].shape) == rank
    for dim in range(rank):
        if dim not in gone:
            yield _axis(use, dim if kept else dim - sum(other < dim for other in gone), self=dim)
        elif use.name == "sum":
            yield _axis(use, SUMMED, self=dim)


_PRODUCTS = {
    "mm": ({"self": "ik", "mat2": "kj"}, "ij"),
    "bmm": ({"self": "bik", "mat2": "bkj"}, "bij"),
    "mv": ({"self": "ik", "vec": "k"}, "i"),
    "addmm": ({"mat1": "ik", "mat2": "kj"}, "ij"),
    "_addmm_activation": ({"mat1": "ik", "mat2": "kj"}, "ij"),
    "baddbmm": ({"batch1": "bik", "batch2": "bkj"}, "bij"),
    "addmv": ({"mat": "ik", "vec": "k"}, "i"),
}


@_rule(" ".join(_PRODUCTS))
def _product(use: Use) -> Iterator[Axis]:
    factors, result = _PRODUCTS[use.name]
    for letter in result + "k" * ("self" in factors):  # an addend would be added to each term
        dims: dict[str, int | None] = {
            name: letters.index(letter) for name, letters in factors.items() if letter in letters
        }
        dim = result.index(letter) if letter in result else SUMMED
        if "self" not in factors:
            dims["self"] = _broadcast(use.given["self"].shape, use.results[0].shape, dim)
        yield _axis(use, dim, **dims)


@_rule("linear")
def _linear(use: Use) -> Iterator[Axis]:
    last = _rank(use, "input") - 1
    yield from (_axis(use, dim, input=dim) for dim in range(last))
    yield _axis(use, last, weight=0, bias=0)


@_rule("matmul")
def _matmul(use: Use) -> Iterator[Axis]:
    whole = use.results[0].shape
    for dim in range(len(whole) - 2):
        yield Axis(tuple(_broadcast(t.shape, whole, dim) for _, t in use.operands), (dim,))
    yield _axis(use, len(whole) - 2, input=_rank(use, "input") - 2)
    yield _axis(use, len(whole) - 1, other=_rank(use, "other") - 1)


@_rule("einsum")
def _einsum(use: Use) -> Iterator[Axis]:
    def names(text: str, rank: int) -> list[str | int]:
        before, dots, after = text.partition("...")
        return [*before, *range(len(before + after) - rank if dots else 0, 0), *after]

    given, _, result = use.given["equation"].replace(" ", "").partition("->")
    shapes = [tensor.shape for _, tensor in use.operands]
    named = [names(text, len(x)) for text, x in zip(given.split(","), shapes, strict=True)]
    whole = use.results[0].shape
    for dim, name in enumerate(names(result, len(whole))):
        if all(own.count(name) < 2 for own in named):
            places = [own.index(name) if name in own else None for own in named]
            pairs = zip(places, shapes, strict=True)
            yield Axis(
                tuple(i if i is not None and x[i] == whole[dim] else None for i, x in pairs), (dim,)
            )


@_rule("by_rows")
def _by_rows(use: Use) -> Iterator[Axis]:
    """Its `rows` and its results begin with the same `rank` dimensions, or it sums those."""
    for dim in range(use.given["rank"]):
        yield _axis(use, dim if use.results[0].shape else SUMMED, rows=dim)


@_rule("_cdist_forward _euclidean_dist")
def _distances(use: Use) -> Iterator[Axis]:
    whole = use.results[0].shape
    for dim in range(len(whole) - 2):
        yield Axis(tuple(_broadcast(t.shape, whole, dim) for _, t in use.operands), (dim,))
    yield _axis(use, len(whole) - 2, x1=_rank(use, "x1") - 2)


@_rule("convolution _convolution")
def _convolution(use: Use) -> Iterator[Axis]:
    yield _axis(use, 0, input=0)


@_rule("convolution_backward")
def _convolution_backward(use: Use) -> Iterator[Axis]:
    outs = [0] if use.given["output_mask"][0] else []
    yield _axis(use, [*outs, SUMMED, SUMMED], grad_output=0, input=0)


@_rule("native_group_norm instance_norm grid_sampler_2d grid_sampler_3d cudnn_grid_sampler")
def _by_sample(use: Use) -> Iterator[Axis]:
    yield _axis(use, 0, input=0, self=0, grid=0)


@_rule("im2col col2im")
def _patches(use: Use) -> Iterator[Axis]:
    if max(_rank(use, "self"), len(use.results[0].shape)) == 4:
        yield _axis(use, 0, self=0)


@_rule(" ".join(BATCHNORM))
def _batch_norm(use: Use) -> Iterator[Axis]:
    """In training this is no true axis. Its private results keep it from being run in tiles."""
    rank = 1 if use.given["training"] else _rank(use, "input")
    return (_axis(use, [dim], input=dim) for dim in range(rank) if dim != 1)


@_rule("native_batch_norm_backward cudnn_batch_norm_backward")
def _batch_norm_backward(use: Use) -> Iterator[Axis]:
    """By channel. cuDNN's reserve, which has a layout of its own, is empty in the usual one."""
    reserve = use.given.get("reserveSpace")
    if reserve is None or 0 in reserve.shape:
        channels = (use.given["input"].shape[1],)
        ins = (
            1 if len(t.shape) > 1 else 0 if t.shape == channels else None for _, t in use.operands
        )
        yield Axis(tuple(ins), tuple(int(len(result.shape) > 1) for result in use.results))


@_rule("embedding")
def _embedding(use: Use) -> Iterator[Axis]:
    if not use.given["scale_grad_by_freq"]:  # with which the backward counts over all indices
        yield from (_axis(use, dim, indices=dim) for dim in range(_rank(use, "indices")))


@_rule("nll_loss_forward nll_loss2d_forward")
def _unreduced_nll(use: Use) -> Iterator[Axis]:
    if use.results[0].shape:
        yield _axis(use, [0], self=0, target=0)


def _attention(use: Use) -> Iterator[Axis]:
    batch = use.given["query"].shape[0]
    ins = tuple(0 if len(t.shape) == 4 and t.shape[0] == batch else None for _, t in use.operands)
    yield _axis(use, [0])._replace(ins=ins)


@_rule("_native_multi_head_attention _transformer_encoder_layer_fwd")
def _fast_attention(use: Use) -> Iterator[Axis]:
    shared = use.given["mask_type"] == 0  # one mask of positions for all samples
    yield _axis(use, 0, query=0, key=0, value=0, src=0, mask=None if shared else 0)


@_rule("_thnn_fused_lstm_cell _thnn_fused_gru_cell")
def _cell(use: Use) -> Iterator[Axis]:
    yield _axis(use, 0, input_gates=0, hidden_gates=0, cx=0, hx=0)


@_rule("_cudnn_rnn")
def _rnn(use: Use) -> Iterator[Axis]:
    if not use.given["batch_sizes"]:
        dim = int(not use.given["batch_first"])
        yield _axis(use, [dim, 1, PRIVATE if use.given["cx"] is None else 1], input=dim, hx=1, cx=1)


@_rule("mkldnn_rnn_layer")
def _rnn_layer(use: Use) -> Iterator[Axis]:
    if not use.given["batch_sizes"]:
        yield _axis(use, [1, 0, 0], input=1, hx_=0, cx_=0)


@_rule("index _unsafe_index index_put _index_put_impl")
def _indexed(use: Use) -> Iterator[Axis]:
    """`picked` is the shape of `self[indices]`, which `values` is broadcast to."""
    shape, values = use.given["self"].shape, use.given.get("values")
    indices = {dim: x for dim, x in enumerate(use.given["indices"]) if x is not None}
    if any(x.dtype in (torch.bool, torch.uint8) for x in indices.values()):
        if values is not None and not values.shape and list(indices) == [0]:  # as masked_fill
            for dim in range(len(indices[0].shape)):
                yield _axis(use, dim, self=dim, indices=dim)
        return
    block = torch.broadcast_shapes(*(x.shape for x in indices.values()))
    others = [dim for dim in range(len(shape)) if dim not in indices]
    start = min(indices) if max(indices) - min(indices) < len(indices) else 0
    picked = [shape[dim] for dim in others]
    picked[start:start] = block

    def axis(own: int | None, place: int, ins: list[int | None], counter: int | None) -> Axis:
        if values is None:
            return Axis((own, *ins), (place,), counter)
        assert own is not None
        return Axis((own, *ins, _broadcast(values.shape, picked, place)), (own,), counter)

    for place, dim in enumerate(others):
        yield axis(dim, place + len(block) * (place >= start), [None] * len(indices), None)
    for place in range(len(block)):
        ins = [_broadcast(x.shape, block, place) for x in indices.values()]
        if values is None:
            yield axis(None, start + place, ins, None)
        for position, dim in enumerate(indices):  # x[arange(len(x)), last]
            if ins[position] is not None and shape[dim] == block[place]:
                yield axis(dim, start + place, ins, 1 + position)
