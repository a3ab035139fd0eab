"""Runs a call on a few of its samples, and leaves no trace of that."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from jupyter_gpu.fitting import batching
from jupyter_gpu.fitting.batching import InDims, Result, evaluate
from jupyter_gpu.fitting.capture import Call
from jupyter_gpu.fitting.utils import graph, host, internals, modes, pytree
from jupyter_gpu.fitting.utils.errors import CannotSplit, blamed_on, mark_unrecoverable
from jupyter_gpu.fitting.verify import reads
from jupyter_gpu.fitting.verify.trace import Origin, Trace
from jupyter_gpu.patching import Replaced, Undo

_MOST_KEPT = 1 << 16  # entries of one sample of an output


@dataclass
class Trial:
    """What a run on a few samples showed. Its tensors are copies on the host."""

    samples: int
    trace: Trace
    offload: bool
    spec: pytree.TreeSpec = 0
    outputs: list[Any] = field(default_factory=list)  # large ones are thinned out
    likes: list[Tensor | None] = field(default_factory=list)  # their true shapes, without data
    origins: list[Origin] = field(default_factory=list)
    formulas: list[batching.Formula | None] = field(default_factory=list)
    totals: list[Tensor] = field(default_factory=list)  # each term's total and count
    state: dict[tuple[int, str], Any] = field(default_factory=dict)
    places: list[tuple[int, str]] = field(default_factory=list)  # every attribute that was set
    loss_origins: list[Origin] = field(
        default_factory=list
    )  # of what the built-in losses were given
    gradients: dict[int, Tensor] = field(default_factory=dict)  # a sketch, by the leaf's id
    input_gradients: dict[int, Tensor] = field(default_factory=dict)
    leaf_sizes: list[int] = field(default_factory=list)
    path: reads.Path = field(default_factory=dict)
    saved: int = 0  # bytes kept for the backward that grow with the samples
    batchnorm: bool = False
    random: bool = False
    counts: bool = False
    makes_leaves: bool = False  # as with requires_grad_() on a frozen embedding's output

    @property
    def overflowed(self) -> bool:
        gradients = (*self.gradients.values(), *self.input_gradients.values())
        return self.trace.float16 and not all(g.isfinite().all() for g in gradients)


def run(
    call: Call,
    in_dims: InDims,
    indices: list[int],
    grad_output: float = 0.0,
    jitter: bool = False,
    offload: bool = False,
) -> Trial:
    """With a `grad_output`, goes on to a backward from fixed gradients of about that size."""
    trial = Trial(len(indices), Trace(jitter), offload)
    with modes.inference(False), call.aside(), modes.uncompiled(), modes.without_reentry():
        leaves = call.inputs()
        inputs = [
            batching.pick(x, dim, indices) for x, dim in zip(leaves, in_dims.dims, strict=True)
        ]
        for index, (leaf, dim) in enumerate(zip(leaves, in_dims.dims, strict=True)):
            if isinstance(leaf, Tensor) and leaf.requires_grad:
                inputs[index] = inputs[index].detach().requires_grad_()
            if isinstance(leaf, Tensor) and dim is not None:
                trial.trace.origin(inputs[index]).samples = True
        with Undo(trial.trace.undo_writes):
            try:
                _run(trial, call, in_dims, inputs, grad_output)
            except CannotSplit:
                _check_writes(trial, call, inputs)
                raise
            _check_writes(trial, call, inputs)
    trial.trace.written.clear()
    return trial


def _run(trial: Trial, call: Call, in_dims: InDims, inputs: list[Any], grad_output: float) -> None:
    trace = trial.trace
    saved: dict[tuple[int, int], int] = {}

    def pack(tensor: Tensor) -> Tensor | host.Offloaded | None:
        if host.is_dense(tensor) and trace.origin(tensor).samples:
            size = host.counted_bytes(tensor)
            saved[trace.origin(tensor).serial, size] = size
            if trial.offload and not host.overlaps(tensor):
                return trace.unseen(host.Offloaded)(tensor)
        return tensor.detach() if grad_output else None

    def unpack(kept: Tensor | host.Offloaded | None) -> Tensor:
        if kept is None:
            raise graph.Dropped
        return kept.fetch() if isinstance(kept, host.Offloaded) else kept

    since = internals.next_sequence_number()
    with Undo(lambda: internals.remove_dispatch_mode(trace)), _sample_by_sample(call, trial):
        packing = torch.autograd.graph.saved_tensors_hooks(pack, unpack)
        with call.settings.applied(), packing, reads.recorded(trial.path), trace:
            result = evaluate(
                call, inputs, in_dims, lambda x: trial.loss_origins.append(trace.origin(x))
            )
        with internals.as_plain_tensors():
            trial.random |= trace.drew or call.rng_state.moved(host_only=True)
            trial.saved = sum(saved.values())
            _record_state(trial, call)
            _record_result(trial, result, in_dims)
            if grad_output:
                buffers = _buffers(call)
                path: reads.Path = {}
                with reads.recorded(path):
                    _differentiate(trial, result, inputs, in_dims, grad_output, since)
                _check_backward(trial, call, buffers, path)


def _sample_by_sample(call: Call, trial: Trial) -> Replaced:
    """Takes out what is known to differ between micro-batches, so that the rest can be checked."""
    real = F.batch_norm

    def batch_norm(
        input: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        training: bool = False,
        momentum: float = 0.1,
        eps: float = 1e-5,
    ) -> Tensor:
        trial.batchnorm |= training
        if running_mean is None or running_var is None:
            like = input if weight is None else weight
            running_mean = torch.zeros(input.shape[1], dtype=like.dtype, device=like.device)
            running_var = torch.ones_like(running_mean)
        return real(input, running_mean, running_var, weight, bias, False, momentum, eps)

    changes: list[Any] = [(vars(F), "batch_norm", batch_norm)]
    for module in call.module.modules():
        if isinstance(module, nn.RNNBase) and module.dropout:  # cuDNN draws out of sight
            trial.random |= module.training
            changes.append((vars(module), "dropout", 0.0))
    return Replaced(changes)


def _check_writes(trial: Trial, call: Call, inputs: list[Any]) -> None:
    changed = [
        tensor
        for tensor, before in trial.trace.written
        if not call.snapshot.covers(tensor) and not torch.equal(host.copy(tensor), before)
    ]
    if not changed:
        return
    tensors = [leaf for leaf in inputs[: call.count] if isinstance(leaf, Tensor)]
    copied = [tensors[index].untyped_storage() for index in call.copies]
    lost = [t for t in changed if not any(t.untyped_storage() is storage for storage in copied)]
    if lost and call.attempted and not call.renormalizes():
        raise mark_unrecoverable(
            None,
            f"the forward of {call.name} changes a tensor in place, and running it again would "
            "change it twice. Start with --micro-batch N, or lower the batch size.",
        )
    raise CannotSplit("its forward changes a tensor in place")


def _record_state(trial: Trial, call: Call) -> None:
    for place, value in call.snapshot.changes().items():
        trial.places.append(place)
        trial.counts |= type(value) is int
        parts = pytree.Tree(value)
        tensors = [leaf for leaf in parts.leaves if isinstance(leaf, Tensor)]
        if any(trial.trace.origin(t).samples or t.grad_fn for t in tensors):
            raise CannotSplit(f"its forward leaves a tensor in {place[1]!r}")
        if not tensors:  # a cache of masks or positions may well have the batch's size
            trial.state[place] = parts.spec, [_keep(leaf) for leaf in parts.leaves]
    statistics = call.running_statistics()
    for index, (name, buffer) in enumerate(call.snapshot.buffers_now()):
        if any(buffer is known for known in statistics) or not host.is_dense(buffer):
            continue
        if trial.trace.origin(buffer).samples:
            raise CannotSplit(f"its forward updates the buffer {name!r} from the batch")
        if call.snapshot.covers(buffer) or trial.trace.origin(buffer).fresh:
            trial.state[-index - 2, name] = 0, [_keep(buffer)]


def _buffers(call: Call) -> list[tuple[str, Tensor, int]]:
    """Without running statistics, which a checkpoint's second forward advances."""
    return [
        (name, buffer, internals.version(buffer))
        for module in call.module.modules()
        if not internals.keeps_running_statistics(module)
        for name, buffer in module.named_buffers(recurse=False)
    ]


