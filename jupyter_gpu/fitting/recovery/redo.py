"""Runs a stretch of the tape again, with its model calls fitted to the memory."""

from __future__ import annotations

import weakref
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor

from jupyter_gpu.fitting import batching, recording
from jupyter_gpu.fitting.planning import Hints, MicroBatch
from jupyter_gpu.fitting.recording import Entry, Held, ModelCall, Operation, Ref
from jupyter_gpu.fitting.runner import Runner
from jupyter_gpu.fitting.utils import host, placeholder, pytree, tolerances
from jupyter_gpu.fitting.utils.errors import mark_unrecoverable
from jupyter_gpu.fitting.utils.rng import RngState
from jupyter_gpu.patching import Undo


def ends_in_known_loss(entries: list[Entry]) -> bool:
    """Whether one call's outputs go straight to a loss that can be taken chunk by chunk."""
    calls = [entry for entry in entries if isinstance(entry, ModelCall)]
    if len(calls) != 1 or calls[0].examined:
        return False
    with_samples, ends = {calls[0].order}, 0
    for entry in entries:
        fed = any(type(x) is Ref and x.entry.order in with_samples for x in entry.inputs)
        if fed and isinstance(entry, Operation):
            if entry.function not in batching.KNOWN:
                return False
            if entry.is_scalar:
                ends += 1
            else:
                with_samples.add(entry.order)
    return ends == 1


class Redo:
    """One more run of the entries. The models' state and the generators end as they began."""

    def __init__(self, runner: Runner, entries: list[Entry], as_before: bool) -> None:
        """Unless it is `as_before`, each call gets a plan that keeps no activations."""
        self._runner, self._entries, self.as_before = runner, entries, as_before
        real = any(entry.examined for entry in entries if isinstance(entry, ModelCall))
        self._hints = Hints(lean=True, defer=ends_in_known_loss(entries), real=real)
        self._values: dict[Ref, Any] = {}
        self._pairs: list[tuple[Tensor, Tensor]] = []  # what the user holds, and its new value
        self.redraws = False

    def run(self, targets: list[Ref | Held], real: bool) -> list[Tensor]:
        """Unless they are to be `real`, large targets may come back as placeholders."""
        last_use = {x: entry for entry in self._entries for x in entry.inputs if type(x) is Ref}
        wanted = {target for target in targets if type(target) is Ref}
        with ExitStack() as stack:
            for entry in self._entries:
                results = self._redo(entry, stack)
                if len(results) != len(entry.outputs):
                    raise mark_unrecoverable(
                        None, "the step returned other tensors when it was run again."
                    )
                self._keep(entry, results, last_use.keys() | wanted)
                del results
                for source in entry.inputs:
                    if type(source) is Ref and last_use[source] is entry and source not in wanted:
                        self._values.pop(source, None)
            self._runner.settle()
            found: list[Tensor] = [self._value(target) for target in targets]
            found = placeholder.materialize(found) if real else found
        self._values.clear()
        return found

    def _value(self, source: Ref | Held) -> Any:
        return self._values[source] if isinstance(source, Ref) else source.value()

    def _filled(self, arguments: Any) -> Any:
        return pytree.swap(arguments, (Ref, Held), self._value)  # type: ignore[arg-type]

    def _redo(self, entry: Entry, stack: ExitStack) -> list[Any]:
        if isinstance(entry, ModelCall):
            call = entry.call
            self._runner.settle()
            stack.enter_context(call.aside())
            with (
                call.bound_to(placeholder.materialize(self._filled(entry.leaves))),
                call.settings.applied(),
            ):
                plan = entry.plan if self.as_before else None
                result, plan = self._runner.run(call, entry.site, self._hints, plan)
                self.redraws |= call.has_cudnn_dropout()
                return entry.finish(result, plan)
        assert isinstance(entry, Operation)
        args, kwargs = self._filled((entry.args, entry.kwargs))
        if entry.rng_state:
            stack.enter_context(Undo(RngState(entry.rng_state.sources).restore))
            entry.rng_state.restore()
        with entry.settings.applied():
            return entry.results(entry.function(*args, **kwargs), args)

    def _keep(self, entry: Entry, results: list[Any], needed: set[Ref]) -> None:
        for position, new in enumerate(results):
            if Ref(entry, position) in needed:
                self._values[Ref(entry, position)] = new
            old = entry.outputs[position]()
            if old is not None and new is not None and old is not new and host.is_dense(old):
                self._pairs.append((old, new))
        for position, hooks in entry.hooks:
            if hooks is None:
                results[position].register_hook(_retainer(entry.outputs[position]))
            for hook in (hooks or {}).values():
                if not (isinstance(hook, recording.WatchedHook) and hook.spent):
                    results[position].register_hook(hook)

    def matches(self, targets: list[tuple[Tensor, Tensor]]) -> bool:
        """Whether the run gave the values that the user has seen."""
        plans = [e.plan for e in self._entries if isinstance(e, ModelCall)]
        reduced = [dtype for e in self._entries for _, dtype in _settings(e).autocast]
        pairs = targets + [
            (a, b) for a, b in self._pairs if type(b) is Tensor and a.numel() < 2**20
        ]
        pairs = [(old, new) for old, new in pairs if old.is_floating_point()]
        eps = max(
            0.0,
            tolerances.coarsest(old for old, _ in pairs),
            *(plan.spec.eps for plan in plans if isinstance(plan, MicroBatch)),
            *(torch.finfo(dtype).eps for dtype in reduced),
        )
        allowed = 4 * tolerances.tolerance(eps)
        return all(
            tolerances.agree(new, old, eps, slack=4)
            or (old.numel() == 1 and abs(float(new.detach() - old.detach())) <= allowed / 100)
            for old, new in pairs
        )

    def overwrite(self) -> None:
        """Gives the tensors that the user holds the values that the gradient will belong to."""
        for old, new in self._pairs:
            if not host.overlaps(old) and old.grad_fn is not None and not host.is_weight(old):
                host.overwrite(old, placeholder.values_of(new))

    def forget(self) -> None:
        self._pairs.clear()


def _settings(entry: Entry) -> Any:
    return entry.call.settings if isinstance(entry, ModelCall) else entry.settings  # type: ignore[attr-defined]


def _retainer(reference: weakref.ref[Tensor]) -> Any:
    def retain(gradient: Tensor) -> None:
        if (old := reference()) is not None:
            old.grad = gradient.detach().clone()

    return retain
