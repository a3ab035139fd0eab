"""Frees the activations of recorded calls, although the user still holds their outputs."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor, nn

from jupyter_gpu.fitting.microbatch import Context
from jupyter_gpu.fitting.planning import PLAIN
from jupyter_gpu.fitting.recording.holding import Held
from jupyter_gpu.fitting.recording.tape import Entry, ModelCall, Ref, Tape, closure, labels_on
from jupyter_gpu.fitting.utils import graph
from jupyter_gpu.fitting.utils.logs import log


def calls_in(entries: list[Entry]) -> list[ModelCall]:
    return [entry for entry in entries if type(entry) is ModelCall and not entry.released]


def obstacle(entries: list[Entry]) -> str | None:
    """Why these entries cannot be run again, if so."""
    for entry in entries:
        if entry.released:
            return "a part of the graph has been through a backward already."
        if entry.flaw:
            return f"{entry.flaw}, so the step cannot be run again."
        for held in entry.inputs:
            if type(held) is Held and held.is_changed and held.before is None:
                return (
                    "a tensor that the loss depends on was changed in place before the backward, "
                    "so the step cannot be run again. Change it after backward()."
                )
        if isinstance(entry, ModelCall) and (why := entry.call.obstacle()):
            return why
    return None


class Activations:
    """A call that has lost them is marked `dropped`, and its backward starts from the tape."""

    def __init__(self, recorded: Tape, context: Context) -> None:
        self._tape, self._context = recorded, context

    def free_waiting(
        self, freed: graph.Freed, also: Sequence[Tensor] = (), spared: Collection[Entry] = ()
    ) -> list[ModelCall]:
        """Frees the activations of the calls that wait for a backward and can be redone."""
        self._context.last_chunk.let_go(for_good=True)
        calls = [
            entry
            for entry in self._tape.waiting()
            if entry not in spared
            if not (entry.dropped or entry.is_split or obstacle(closure([Ref(entry, 0)])))
        ]
        if not calls:
            return []
        log.debug("Freeing the activations of %d calls that wait for a backward", len(calls))
        outputs: dict[Entry, list[Any]] = {entry: [] for entry in calls}
        for node in graph.walk(tensor.grad_fn for tensor in [*self._tape.tensors(), *also]):
            for label in labels_on(node):
                outputs.get(label.entry, []).append(node)
        for entry in calls:
            threaded = isinstance(entry.call.module, nn.DataParallel)
            spare = {s.node for s in entry.inputs if isinstance(s, Held)}
            graph.drop(outputs[entry], 0 if threaded else entry.call.since, spare, freed)
        self._drop_packed(calls, freed)
        self._warn_of_kept_graphs(calls)
        for entry in calls:
            if entry.plan is PLAIN:
                entry.site.memory.did_not_fit_plainly(entry.work)
        return calls

    def _warn_of_kept_graphs(self, calls: list[ModelCall]) -> None:
        if sum(entry.in_eval for entry in calls) > 2:
            text = (
                "Evaluation keeps its graphs. Run it under `with torch.no_grad():` to save memory."
            )
            self._context.journal.tell("no_grad", text)

    def free_step(self, entries: list[Entry], roots: list[Tensor], freed: graph.Freed) -> None:
        spare = {s.node for e in entries for s in e.inputs if isinstance(s, Held)}
        since = min(call.since for call in calls_in(entries))
        graph.drop([root.grad_fn for root in roots], since, spare, freed)
        self._drop_packed(calls_in(entries), freed)

    def _drop_packed(self, calls: list[ModelCall], freed: graph.Freed) -> None:
        """What was saved through hooks is out of the graph's reach."""
        custom = [c for c in calls if c.call.anatomy.is_custom and not (c.is_split or c.dropped)]
        graph.drop_checkpoints([range(c.call.since, c.until) for c in custom], freed)
        for entry in calls:
            self._context.budget.drop(entry.call.since, entry.until)
            self._context.checkpoints.drop(entry.call.since, entry.until, freed)
            entry.dropped = True
