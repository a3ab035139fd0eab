"""After an OOM in the loss or the backward: frees the graph, and redoes it from the tape."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import Tensor

from jupyter_gpu.fitting import planning, recording
from jupyter_gpu.fitting.planning import Shortage, is_over_budget
from jupyter_gpu.fitting.recording import (
    Activations,
    Entry,
    Held,
    ModelCall,
    Operation,
    Ref,
    calls_in,
)
from jupyter_gpu.fitting.recovery import redo
from jupyter_gpu.fitting.runner import MOST_ATTEMPTS, Runner
from jupyter_gpu.fitting.utils import graph, host, internals, modes
from jupyter_gpu.fitting.utils.errors import forget, has_tag, is_oom, mark_unrecoverable, reason_of
from jupyter_gpu.fitting.utils.logs import log
from jupyter_gpu.fitting.utils.placeholder import Lazy
from jupyter_gpu.fitting.utils.report import Where
from jupyter_gpu.oom import clear_frames

_T = TypeVar("_T")
_UNSEEN = (
    "a part of the graph is not on its record (compiled code, a view whose base was changed in "
    "place, or an older tensor), so the step cannot be run again. Start with --micro-batch N."
)


def _off_the_tape(entries: list[Entry], roots: list[Tensor]) -> set[Entry]:
    """What the roots depend on otherwise than through arguments, as through a closure."""
    nodes = graph.walk(root.grad_fn for root in roots)
    return {label.entry for node in nodes for label in recording.labels_on(node)} - set(entries)


class Written:
    """Tells which gradients a backward has written. Those are complete, and must not be redone."""

    def __init__(self, entries: list[Entry]) -> None:
        leaves: list[Tensor] = []
        for entry in entries:
            if type(entry) is ModelCall and not entry.released:
                leaves += entry.call.weights
            for source in entry.inputs:
                if type(source) is Held and source.anchor.requires_grad:
                    leaves += graph.leaves_of([source.anchor])
        self._before = [
            (leaf, grad := leaf.grad, 0 if grad is None else internals.version(grad))
            for leaf in leaves
            if leaf.is_leaf
        ]

    def remaining(self, leaves: list[Tensor], undo: bool) -> list[Tensor] | None:
        """The leaves still to be given a gradient. With `undo`, new ones are taken back."""
        before = {id(leaf): (grad, version) for leaf, grad, version in self._before}
        left = []
        for leaf in leaves:
            grad, version = before.get(id(leaf), (None, 0))
            if leaf.grad is grad and (grad is None or internals.version(grad) == version):
                left.append(leaf)
            elif id(leaf) not in before:
                return None
            elif undo and grad is None:
                leaf.grad = None
                left.append(leaf)
        return left

    def added_to(self) -> bool:
        return any(
            grad is not None and (leaf.grad is not grad or internals.version(grad) != version)
            for leaf, grad, version in self._before
        )


class Recovery:
    """Gets a step past an OOM that struck after its model calls had returned."""

    def __init__(self, runner: Runner, activations: Activations) -> None:
        self._runner, self._activations = runner, activations
        self._planner, self._journal = runner.context.planner, runner.context.journal
        self.cause: BaseException | None = None  # the OOM for which graphs were dropped

    def _blame(
        self, calls: list[ModelCall], eased: list[ModelCall], shortage: Shortage, where: Where
    ) -> bool:
        """Has the calls take less. If there are several, they first stop keeping activations."""
        progress = False
        for entry in {id(e.site): e for e in sorted(eased + calls, key=lambda e: e.work)}.values():
            if entry.is_split and where != "backward":
                continue
            blame = len(eased) < 2 and (entry in calls) and (not eased or entry in eased)
            progress |= self._planner.tighten(
                entry.call, entry.site, entry.plan, shortage, blame, where == "backward", entry.work
            )
        return progress or bool(eased)

    def operation(
        self,
        run: Callable[[], _T],
        entry: Operation | None,
        operands: list[Tensor],
        error: BaseException,
    ) -> _T:
        """After an OOM in a pure operation between the forward and the backward."""
        self._journal.oom(error, "loss")
        freed = graph.Freed()
        planning.release(error, None, freed)
        forget(error)
        operands = [tensor for tensor in operands if type(tensor) is Tensor]
        if self._planner.leftovers_were_in_the_way(error):
            try:
                return run()
            except RuntimeError as again:
                if not is_oom(again):
                    raise
                clear_frames(again)
        had_last = self._runner.context.last_chunk.let_go(for_good=True)
        if eased := self._activations.free_waiting(freed, operands):
            self.cause = error
            shortage = self._planner.shortage(error, freed, eased[0].call)
            self._blame(eased, eased, shortage, "loss")
        if had_last or eased:
            try:
                return run()
            except RuntimeError as again:
                if not is_oom(again):
                    raise
                self._journal.oom(again, "loss")
                clear_frames(again)
        if entry is not None:
            entry.is_scalar, entry.outputs = True, [lambda: None]  # type: ignore[list-item]
            entries = recording.closure([Ref(entry, 0)])
            if not entry.in_place and redo.ends_in_known_loss(entries):
                for call in calls_in(entries):
                    call.dropped = True
                    call.site.offload_outputs()
                    call.site.one_pass.allow_early()
                self.cause = error
                result: Any = self.from_tape(
                    entries, [], [Ref(entry, 0)], lambda new, _: new[0], None
                )
                # A loss has a graph of its own now. A placeholder stays on the tape.
                entry.released, entry.outputs = type(result) is not Lazy, []
                return cast(_T, result)
        raise error

    def from_tape(
        self,
        entries: list[Entry],
        roots: list[Tensor],
        targets: list[Ref | Held],
        finish: Callable[[list[Tensor], bool], _T],
        error: BaseException | None,
    ) -> _T:
        """Rebuilds the targets, of which `roots` are the first, and hands them to `finish`.

        That is also told whether the forward has changed.
        """
        first, calls = error or self.cause, calls_in(entries)
        if why := self._obstacle(entries, roots, calls):
            raise mark_unrecoverable(first, why) from None
        # With the pager, the step can be the one that the user saw, draws and BatchNorm included.
        as_before = bool(
            error and not is_over_budget(error) and self._runner.guard.take_over(error)
        )
        new, changed = roots, False
        for attempt in range(MOST_ATTEMPTS):
            freed, eased = graph.Freed(), []
            if error:
                self._journal.oom(error, "backward", calls[-1].call.name)
                planning.release(error, None, freed)
            if attempt == int(as_before):
                eased = self._activations.free_waiting(freed, new, _off_the_tape(entries, roots))
            self._activations.free_step(entries, new, freed)
            new, same = [], as_before and not attempt
            if error and not same and not self._make_room(entries, eased, error, freed):
                break
            again = redo.Redo(self._runner, entries, same)
            inexact_runs = self._journal.inexact_runs
            log.debug("Redoing %d entries of the tape, try %d", len(entries), attempt + 1)
            try:
                new = again.run(targets, real=bool(roots))
                changed |= self._reconcile(again, roots, new, inexact_runs)
                with modes.one_thread():
                    result = finish(new, changed)
                forget(first)
                forget(error)
                return result
            except RuntimeError as failure:
                if not is_oom(failure):
                    stale = isinstance(failure, graph.Dropped) or "a second time" in str(failure)
                    if why := reason_of(failure) or (_UNSEEN if stale else None):
                        raise mark_unrecoverable(first, why) from None
                    raise
                error = failure
                again.forget()
        why = planning.with_advice("the loss and its backward do not fit", error or RuntimeError())
        raise mark_unrecoverable(first, why) from None

    def _reconcile(
        self, again: redo.Redo, roots: list[Tensor], new: list[Tensor], inexact_runs: int
    ) -> bool:
        """Whether the redo differs, as it may with random draws, from what the user has seen."""
        inexact = self._journal.inexact_runs > inexact_runs and not again.as_before
        changed = inexact or not again.matches(list(zip(roots, new, strict=False)))
        if changed and not (inexact or again.redraws):
            why = "the step gave another loss when it was run again."
            raise mark_unrecoverable(None, why + " Lower the batch size, or use --batch-size N.")
        if changed:
            again.overwrite()
            self._journal.differs("a forward that was redone")
        again.forget()
        return changed

    def _obstacle(
        self, entries: list[Entry], roots: list[Tensor], calls: list[ModelCall]
    ) -> str | None:
        if not calls:
            return _UNSEEN
        for node in graph.walk(root.grad_fn for root in roots):
            if recording.labels_on(node) and internals.has_hooks(node):
                return "a backward hook prevents redoing the step. Start with --micro-batch N."
        return recording.obstacle(entries)

    def _held(self, entries: list[Entry]) -> int:
        outputs = (ref() for call in calls_in(entries) for ref in call.outputs)
        return sum(t.nbytes for t in outputs if t is not None and host.is_dense(t))

    def _make_room(
        self, entries: list[Entry], eased: list[ModelCall], error: BaseException, freed: graph.Freed
    ) -> bool:
        calls = calls_in(entries)
        shortage = self._planner.shortage(error, freed, calls[0].call)
        if redo.ends_in_known_loss(entries) and (shortage.room or 0) < self._held(entries):
            calls[0].site.offload_outputs()
        if eased or has_tag(error, "replay") or not all(c.is_split for c in calls):
            return self._blame(calls, eased, shortage, "backward")
        site = calls[0].site  # the OOM was in the backward of the loss itself
        known_loss = redo.ends_in_known_loss(entries)
        return (known_loss and site.offload_outputs()) or site.may_retry_loss()
