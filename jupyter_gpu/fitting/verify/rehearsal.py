"""Runs a call's forward under a trace, keeps no activations, and takes the run back."""

from __future__ import annotations

import gc
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor

from jupyter_gpu.fitting.batching import Formula, Traced, evaluate
from jupyter_gpu.fitting.capture import Call
from jupyter_gpu.fitting.utils import graph, internals, modes, pytree
from jupyter_gpu.fitting.utils.errors import CannotSplit, mark_unrecoverable
from jupyter_gpu.fitting.verify.reads import Path
from jupyter_gpu.fitting.verify.record import Root, Value
from jupyter_gpu.fitting.verify.trace import Hollowing, Trace
from jupyter_gpu.fitting.verify.tracing import HOOKS, Tracing
from jupyter_gpu.fitting.verify.transcript import Transcript
from jupyter_gpu.oom import clear_frames
from jupyter_gpu.patching import Patched


@dataclass
class Rehearsal:
    """What is left of one. It holds no tensor."""

    trace: Trace
    spec: pytree.TreeSpec = 0
    leaves: list[Any] = field(default_factory=list)  # of the result, with a Value for each tensor
    formulas: list[Formula | None] = field(default_factory=list)
    terms: list[bool] = field(default_factory=list)  # whether each has a gradient
    makers: tuple[pytree.Maker, ...] = ()
    scalars: frozenset[int] = frozenset()  # as in `Tracing.scalars`
    state: dict[tuple[int, str], Any] = field(default_factory=dict)  # attributes that were set
    buffers: list[tuple[str, Value]] = field(default_factory=list)
    statistics: set[Root] = field(default_factory=set)  # the running ones of torch's own layers
    lasting: frozenset[int] | None = None  # the ids of outside leaves, if it also makes its own

    def outcome(self) -> Any:
        """All that it returned and left behind, in a form that no micro-batch may change."""
        tensors = self.leaves, list(self.state.values()), [value for _, value in self.buffers]
        named = pytree.swap(tensors, Value, lambda value: value.digest)
        return self.spec, self.formulas, list(self.state), named


def rehearse(
    call: Call,
    inputs: list[Any],
    path: Path | None = None,
    hollowing: Hollowing | None = None,
    figures: frozenset[int] = frozenset(),
    transcript: Transcript | None = None,
) -> Rehearsal:
    """On the whole batch, with `hollowing`, it needs no room. Raises CannotSplit."""
    if internals.in_selective_checkpoint():
        raise CannotSplit("a selective checkpoint around it keeps the results of every run")
    trace = Trace(inputs, call.snapshot.buffers.covers, strict=True, hollowing=hollowing)
    done = Rehearsal(trace)
    try:
        with modes.inference(False), call.aside(), modes.uncompiled(), modes.without_reentry():
            _run(done, call, inputs, Tracing(trace, path, figures), path, transcript)
    except BaseException as error:
        clear_frames(error)
        _fill_hollows(trace)
        raise
    if has_survivors(trace.roots):
        _fill_hollows(trace)
        raise mark_unrecoverable(
            None,
            f"the forward of {call.name} adds tensors to a list or the like outside the model, "
            "which now holds extra entries. Return them from the forward instead.",
        )
    return done


def _is_bare(tensor: Tensor) -> bool:
    """Any subclass that is left by now handles operators itself, and could not be joined."""
    return type(tensor) in (Tensor, torch.nn.Parameter)


def has_survivors(roots: list[Root]) -> bool:
    """Whether a tensor that was made from the inputs is still alive."""
    storages = [root.storage for root in roots if root.from_inputs and root.storage]
    if any(storage() is not None for storage in storages):
        gc.collect()
    return any(storage() is not None for storage in storages)


def _fill_hollows(trace: Trace) -> None:
    """Whoever has kept one must not be left with a tensor that has no memory."""
    if any(root.is_hollow and root.storage and root.storage() is not None for root in trace.roots):
        gc.collect()
    for root in trace.roots:
        if root.is_hollow and root.storage and (storage := root.storage()) is not None:
            storage.resize_(root.nbytes)


