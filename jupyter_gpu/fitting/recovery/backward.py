"""`backward` and `autograd.grad`: plain while memory suffices, and otherwise from the tape."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from jupyter_gpu.fitting import recording
from jupyter_gpu.fitting.microbatch import WantedLeaves
from jupyter_gpu.fitting.planning import MicroBatch
from jupyter_gpu.fitting.recording import Entry, Held, ModelCall, Operation, Ref, Tape, calls_in
from jupyter_gpu.fitting.recovery import negligible, redo
from jupyter_gpu.fitting.recovery.recovering import Recovery, Written
from jupyter_gpu.fitting.runner import Runner
from jupyter_gpu.fitting.utils import graph, internals, modes, placeholder
from jupyter_gpu.fitting.utils.errors import is_oom, mark_unrecoverable
from jupyter_gpu.fitting.utils.logs import log

_GRAD_OPTIONS = ("grad_outputs", "retain_graph", "create_graph")


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Sequence) else [value]


def _source(tensor: Tensor) -> Ref | Held:
    return recording.label_of(tensor) or Held(tensor)


def _examine(inputs: list[Any]) -> None:
    for tensor in inputs:
        if isinstance(tensor, Tensor) and (label := recording.label_of(tensor)):
            recording.examine(label)


class _Tried(NamedTuple):
    """How the user's own backward went."""

    finished: bool
    result: Any = None
    error: BaseException | None = None  # none, if its activations had been freed before


