"""After an OOM in the loss or the backward: frees the graph, and redoes it from the tape."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar, cast

from torch import Tensor, nn

from jupyter_gpu.fitting import (
    block,
    graph,
    host,
    internals,
    losses,
    memory,
    modes,
    redo,
    rows,
    tape,
)
from jupyter_gpu.fitting.budget import Budget
from jupyter_gpu.fitting.errors import clear_frames, forget, has_tag, is_oom, reason_of, refuse
from jupyter_gpu.fitting.fitter import MOST_ATTEMPTS, Fitter
from jupyter_gpu.fitting.holding import Held
from jupyter_gpu.fitting.journal import Journal, Where
from jupyter_gpu.fitting.lazy import Lazy
from jupyter_gpu.fitting.memory import Shortage
from jupyter_gpu.fitting.sizing import PLAIN, Thrift
from jupyter_gpu.fitting.tape import Entry, ModelCall, Operation, Ref, Tape

_T = TypeVar("_T")
_KEEPING_THE_DRAWS: tuple[Thrift, ...] = ("recompute", "offload")
_UNSEEN = (
    "a part of the graph is not on its record (compiled code, a view whose base was changed in "
    "place, or an older tensor), so the step cannot be run again. Start with --micro-batch N."
)


def calls_in(entries: list[Entry]) -> list[ModelCall]:
    return [entry for entry in entries if type(entry) is ModelCall and not entry.released]


def _off_the_tape(entries: list[Entry], roots: list[Tensor]) -> set[Entry]:
    """What the roots depend on otherwise than through arguments, as through a closure."""
    nodes = graph.walk(root.grad_fn for root in roots)
    return {label.entry for node in nodes for label in tape.labels_on(node)} - set(entries)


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


class Rescue:
    def __init__(self, recorded: Tape, fitter: Fitter, journal: Journal, budget: Budget) -> None:
        self._tape, self._fitter, self._journal, self._budget = recorded, fitter, journal, budget
        self.cause: BaseException | None = None  # the OOM for which graphs were dropped

    def relieve(
        self, freed: graph.Freed, also: Sequence[Tensor] = (), spared: Collection[Entry] = ()
    ) -> list[ModelCall]:
        """Frees the activations of the calls that wait for a backward and can be redone."""
        self._fitter.tail.let_go(for_good=True)
        calls = [
            entry
            for entry in self._tape.waiting()
            if entry not in spared
            if not (
                entry.dropped or entry.plan.cuts or redo.obstacle(tape.closure([Ref(entry, 0)]))
            )
        ]
        if not calls:
            return []
        outputs: dict[Entry, list[Any]] = {entry: [] for entry in calls}
        for node in graph.walk(tensor.grad_fn for tensor in [*self._tape.tensors(), *also]):
            for label in tape.labels_on(node):
                outputs.get(label.entry, []).append(node)
        for entry in calls:
            threaded = isinstance(entry.call.module, nn.DataParallel)
            spare = {s.node for s in entry.inputs if isinstance(s, Held)}
            graph.drop(outputs[entry], 0 if threaded else entry.call.since, spare, freed)
        self._drop_packed(calls, freed)
        self._warn_of_kept_graphs(calls)
        for entry in calls:
            if entry.plan is PLAIN:
                entry.site.too_big = min(entry.site.too_big, entry.work)
        return calls

    def _warn_of_kept_graphs(self, calls: list[ModelCall]) -> None:
        if sum(entry.in_eval for entry in calls) > 2:
            text = (
                "evaluation keeps its graphs. Run it under `with torch.no_grad():` to save memory."
            )
            self._journal.tell("no_grad", text)

    def _blame(
        self, calls: list[ModelCall], eased: list[ModelCall], shortage: Shortage, where: Where
    ) -> bool:
        """Makes the calls thriftier. If there are several, they first stop keeping activations."""
        progress = False
        for entry in {id(e.site): e for e in sorted(eased + calls, key=lambda e: e.work)}.values():
            if entry.plan.cuts and where != "backward":
                continue
            blame = len(eased) < 2 and (entry in calls) and (not eased or entry in eased)
            progress |= self._fitter.planning.tighten(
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
        memory.release(error, None, freed)
        forget(error)
        operands = [tensor for tensor in operands if type(tensor) is Tensor]
        if self._fitter.found_room(error):
            try:
                return run()
            except RuntimeError as again:
                if not is_oom(again):
                    raise
                clear_frames(again)
        had_tail = self._fitter.tail.let_go(for_good=True)
        if eased := self.relieve(freed, operands):
            self.cause = error
            shortage = self._fitter.shortage(error, freed, eased[0].call)
            self._blame(eased, eased, shortage, "loss")
        if had_tail or eased:
            try:
                return run()
            except RuntimeError as again:
                if not is_oom(again):
                    raise
                self._journal.oom(again, "loss")
                clear_frames(again)
        if entry is not None:
            entry.is_scalar, entry.outputs = True, [lambda: None]  # type: ignore[list-item]
            entries = tape.closure([Ref(entry, 0)])
            if not entry.in_place and redo.ends_in_known_loss(entries):
                for call in calls_in(entries):
                    call.site.spill = call.dropped = True
                    call.site.early = call.site.early is not None or None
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
            raise refuse(first, why) from None
        as_it_was = [] if any(call.plan.cuts for call in calls) else list(_KEEPING_THE_DRAWS)
        new, changed, was_whole = roots, False, False
        for attempt in range(MOST_ATTEMPTS):
            freed = graph.Freed()
            if error:
                self._journal.oom(error, "backward", calls[-1].call.name)
                memory.release(error, None, freed)
            eased = self.relieve(freed, new, _off_the_tape(entries, roots)) if not attempt else []
            self._drop(entries, new, freed)
            new = []
            if was_whole:
                del as_it_was[0]
            elif error and not self._make_room(entries, eased, error, freed):
                break
            again = redo.Redo(self._fitter, entries, as_it_was[0] if as_it_was else None)
            inexact_runs = self._journal.inexact_runs
            try:
                with self._without_outputs(entries):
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
                        raise refuse(first, why) from None
                    raise
                error, was_whole = failure, again.ran_whole or has_tag(failure, "whole")
                again.forget()
        raise refuse(
            first,
            "the loss and its backward need the whole batch's outputs, and those do not fit. Lower "
            "the batch size, or pass the outputs straight to a stock loss such as cross_entropy.",
        ) from None

    def _reconcile(
        self, again: redo.Redo, roots: list[Tensor], new: list[Tensor], inexact_runs: int
    ) -> bool:
        """Whether the redo differs, as it may with random draws, from what the user has seen."""
        inexact = self._journal.inexact_runs > inexact_runs
        changed = inexact or not again.matches(list(zip(roots, new, strict=False)))
        if changed and not (inexact or again.ran_whole):
            why = "the step gave another loss when it was run again in micro-batches."
            raise refuse(None, why + " Lower the batch size, or use --batch-size N.")
        if changed:
            again.overwrite()
            self._journal.differs("a forward that was redone")
        again.forget()
        return changed

    @contextmanager
    def _without_outputs(self, entries: list[Entry]) -> Iterator[None]:
        """Outputs that the user still holds wait on the host, if they take most of the room."""
        calls = [call for call in calls_in(entries) if call.site.spill and call.site.room]
        tensors = [t for entry in entries for ref in entry.outputs if type(t := ref()) is Tensor]
        if not calls:
            yield
            return
        call = calls[0]
        room = (call.site.room or 0) - call.evicted
        with host.Evicted(tensors, room) as size:
            call.evicted = call.evicted or size
            call.site.room = room + call.evicted
            yield

    def _obstacle(
        self, entries: list[Entry], roots: list[Tensor], calls: list[ModelCall]
    ) -> str | None:
        if not calls:
            return _UNSEEN
        for node in graph.walk(root.grad_fn for root in roots):
            if tape.labels_on(node) and internals.has_hooks(node):
                return "a backward hook prevents redoing the step. Start with --micro-batch N."
        return redo.obstacle(entries)

    def _drop(self, entries: list[Entry], roots: list[Tensor], freed: graph.Freed) -> None:
        spare = {s.node for e in entries for s in e.inputs if isinstance(s, Held)}
        since = min(call.since for call in calls_in(entries))
        graph.drop([root.grad_fn for root in roots], since, spare, freed)
        self._drop_packed(calls_in(entries), freed)

    def _drop_packed(self, calls: list[ModelCall], freed: graph.Freed) -> None:
        """What was saved through hooks is out of the graph's reach."""
        custom = [c for c in calls if c.call.anatomy.is_custom and not (c.plan.cuts or c.dropped)]
        graph.drop_checkpoints([range(c.call.since, c.until) for c in custom], freed)
        for entry in calls:
            self._budget.drop(entry.call.since, entry.until)
            block.drop(entry.call.since, entry.until, freed)
            entry.dropped = True

    def _held(self, entries: list[Entry]) -> int:
        outputs = (ref() for call in calls_in(entries) for ref in call.outputs)
        return sum(t.nbytes for t in outputs if t is not None and host.is_dense(t))

    def _make_room(
        self, entries: list[Entry], eased: list[ModelCall], error: BaseException, freed: graph.Freed
    ) -> bool:
        calls = calls_in(entries)
        shortage = self._fitter.shortage(error, freed, calls[0].call)
        if redo.ends_in_known_loss(entries) and (shortage.room or 0) < self._held(entries):
            calls[0].site.spill = True
        if eased or has_tag(error, "replay") or not all(c.plan.cuts for c in calls):
            return self._blame(calls, eased, shortage, "backward")
        site = calls[0].site  # the OOM was in the backward of the loss itself
        if redo.ends_in_known_loss(entries) and not site.spill:
            site.spill = True
            return True
        site.retries += 1
        return site.retries < 3


def in_cuts(loss: Any, args: Any, kwargs: Any) -> Tensor | None:
    """A stock loss without a gradient, taken over a few rows at a time."""
    options = losses.options_of(loss, args, kwargs) if loss in losses.STOCK else None
    if options is None or options["reduction"] == "none":
        return None
    scores, target = options["input"], options["target"]
    per_row = [name for name in ("weight", "pos_weight") if options.get(name) is not None]
    if scores.dim() < 2 or len(scores) != len(target) or (per_row and loss not in losses.BY_CLASS):
        return None
    terms = [
        losses.term_of(loss, options | {"input": part(scores), "target": part(target)})
        for cut in rows.even_cuts(len(scores), -(-len(scores) // 16))
        for part in [functools.partial(rows.take, axis=0, cut=cut)]
    ]
    return losses.added(terms).value()