def _dropped(_: None) -> NoReturn:
    raise CannotSplit("its forward takes a gradient")


def _run(
    done: Rehearsal,
    call: Call,
    inputs: list[Any],
    tracing: Tracing,
    path: Path | None,
    transcript: Transcript | None,
) -> None:
    trace, since = tracing.trace, internals.next_sequence_number()
    dropping = torch.autograd.graph.saved_tensors_hooks(trace.note_saved, _dropped)
    with call.settings.applied(), dropping, _tracing_functions(tracing), tracing.around():
        result = evaluate(call, inputs, tracing, transcript.written(inputs) if transcript else None)
    if path:
        path.finish()
    if trace.effect:  # the forward has caught the error
        raise CannotSplit(trace.effect)
    if call.rng_state.moved(host_only=True):
        raise CannotSplit("its forward draws from Python's or NumPy's generator")

    for leaf, formula in zip(result.leaves, result.formulas(), strict=True):
        if isinstance(leaf, Tensor) and not (formula or isinstance(leaf, Traced) or _is_bare(leaf)):
            raise CannotSplit(f"its output is a {type(leaf).__name__} with more than its values")

    def described(leaves: list[Any]) -> list[Any]:
        return [tracing.value_of(x) if isinstance(x, Tensor) else x for x in leaves]

    done.spec, done.leaves = result.spec, described(result.leaves)
    done.formulas, done.terms = result.formulas(), [x.total.requires_grad for x in result.terms]
    done.makers, done.scalars = result.makers(), tracing.scalars()
    for place, value in call.snapshot.changes().items():
        parts = pytree.Tree(value)
        if any(isinstance(leaf, Tensor) and leaf.grad_fn for leaf in parts.leaves):
            raise CannotSplit(f"its forward leaves a tensor in {place[1]!r}")
        done.state[place] = [parts.spec, *described(parts.leaves)]
    if trace.has_checkpoint and (done.state or _has_written(call, trace)):
        raise CannotSplit("it keeps state, which its checkpoint may advance in the backward too")
    done.buffers = [(name, tracing.value_of(x)) for name, x in call.snapshot.buffers.named()]
    done.statistics = {tracing.value_of(buffer).root for buffer in call.running_statistics()}
    with internals.as_plain_tensors():
        outputs = [leaf for leaf in result.leaves if isinstance(leaf, Tensor)]
        if any(map(internals.has_hooks, graph.walk((x.grad_fn for x in outputs), _since(since)))):
            raise CannotSplit(HOOKS)
        leaves = graph.leaves_of(outputs, since)
    lasting = [leaf for leaf in leaves if not tracing.value_of(leaf).root.is_made]
    done.lasting = frozenset(map(id, lasting)) if len(lasting) < len(leaves) else None


def _has_written(call: Call, trace: Trace) -> bool:
    """To a buffer, other than BatchNorm's count of its batches."""
    written = [v for node in trace.nodes for v in node.written if not v.root.is_made]
    is_counting = bool(call.running_statistics())
    return any(v.shape or v.dtype != torch.int64 or not is_counting for v in written)


def _since(number: int) -> Callable[[Any], bool]:
    return lambda node: graph.leaf_of(node) is None and internals.sequence_number(node) >= number


def _tracing_functions(tracing: Tracing) -> Patched:
    base, bind = internals.function_entry()
    # Outside a cell, as for `%gpu scale`, the class may only inherit its `apply`.
    real = vars(base)["apply"].__get__ if "apply" in vars(base) else bind

    def apply(kind: type, /, *args: Any, **kwargs: Any) -> Any:
        if internals.is_checkpoint(kind):
            return real(None, kind)(*args, **kwargs)
        return tracing.function(real(None, kind), args, kwargs)

    return Patched([(base, "apply", classmethod(apply))])
