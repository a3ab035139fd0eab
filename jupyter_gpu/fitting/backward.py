"""`backward` and `autograd.grad`: plain while memory suffices, and otherwise from the tape."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from jupyter_gpu.fitting import graph, internals, lazy, modes, negligible, redo, replay, tape
from jupyter_gpu.fitting.errors import is_oom, refuse
from jupyter_gpu.fitting.fitter import Fitter
from jupyter_gpu.fitting.holding import Held
from jupyter_gpu.fitting.journal import Journal
from jupyter_gpu.fitting.rescue import Rescue, Written, calls_in
from jupyter_gpu.fitting.tape import Entry, ModelCall, Operation, Ref, Tape

_GRAD_OPTIONS = ("grad_outputs", "retain_graph", "create_graph")


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, Sequence) else [value]


def _source(tensor: Tensor) -> Ref | Held:
    return tape.label_of(tensor) or Held(tensor)


def _examine(inputs: list[Any]) -> None:
    for tensor in inputs:
        if isinstance(tensor, Tensor) and (label := tape.label_of(tensor)):
            tape.examine(label)


class Backward:
    def __init__(self, recorded: Tape, rescue: Rescue, fitter: Fitter, journal: Journal) -> None:
        self._tape, self._rescue, self._fitter, self._journal = recorded, rescue, fitter, journal
        self.distributed = False  # then a gradient that was written has also been sent

    def accumulate(
        self,
        real: Callable[..., None],
        tensors: Any,
        seeds: Any,
        retain: bool | None,
        create: bool,
        inputs: Any,
    ) -> None:
        self._fitter.settle()
        roots = [tensors] if type(tensors) is Tensor else lazy.real(_listed(tensors))
        if not self._tape.calls or not all(isinstance(root, Tensor) for root in roots):
            real(roots, seeds, retain, create, inputs=inputs)
            self._journal.steps += 1
            return
        sources = list(map(_source, roots))
        entries = tape.closure(sources)
        written = Written(entries)
        if inputs is not None:
            inputs = lazy.real(inputs)
            _examine(_listed(inputs))
        self._look_at_size(roots, entries)
        _, calls, error = self._try(
            entries, inputs, lambda: real(roots, seeds, retain, create, inputs=inputs)
        )
        if error is not False:
            leaves, reentrant = self._leaves(roots, calls, inputs, error)

            def finish(new: list[Tensor], changed: bool) -> None:
                undo = (changed or reentrant) and not self.distributed
                left = written.remaining(leaves, undo)
                if left is None or (reentrant and written.added_to()):
                    why = "it cannot tell which gradients the failed backward has already added to."
                    raise refuse(None, why + " Start with --micro-batch N.")
                if left:
                    with _wanting(left):
                        real(new, seeds, False, create, inputs=left)

            self._rescue.from_tape(entries, roots, sources, finish, error)
        self._journal.steps += 1
        devices = (device for entry in self._tape.waiting() for device in entry.call.devices())
        self._tape.margin.renew(self._journal.steps, devices)
        self._finished(entries, calls, create if retain is None else retain)

    def gradients(
        self, real: Callable[..., Any], outputs: Any, inputs: Any, *args: Any, **options: Any
    ) -> Any:
        self._fitter.settle()
        if len(args) > len(_GRAD_OPTIONS) or isinstance(inputs, dict):
            return real(outputs, inputs, *args, **options)
        options |= dict(zip(_GRAD_OPTIONS, args, strict=False))
        roots, wrt, options = lazy.real((_listed(outputs), _listed(inputs), options))
        if not self._tape.calls or not all(isinstance(tensor, Tensor) for tensor in roots + wrt):
            return real(roots, wrt, **options)
        create, retain = options.get("create_graph", False), options.get("retain_graph")
        function = functools.partial(_gradients, real)
        entry = Operation(function, (roots, wrt), options, self._tape.margin) if create else None
        sources = list(map(_source, roots + wrt))
        entries = tape.closure(sources)
        _examine(wrt)
        if options.get("is_grads_batched"):
            if any(call.plan.cuts or call.dropped for call in calls_in(entries)):
                why = "batched gradients cannot be taken in micro-batches. Pass vectorize=False."
                raise refuse(None, why)
            return real(roots, wrt, **options)
        since = internals.next_sequence_number()
        result, _, error = self._try(entries, wrt, lambda: real(roots, wrt, **options))
        if error is not False:
            result = self._rescue.from_tape(
                entries,
                roots,
                sources,
                lambda new, _: function(new[: len(roots)], new[len(roots) :], **options),
                error,
            )
        if entry and tape.attach(entry, entry.results(result, ()), since):
            self._tape.add(entry)
        # Only the nodes between the outputs and the inputs have run.
        reached = {e.order for e in tape.closure(sources[len(roots) :])}
        entries = [e for e in entries if e.order not in reached]
        self._finished(entries, calls_in(entries), create if retain is None else retain)
        return result

    def _look_at_size(self, roots: list[Tensor], entries: list[Entry]) -> None:
        calls = calls_in(entries)
        if len(calls) == 1 and not self._fitter.has_budget:
            calls[0].site.backwards += 1
            due = calls[0].site.backwards == negligible.AFTER_CALLS
            if due and negligible.is_negligible(roots, calls[0]):
                calls[0].call.anatomy.negligible = calls[0].work

    def _try(
        self, entries: list[Entry], inputs: Any, run: Callable[[], Any]
    ) -> tuple[Any, list[ModelCall], Any]:
        """The result, the calls, and False, or else the OOM (None for one before the backward)."""
        calls = calls_in(entries)
        try:
            if not any(call.site.pressed for call in calls):
                return run(), calls, False
            if any(call.dropped for call in calls):
                return None, calls, None
            with _wanting(inputs), modes.one_thread():
                return run(), calls, False
        except graph.Dropped:
            return None, calls, None
        except RuntimeError as error:
            if not is_oom(error):
                raise
            return None, calls, error

    def _leaves(
        self, roots: list[Tensor], calls: list[ModelCall], inputs: Any, error: Any
    ) -> tuple[list[Tensor], bool]:
        """The leaves that are to get a gradient, and whether a reentrant checkpoint hides some."""
        nodes = graph.walk(root.grad_fn for root in roots)
        reentrant = any(type(node).__name__ == "CheckpointFunctionBackward" for node in nodes)
        if inputs is not None:
            if not all(isinstance(tensor, Tensor) and tensor.is_leaf for tensor in _listed(inputs)):
                raise refuse(error, "backward(inputs=...) names a tensor that is not a leaf.")
            return _listed(inputs), reentrant
        hidden = [w for call in calls for w in call.call.weights if reentrant and w.is_leaf]
        return [x for x in graph.leaves_of([*roots, *hidden]) if x.requires_grad], reentrant

    def _finished(self, entries: list[Entry], calls: list[ModelCall], kept: bool) -> None:
        for call in calls:
            site = call.site
            site.succeeded()
            if site.defer is False and call.plan.cuts and not kept:
                site.defer = redo.ends_in_known_loss(entries) and not call.plan.layout.terms  # type: ignore[union-attr]
                site.early = site.early if site.early is None else site.early or site.defer
        for entry in entries:
            for _, hooks in entry.hooks:
                tape.rearm(hooks)
            if not (kept or entry.released):
                entry.release()


def _gradients(real: Callable[..., Any], roots: Any, wrt: Any, **options: Any) -> Any:
    with _wanting(wrt):
        return real(roots, wrt, **options)


class _wanting:
    """Tells split calls the only leaves that a backward asks for."""

    def __init__(self, inputs: Any) -> None:
        tensors = [] if inputs is None else _listed(inputs)
        known = tensors and all(isinstance(tensor, Tensor) for tensor in tensors)
        self._ids = set(map(id, tensors)) if known else None

    def __enter__(self) -> None:
        replay.wanted = self._ids

    def __exit__(self, *_: object) -> None:
        replay.wanted = None