def _check_backward(
    trial: Trial, call: Call, buffers: list[tuple[str, Tensor, int]], path: reads.Path
) -> None:
    """A gradient hook that branches, or writes to the model, would see one batched at a time."""
    if any(line.is_users for line in path.keys() - trial.path.keys()):
        raise CannotSplit("its backward takes a decision for the whole batch")
    for place in call.snapshot.changes().keys() - trial.places:
        raise CannotSplit(f"its backward sets {place[1]!r}")
    for (name, old, then), (_, new, now) in zip(buffers, _buffers(call), strict=False):
        if new is not old or now != then:
            raise CannotSplit(f"its backward changes the buffer {name!r}")
    _record_state(Trial(trial.samples, trial.trace, trial.offload), call)


def _keep(leaf: Any) -> Any:
    if not isinstance(leaf, Tensor):
        return leaf
    plain = leaf.as_subclass(Tensor) if isinstance(leaf, batching.Traced) else leaf
    if not host.is_dense(plain):
        raise CannotSplit("it returns a tensor that is not a dense array")
    return host.copy(plain)


def _thinned(tensor: Tensor, dim: int, count: int) -> Tensor:
    """A view of evenly spaced entries, for `count` samples along `dim`.

    One sample's logits can take hundreds of MB, so only such a selection leaves the device. It is
    the same for any number of samples, so those of two halves still join to that of the whole.
    """
    while host.is_dense(tensor) and tensor.numel() > _MOST_KEPT * count:
        others = [(size, other) for other, size in enumerate(tensor.shape) if other != dim]
        size, longest = max(others, default=(1, 0))
        if size == 1:
            break
        step = -(-tensor.numel() // (_MOST_KEPT * count))
        tensor = tensor[(slice(None),) * longest + (slice(None, None, step),)]
    return tensor


def _record_result(trial: Trial, result: Result, in_dims: InDims) -> None:
    trial.spec, trial.formulas = result.spec, result.formulas()
    for index, leaf in enumerate(result.leaves):
        origin, like = Origin(), None
        if isinstance(leaf, Tensor):
            origin = trial.trace.origin(leaf)
            kept = (
                _thinned(leaf, in_dims.output_dim(index), trial.samples) if origin.samples else leaf
            )
            trial.outputs.append(_keep(kept))
            like = torch.empty(leaf.shape, dtype=leaf.dtype, device="meta")
        else:
            trial.outputs.append(leaf)
        trial.origins.append(origin)
        trial.likes.append(like)
    trial.totals = [_keep(part) for term in result.terms for part in (term.total, term.divisor)]


def _pattern(size: int, like: Tensor) -> Tensor:
    """Numbers that look random and use no generator."""
    steps = torch.arange(1, size + 1, device=like.device, dtype=torch.float32)
    return steps.mul_(0.618034).frac_().mul_(977.0).sin_().to(like.dtype)


def _differentiate(
    trial: Trial,
    result: Result,
    inputs: list[Any],
    in_dims: InDims,
    grad_output: float,
    since: int,
) -> None:
    """Each output gets the gradient sin(its value), the same however samples are grouped."""
    outputs = [term.total for term in result.terms if term.total.requires_grad]
    grad_outputs = [torch.full_like(total, grad_output) for total in outputs]
    for leaf, formula, origin in zip(result.leaves, trial.formulas, trial.origins, strict=True):
        if isinstance(leaf, Tensor) and leaf.requires_grad and origin.samples and not formula:
            outputs.append(leaf)
            grad_outputs.append(
                leaf.detach().nan_to_num(0, 0, 0).clamp_(-9, 9).add_(1).sin_().mul_(grad_output)
            )
    result.leaves.clear()
    leaves = graph.leaves_of(outputs, since)
    positions = {id(leaf): index for index, leaf in enumerate(inputs)}
    batched = [positions[id(x)] for x in leaves if id(x) in positions]
    batched = [index for index in batched if in_dims.dims[index] is not None]
    leaves = [leaf for leaf in leaves if positions.get(id(leaf)) not in batched]
    lasting = [leaf for leaf in leaves if not trial.trace.origin(leaf).fresh]
    trial.makes_leaves, leaves = len(lasting) < len(leaves), lasting
    trial.leaf_sizes = [leaf.numel() * leaf.element_size() for leaf in leaves]

    def sketch(leaf: Tensor, gradient: Tensor) -> None:
        if gradient.numel():
            matrix = gradient.to_dense().reshape(len(gradient) if gradient.dim() else 1, -1)
            across = matrix @ _pattern(matrix.shape[1], matrix) if matrix.shape[1] > 1 else matrix
            trial.gradients[positions.get(id(leaf), id(leaf))] = _unscaled(
                across.flatten(), grad_output
            )

    trace = trial.trace
    trace.backward_to = {
        tuple(sorted(shape)) for leaf in leaves for shape in (leaf.shape, (1, *leaf.shape))
    }
    for tensor in grad_outputs:
        trace.origin(tensor).samples = True
    with graph.Sinks(trace.unseen(sketch)) as sinks, trace, blamed_on("model"):
        found = sinks.backward(outputs, grad_outputs, [inputs[index] for index in batched], leaves)
    for index, gradient in zip(batched, found, strict=True):
        if gradient is not None:
            kept = _thinned(gradient, in_dims.dims[index] or 0, trial.samples)
            trial.input_gradients[index] = _unscaled(kept, grad_output)


def _unscaled(gradient: Tensor, grad_output: float) -> Tensor:
    kept: Tensor = _keep(gradient)
    return (
        host.empty(kept.shape, torch.promote_types(kept.dtype, torch.float32))
        .copy_(kept)
        .div_(grad_output)
    )