class Backward:
    """Stands in for `autograd.backward` and `autograd.grad` while a cell is watched."""

    def __init__(self, recorded: Tape, recovery: Recovery, runner: Runner) -> None:
        self._tape, self._recovery, self._runner = recorded, recovery, runner
        self._journal, self._wanted = runner.context.journal, runner.context.wanted
        self.distributed = False  # then a gradient that was written has also been sent

    def accumulate(
        self,
        real: Callable[..., None],
        tensors: Any,
        grad_outputs: Any,
        retain: bool | None,
        create: bool,
        inputs: Any,
    ) -> None:
        self._runner.settle()
        roots = [tensors] if type(tensors) is Tensor else placeholder.materialize(_listed(tensors))
        if not self._tape.calls or not all(isinstance(root, Tensor) for root in roots):
            real(roots, grad_outputs, retain, create, inputs=inputs)
            self._journal.steps += 1
            return
        sources = list(map(_source, roots))
        entries = recording.closure(sources)
        written = Written(entries)
        if inputs is not None:
            inputs = placeholder.materialize(inputs)
            _examine(_listed(inputs))
        self._look_at_size(roots, entries)
        calls = calls_in(entries)
        finished, _, error = self._try(
            calls, inputs, lambda: real(roots, grad_outputs, retain, create, inputs=inputs)
        )
        if not finished:
            leaves, reentrant = self._leaves(roots, calls, inputs, error)

            def finish(new: list[Tensor], changed: bool) -> None:
                undo = (changed or reentrant) and not self.distributed
                left = written.remaining(leaves, undo)
                if left is None or (reentrant and written.added_to()):
                    why = "it cannot tell which gradients the failed backward has already added to."
                    raise mark_unrecoverable(None, why + " Start with --micro-batch N.")
                if left:
                    with self._wanted.only(left):
                        real(new, grad_outputs, False, create, inputs=left)

            self._recovery.from_tape(entries, roots, sources, finish, error)
        self._journal.steps += 1
        devices = (device for entry in self._tape.waiting() for device in entry.call.devices())
        self._tape.margin.renew(self._journal.steps, devices)
        self._finished(entries, calls, create if retain is None else retain)

    def gradients(
        self, real: Callable[..., Any], outputs: Any, inputs: Any, *args: Any, **options: Any
    ) -> Any:
        self._runner.settle()
        if len(args) > len(_GRAD_OPTIONS) or isinstance(inputs, dict):
            return real(outputs, inputs, *args, **options)
        options |= dict(zip(_GRAD_OPTIONS, args, strict=False))
        roots, wrt, options = placeholder.materialize((_listed(outputs), _listed(inputs), options))
        if not self._tape.calls or not all(isinstance(tensor, Tensor) for tensor in roots + wrt):
            return real(roots, wrt, **options)
        create, retain = options.get("create_graph", False), options.get("retain_graph")
        function = functools.partial(_gradients, real, self._wanted)
        entry = Operation(function, (roots, wrt), options, self._tape.margin) if create else None
        sources = list(map(_source, roots + wrt))
        entries = recording.closure(sources)
        _examine(wrt)
        if options.get("is_grads_batched"):
            if any(call.is_split or call.dropped for call in calls_in(entries)):
                why = "batched gradients cannot be taken in micro-batches. Pass vectorize=False."
                raise mark_unrecoverable(None, why)
            return real(roots, wrt, **options)
        since = internals.next_sequence_number()
        finished, result, error = self._try(
            calls_in(entries), wrt, lambda: real(roots, wrt, **options)
        )
        if not finished:
            result = self._recovery.from_tape(
                entries,
                roots,
                sources,
                lambda new, _: function(new[: len(roots)], new[len(roots) :], **options),
                error,
            )
        if entry and recording.attach(entry, entry.results(result, ()), since):
            self._tape.add(entry)
        # Only the nodes between the outputs and the inputs have run.
        reached = {e.order for e in recording.closure(sources[len(roots) :])}
        entries = [e for e in entries if e.order not in reached]
        self._finished(entries, calls_in(entries), create if retain is None else retain)
        return result

    def _look_at_size(self, roots: list[Tensor], entries: list[Entry]) -> None:
        calls = calls_in(entries)
        if len(calls) == 1 and self._runner.context.budget.limit is None:
            due = calls[0].site.count_backward() == negligible.AFTER_CALLS
            if due and negligible.is_negligible(roots, calls[0]):
                log.debug("%s is too small to be worth watching", calls[0].call.name)
                calls[0].call.anatomy.negligible = calls[0].work

    def _try(self, calls: list[ModelCall], inputs: Any, run: Callable[[], Any]) -> _Tried:
        try:
            if not any(call.site.pressed for call in calls):
                return _Tried(True, run())
            if any(call.dropped for call in calls):
                return _Tried(False)
            with self._wanted.only([] if inputs is None else _listed(inputs)), modes.one_thread():
                return _Tried(True, run())
        except graph.Dropped:
            return _Tried(False)
        except RuntimeError as error:
            if not is_oom(error):
                raise
            return _Tried(False, error=error)

    def _leaves(
        self, roots: list[Tensor], calls: list[ModelCall], inputs: Any, error: Any
    ) -> tuple[list[Tensor], bool]:
        """The leaves that are to get a gradient, and whether a reentrant checkpoint hides some."""
        nodes = graph.walk(root.grad_fn for root in roots)
        reentrant = any(type(node).__name__ == "CheckpointFunctionBackward" for node in nodes)
        if inputs is not None:
            if not all(isinstance(tensor, Tensor) and tensor.is_leaf for tensor in _listed(inputs)):
                raise mark_unrecoverable(
                    error, "backward(inputs=...) names a tensor that is not a leaf."
                )
            return _listed(inputs), reentrant
        hidden = [w for call in calls for w in call.call.weights if reentrant and w.is_leaf]
        return [x for x in graph.leaves_of([*roots, *hidden]) if x.requires_grad], reentrant

    def _finished(self, entries: list[Entry], calls: list[ModelCall], kept: bool) -> None:
        if self._runner.context.pager.has_run_out and not kept:
            self._runner.guard.backward_ended(calls)
        for call in calls:
            call.site.succeeded()
            if isinstance(call.plan, MicroBatch) and not (
                call.site.has_inner_loss(call.plan.spec) or kept
            ):
                call.site.one_pass.step_ended(lambda: redo.ends_in_known_loss(entries))
        for entry in entries:
            for _, hooks in entry.hooks:
                recording.rearm(hooks)
            if not (kept or entry.released):
                entry.release()


def _gradients(
    real: Callable[..., Any], wanted: WantedLeaves, roots: Any, wrt: Any, **options: Any
) -> Any:
    with wanted.only(wrt):
        return real(roots, wrt, **options)
