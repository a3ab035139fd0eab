"""Runs one model call in the cheapest way that fits, and tries a thriftier one after an OOM."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
from torch import nn

from jupyter_gpu.fitting import (
    block,
    engagement,
    errors,
    graph,
    host,
    internals,
    memory,
    notices,
    recompute,
    tree,
)
from jupyter_gpu.fitting.anatomy import anatomy_of
from jupyter_gpu.fitting.budget import Budget
from jupyter_gpu.fitting.call import Call
from jupyter_gpu.fitting.errors import (
    CannotSplit,
    classify,
    clear_frames,
    is_oom,
    reason_of,
    refuse,
)
from jupyter_gpu.fitting.journal import Journal
from jupyter_gpu.fitting.leftovers import Leftovers
from jupyter_gpu.fitting.memory import Shortage
from jupyter_gpu.fitting.outcome import Outcome
from jupyter_gpu.fitting.planning import Hints, Planning
from jupyter_gpu.fitting.sizing import PLAIN, Plan, Site
from jupyter_gpu.fitting.snapshot import Snapshot
from jupyter_gpu.fitting.split import Split
from jupyter_gpu.fitting.tail import Tail
from jupyter_gpu.fitting.undo import Replaced, Undo

_T = TypeVar("_T")
MOST_ATTEMPTS = 20
_MOST_FOR_A_PART = 1  # retries in a backward; more seldom help, as the cause lies outside the part
_MOST_DOUBTFUL = 3  # for errors that may have nothing to do with memory


_NO_HINTS = Hints()


class Fitter:
    def __init__(
        self,
        planning: Planning,
        journal: Journal,
        budget: Budget,
        relieve: Callable[[graph.Freed], object],
    ) -> None:
        """`relieve` frees the activations of earlier calls that still wait for their backward."""
        self.planning, self._journal, self._budget = planning, journal, budget
        self._relieve = relieve
        self.has_budget = budget.limit is not None
        self.waiting: Outcome | None = None
        self.tail, self.leftovers = Tail(), Leftovers()
        self.managing = False  # whether the running forward is anything but the plain one

    def settle(self) -> None:
        """Finishes a call that has so far returned only placeholders."""
        waiting, self.waiting = self.waiting, None
        if waiting:
            waiting.settle()

    def plainly(self, call: Call) -> Any:
        if not self._budget.active:
            return call.original()
        with self._budget.around(call.devices()):
            return call.original()

    def run(self, call: Call, site: Site, hints: Hints = _NO_HINTS) -> tuple[Any, Plan]:
        if site.pressed or hints is not _NO_HINTS:
            self.planning.look_for_room(call, site)
            return self._persist(call, site, hints, functools.partial(self._execute, hints))
        try:
            return self.plainly(call), PLAIN
        except RuntimeError as error:
            if not is_oom(error):
                raise
            self._learn(call, site, hints, PLAIN, error)
            first = error
        return self._persist(call, site, hints, functools.partial(self._execute, hints), first)

    def _persist(
        self,
        call: Call,
        site: Site,
        hints: Hints,
        attempt: Callable[[Call, Site, Plan], _T],
        first: BaseException | None = None,
        plan: Plan | None = None,
    ) -> tuple[_T, Plan]:
        reason = "memory still ran out after every smaller size was tried."
        was_managing, self.managing = self.managing, True
        try:
            for count in range(_MOST_FOR_A_PART + 2 if hints.parent else MOST_ATTEMPTS):
                try:
                    if fault := internals.self_test_of_backward():
                        raise refuse(first, internals.unsupported(fault))
                    plan = plan or self.planning.plan(call, site, hints)
                    result = attempt(call, site, plan)
                    errors.forget(first)
                    return result, plan
                except (CannotSplit, block.StartOver) as signal:
                    if isinstance(signal, CannotSplit):
                        self.planning.rule_out(call, site, plan, str(signal))
                    clear_frames(signal)
                    self._rewind(call, first)
                except RuntimeError as error:
                    if not is_oom(error):
                        raise
                    first = first or error
                    if classify(error) == "ambiguous" and count >= _MOST_DOUBTFUL:
                        break
                    if not self._learn(call, site, hints, plan or PLAIN, error):
                        reason = notices.exhausted(call, plan or PLAIN)
                        break
                    if plan and plan.is_stopgap:
                        errors.tag(error, "whole")
                        raise  # whoever asked for that has other ways
                plan = None
        except BaseException as error:
            if first and error is not first and (why := reason_of(error)):
                raise refuse(first, why) from None
            raise
        finally:
            self.managing = was_managing
        if first and hints.parent:
            raise first
        raise refuse(first, reason) from None

    def _rewind(self, call: Call, error: BaseException | None) -> None:
        obstacle = call.obstacle()
        if internals.collectives_so_far() != call.collectives:
            obstacle = f"the forward of {call.name} has already talked to the other processes."
        if obstacle:
            raise refuse(error, obstacle) from None
        call.anatomy.changes_inputs |= bool(call.changed_inputs())
        call.rewind()

    def _learn(
        self, call: Call, site: Site, hints: Hints, plan: Plan, error: BaseException
    ) -> bool:
        self._journal.oom(error, "forward", call.name)
        freed = graph.Freed()
        memory.release(error, call.since, freed)
        self._rewind(call, error)
        if self.found_room(error):
            return True
        eased = not hints.parent and self._relieve(freed)
        shortage = self.shortage(error, freed, call)
        if hints.parent:
            hints.parent.parts_room = shortage.room
        if plan.is_stopgap:
            return True
        if plan.early and site.early is not None:
            site.early = True  # it was never taken, rather than left unused
        if (
            hints.parent
            and plan.layout
            and plan.layout.cost.outputs * plan.work > (shortage.room or 1e30)
        ):
            return False
        joining = plan.layout and errors.has_tag(error, "outputs")
        if joining and plan.layout and site.outputs_crowd(plan.layout.cost, plan.work, 0.2):
            progress, site.spill = site.may_spill and not site.spill, True
            if progress or (shortage.room or 0) < (shortage.requested or 0):
                return progress
        return self.planning.tighten(call, site, plan, shortage, blame=not eased) or bool(eased)

    def found_room(self, error: BaseException) -> bool:
        """Whether an earlier cell's leftovers were in the way, so that the OOM teaches nothing."""
        return self.leftovers.free() >= (errors.Figures.of(error).requested or 1)

    def shortage(self, error: BaseException, freed: graph.Freed, call: Call) -> Shortage:
        self.leftovers.free()
        shortage = memory.measure(error, freed, call.shares())
        if self._budget.counts(call.devices()) and "--max-memory" in str(error):
            return shortage._replace(room=self._budget.room(), exact=True)
        return shortage

    def _execute(self, hints: Hints, call: Call, site: Site, plan: Plan) -> Any:
        if plan is PLAIN:
            self.managing = False
            return self.plainly(call)
        if not plan.cuts or not plan.layout:
            with call.settings.applied(), self.surroundings(call, plan, hints.parent or site):
                result = call.original()
            notices.ran_whole(self._journal, call, plan, part=bool(hints.parent))
            return result
        finished = functools.partial(notices.ran_split, self._journal, part=bool(hints.parent))
        job = Split(call, site, plan, self)
        outcome = Outcome(job, self._resume, finished)
        crowded = plan.spill or site.outputs_crowd(plan.layout.cost, plan.work, 0.25)
        wanted = hints.defer if hints.defer is not None else site.defer or crowded
        if hints.parent or plan.layout.terms or plan.layout.state or not wanted:
            if hints is _NO_HINTS and call.settings.grad and not self._budget.counts(job.devices):
                self.tail.follow(job)
            return outcome.now()
        result = outcome.later()
        self.waiting = outcome
        return result

    def _resume(self, job: Split, finish: Callable[[Split], _T], adopt: Callable[[Any], _T]) -> _T:
        """Goes on with a call that returned placeholders."""
        call, head = job.call, [job]
        self.waiting = None

        def attempt(call: Call, site: Site, plan: Plan) -> _T:
            if not plan.cuts:
                return adopt(self._execute(_NO_HINTS, call, site, plan))
            return finish(head.pop() if head else Split(call, site, plan, self))

        with engagement.engaged(), call.bound_to(job.inputs):
            present = Snapshot(call.module, call.anatomy)
            with (
                Undo(lambda: present.restore(buffers=False)),
                call.settings.applied(),
                job.resumed(),
            ):
                return self._persist(call, job.site, Hints(lean=True), attempt, None, job.plan)[0]

    def replan(self, job: Split, error: BaseException) -> Plan | None:
        """For an OOM in the replay of a split call."""
        self._journal.oom(error, "backward", job.name)
        errors.tag(error, "replay")
        freed = graph.Freed()
        memory.release(error, None, freed)
        if self.tail.let_go(for_good=True):  # of a later call, which waits for another backward
            return job.plan
        shortage = self.shortage(error, freed, job.call)
        plan, site = job.plan._replace(early=False), job.site
        tightened = site.tighten(plan, shortage, in_backward=True)
        if not job.is_exact:  # other cuts would not be the forward that the user saw
            return None if plan.thrift == "offload" else plan._replace(thrift="offload")
        job.setbacks += 1
        if job.is_part and (job.setbacks > _MOST_FOR_A_PART or not tightened):
            return None  # it is the rest of the model that leaves no room
        if not tightened:
            refuse(error, notices.exhausted(job.call, plan))
            return None
        counted = self._budget.counts(job.devices)
        job.plan = site.split(job.layout, job.cuts[0].rows, plan.work, True, counted)
        notices.announce(self._journal, job)
        return job.plan

    @contextmanager
    def surroundings(self, call: Call, plan: Plan, parent: Site | None = None) -> Iterator[None]:
        with ExitStack() as stack:
            if self._budget.active:
                stack.enter_context(self._budget.around(call.devices()))
            stack.enter_context(recompute.without_reentry())
            if plan.thrift != "none":
                stack.enter_context(call.uncompiled())
            if plan.thrift.endswith("offload"):
                stack.enter_context(host.Offload())
            if plan.thrift == "recompute":
                stack.enter_context(recompute.blocks(call.module, plan.kept))
            elif parent and plan.thrift.startswith("parts"):
                stack.enter_context(self._parts(call.module, parent))
            yield

    def _parts(self, root: nn.Module, parent: Site) -> Replaced:
        """Within it, the root's forward runs whole, and the modules that it calls are fitted."""
        if isinstance(root, nn.DataParallel) and len(root.device_ids) > 1:
            replicas = functools.partial(self._replicas, root, parent)
            return Replaced([(vars(root), "parallel_apply", replicas)])
        size = recompute.block_size(root)
        runner = functools.partial(self._part, parent, size, None)
        return recompute.overriding(root, size, recompute.worth_splitting, runner)

    def _replicas(
        self, root: nn.Module, parent: Site, replicas: list[nn.Module], inputs: Any, kwargs: Any
    ) -> list[Any]:
        """One after another on this thread, since threads would not see the engine's hooks."""
        results = []
        for index, (replica, args) in enumerate(zip(replicas, inputs, strict=True)):
            args = tuple(args) if isinstance(args, list | tuple) else (args,)
            named = kwargs[index] if kwargs else {}
            with torch.cuda.device_of(next(tree.tensors_in((args, named)), None)):
                results.append(self._part(parent, 0, (root, index), replica, replica, args, named))
        return results

    def _part(
        self,
        parent: Site,
        size: float,
        role: tuple[nn.Module, Hashable] | None,
        module: nn.Module,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        call = Call(module, anatomy_of(module), "part", forward, args, kwargs)
        call.remember(call.anatomy.is_new(module))
        site = self.planning.site(call, role, parent.level)
        finding = self.planning.finding(call, site, parent)
        if finding.layout:
            result = self.run(call, site, Hints(lean=True, parent=parent))[0]
            call.bind([])
            return result
        if recompute.is_block(module, size + 2):
            return block.recomputed(module, forward, args, kwargs)
        if role:
            with recompute.blocks(module):
                return forward(*args, **kwargs)
        with recompute.unwrapped(module, forward), self._parts(module, parent):
            return module.forward(*args, **kwargs)
