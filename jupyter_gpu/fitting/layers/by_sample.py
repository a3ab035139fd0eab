"""An operator for a whole layer, whose backward runs its forward again.

What a kernel hands its backward in private is laid out for the very call that made it. So forward
and backward would have to be cut alike, wherever and whenever they run. Here the backward needs
nothing but the layer's inputs, and each of the two can be cut by itself.
"""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from jupyter_gpu.fitting.operators import SUMMED, Axis, Use, rule
from jupyter_gpu.fitting.utils import cards, internals

_MOST_CACHED = 1 << 8
SHARED = SUMMED  # in place of a dimension: an input that all samples share, or a sum over them


class Kernel(NamedTuple):
    """Both functions take the inputs, and then the layer's options."""

    run: Callable[..., list[Tensor]]
    # Empty results, with the strides that `run` gives, on which a later `view` may depend.
    shapes: Callable[..., list[Tensor]]
    # Of all inputs, from the seeds and the same arguments. Without it, autograd finds them.
    gradients: Callable[..., list[Tensor]] | None = None


KERNELS: dict[str, Kernel] = {}


class Layer(NamedTuple):
    kernel: str
    options: tuple[Any, ...]  # plain values, since they pass through the operator as text
    dims: list[int]  # the samples' dimension in each input
    out_dims: list[int]
    granule: int = 1  # it may be cut only at multiples of this
    workspace: int = 0  # the bytes that the forward takes while it runs
    backward_workspace: int = 0
    keeps_alive: Any = None  # what its options name, for as long as a backward may come

    def __call__(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        results: tuple[Tensor, ...] = _BySample.apply(self, *inputs)
        return results

    def arguments(self) -> tuple[Any, ...]:
        return repr((self.kernel, *self.options)), self.dims, self.out_dims, self.granule


def are_plain(tensors: list[Any]) -> bool:
    """Whether the operator can take them. A subclass that only carries metadata is fine."""
    kind = cards.current().type
    return not internals.in_transform() and all(
        x.device.type == kind and not (x.is_nested or internals.has_own_dispatch(x))
        for x in tensors
    )


def autocast(tensors: list[Any], dtype: torch.dtype) -> list[Any]:
    if not torch.is_autocast_enabled("cuda"):
        return tensors
    return [
        x.to(dtype) if x.is_floating_point() and x.dtype != torch.float64 else x for x in tensors
    ]


class _BySample(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: Layer, *inputs: Tensor) -> Any:
        ctx.layer = layer
        ctx.save_for_backward(*inputs)
        return tuple(torch.ops.jupyter_gpu.by_sample(inputs, *layer.arguments(), layer.workspace))

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor) -> Any:
        layer: Layer = ctx.layer
        wanted = [index for index, needs in enumerate(ctx.needs_input_grad[1:]) if needs]
        if torch.is_grad_enabled():  # for a second derivative, which takes PyTorch's own graph
            found = _gradients(list(ctx.saved_tensors), layer.arguments()[0], seeds, wanted)
        else:
            found = torch.ops.jupyter_gpu.by_sample_backward(
                ctx.saved_tensors, *layer.arguments(), layer.backward_workspace, seeds, wanted
            )
        gradients = dict(zip(wanted, found, strict=True))
        return None, *(gradients.get(index) for index in range(len(layer.dims)))


@functools.lru_cache(_MOST_CACHED)
def _parsed(layer: str) -> tuple[Kernel, list[Any]]:
    name, *options = ast.literal_eval(layer)
    return KERNELS[name], options


def _forward(inputs: list[Tensor], layer: str, *_: Any) -> list[Tensor]:
    kernel, options = _parsed(layer)
    return kernel.run(inputs, *options)


def _forward_alone(inputs: list[Tensor], layer: str, *_: Any) -> list[Tensor]:
    """With the same dispatch as in the backward, so that both get the same kernels."""
    if _parsed(layer)[0].gradients:
        return _forward(inputs, layer)
    with internals.with_autograd():
        return _each_its_own(_forward([x.detach() for x in inputs], layer), inputs)


def _each_its_own(results: list[Tensor], operands: list[Tensor]) -> list[Tensor]:
    """An operator's results have new storages, but a backward may return one tensor twice."""
    taken, own = {internals.storage_of(x) for x in operands}, []
    for result in results:
        own.append(result.clone() if internals.storage_of(result) in taken else result)
        taken.add(internals.storage_of(result))
    return own


def _forward_shapes(inputs: list[Tensor], layer: str, *_: Any) -> list[Tensor]:
    kernel, options = _parsed(layer)
    return kernel.shapes(inputs, *options)


def _backward(inputs: list[Tensor], layer: str, *rest: Any) -> list[Tensor]:
    *_, seeds, wanted = rest
    kernel, options = _parsed(layer)
    if kernel.gradients:
        found = kernel.gradients(seeds, inputs, *options)
        return [found[index] for index in wanted]
    with internals.with_autograd():
        leaves = [x.detach().requires_grad_(index in wanted) for index, x in enumerate(inputs)]
        found = _gradients(leaves, layer, seeds, wanted, create_graph=False)
        return _each_its_own(found, [*inputs, *seeds])


def _gradients(
    inputs: list[Tensor], layer: str, seeds: Any, wanted: list[int], create_graph: bool = True
) -> list[Tensor]:
    # One tensor may be given twice, as query and key. A view of it gets only its own share.
    inputs = [x.view_as(x) if create_graph else x for x in inputs]
    pairs = zip(_forward(inputs, layer), seeds, strict=True)
    results, seeds = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
    leaves = [inputs[index] for index in wanted]
    options = {"create_graph": create_graph, "materialize_grads": True}
    return list(torch.autograd.grad(results, leaves, seeds, **options))


def _backward_shapes(inputs: list[Tensor], *rest: Any) -> list[Tensor]:
    return [inputs[index].new_empty(inputs[index].shape) for index in rest[-1]]


def _cut_along(dims: list[int]) -> tuple[int | None, ...]:
    return tuple(None if dim == SHARED else dim for dim in dims)


@rule("jupyter_gpu::by_sample")
def _forward_axis(use: Use) -> Iterator[Axis]:
    given = use.given
    yield Axis(_cut_along(given["dims"]), tuple(given["out_dims"]), granule=given["granule"])


@rule("jupyter_gpu::by_sample_backward")
def _backward_axis(use: Use) -> Iterator[Axis]:
    given = use.given
    outs = tuple(given["dims"][index] for index in given["wanted"])
    yield Axis(_cut_along(given["dims"] + given["out_dims"]), outs, granule=given["granule"])


_COMMON = "Tensor[] inputs, str layer, int[] dims, int[] out_dims, int granule, int workspace"
_library: Any = torch.library.Library("jupyter_gpu", "FRAGMENT")
_library.define(f"by_sample({_COMMON}) -> Tensor[]")
_library.define(f"by_sample_backward({_COMMON}, Tensor[] seeds, int[] wanted) -> Tensor[]")
for _device in ("CPU", "CUDA"):
    _library.impl("by_sample", _forward_alone, _device)
    _library.impl("by_sample_backward", _backward, _device)
# Unlike a kernel for meta tensors, these may be given seeds and lengths that are on the host.
torch.library.register_fake("jupyter_gpu::by_sample", _forward_shapes, lib=_library)
torch.library.register_fake("jupyter_gpu::by_sample_backward", _backward_shapes, lib=_library)
