"""Runs one model call by its plan, and by the next plan after each failure.

    plan = Plain while the model has never run out of memory, and otherwise the planner's
    loop:
        run the call by the plan, and return its result
        on an OOM:          free the attempt, rewind the call, tell the planner
        on CannotSplit:     rewind the call, tell the planner
        plan = the planner's next one; if there is none, raise the first OOM with the reason

Nothing leaves the loop half done: before each new try, the model, the generators and the arguments
are as they were at the call. Where that cannot be had, the call is given up.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch import nn

from jupyter_gpu.fitting import checkpointing, planning
from jupyter_gpu.fitting.capture import Call, Snapshot, anatomy_of
from jupyter_gpu.fitting.checkpointing import StartOver
from jupyter_gpu.fitting.microbatch import Context, Outcome, Split
from jupyter_gpu.fitting.planning import (
    PLAIN,
    Hints,
    MicroBatch,
    Plain,
    Plan,
    Site,
    Submodules,
    Use,
    is_stopgap,
)
from jupyter_gpu.fitting.recording import Activations
from jupyter_gpu.fitting.utils import errors, graph, internals, pytree
from jupyter_gpu.fitting.utils.errors import CannotSplit, is_oom, mark_unrecoverable, reason_of
from jupyter_gpu.fitting.utils.interception import interception_disabled
from jupyter_gpu.oom import classify, clear_frames
from jupyter_gpu.patching import Replaced, Undo

_T = TypeVar("_T")
MOST_ATTEMPTS = 20
_MOST_FOR_A_SUBMODULE = 3  # more seldom help, as the cause lies outside it
_MOST_DOUBTFUL = 3  # for errors that may have nothing to do with memory
_NO_HINTS = Hints()


class Runner:
    """Has the one retry loop for a call, whether it is outermost, a submodule, or being redone."""

    def __init__(self, context: Context, activations: Activations) -> None:
        self.context, self._activations = context, activations
        self._planner, self._journal = context.planner, context.journal
        self.waiting: Outcome | None = None  # a call that has so far returned only placeholders
        self.managing = False  # whether the running forward is anything but the plain one

    def settle(self) -> None:
        """Finishes the call that is waiting."""
        waiting, self.waiting = self.waiting, None
        if waiting:
            waiting.settle()

    def plainly(self, call: Call) -> Any:
        if not self.context.budget.active:
            return call.original()
        with self.context.budget.around(call.devices()):
            return call.original()

    def run(self, call: Call, site: Site, hints: Hints = _NO_HINTS) -> tuple[Any, Plan]:
        plan = None
        if site.pressed or hints is not _NO_HINTS:
            self._planner.look_for_room(call, site)
        else:
            plan = PLAIN
        return self._retry(call, site, hints, functools.partial(self._execute, hints), plan)

    def _retry(
        self,
        call: Call,
        site: Site,
        hints: Hints,
        attempt: Callable[[Call, Site, Plan], _T],
        plan: Plan | None,
    ) -> tuple[_T, Plan]:
        first: BaseException | None = None
        reason = "memory still ran out after every smaller size was tried."
        most = _MOST_FOR_A_SUBMODULE if hints.parent else MOST_ATTEMPTS
        was_managing = self.managing
        try:
            for count in range(-(plan is PLAIN), most):  # the plain run is no retry
                self.managing = True
                try:
                    if plan is None:
                        if fault := internals.self_test_of_backward():
                            raise mark_unrecoverable(first, internals.unsupported(fault))
                        plan = self._planner.plan(call, site, hints)
                    result = attempt(call, site, plan)
                    errors.forget(first)
                    return result, plan
                except (CannotSplit, StartOver) as signal:
                    if isinstance(signal, CannotSplit):
                        self._planner.rule_out(call, site, plan, signal.why)
                    clear_frames(signal)
                    self._rewind(call, first)
                except RuntimeError as error:
                    if not is_oom(error):
                        raise
                    first, plan = first or error, plan or PLAIN
                    if classify(error) == "ambiguous" and count >= _MOST_DOUBTFUL:
                        break
                    if not self._ran_out(call, site, hints, plan, error):
                        reason = planning.exhausted(call, plan)
                        break
                    if is_stopgap(plan):
                        errors.tag(error, "whole")
                        raise  # whoever asked for that has other ways
                plan = None
        except BaseException as error:
            if first and error is not first and (why := reason_of(error)):
                raise mark_unrecoverable(first, why) from None
            raise
        finally:
            self.managing = was_managing
        if first and hints.parent:
            raise first
        raise mark_unrecoverable(first, reason) from None

    def _rewind(self, call: Call, error: BaseException | None) -> None:
        obstacle = call.obstacle()
        if internals.collectives_so_far() != call.collectives:
            obstacle = f"the forward of {call.name} has already talked to the other processes."
        if obstacle:
            raise mark_unrecoverable(error, obstacle) from None
        call.anatomy.changes_inputs |= bool(call.changed_inputs())
        call.rewind()

    def _ran_out(
        self, call: Call, site: Site, hints: Hints, plan: Plan, error: BaseException
    ) -> bool:
        """Frees what can be freed. Returns whether another try may do better."""
        self._journal.oom(error, "forward", call.name)
        freed = graph.Freed()
        planning.release(error, call.since, freed)
        self._rewind(call, error)
        if self._planner.leftovers_were_in_the_way(error):
            return True
        eased = not hints.parent and bool(self._activations.free_waiting(freed))
        shortage = self._planner.shortage(error, freed, call)
        in_joining = errors.has_tag(error, "outputs")
        return self._planner.forward_failed(call, site, hints, plan, shortage, in_joining, eased)

    def _execute(self, hints: Hints, call: Call, site: Site, plan: Plan) -> Any:
        if isinstance(plan, Plain):
            self.managing = False
            return self.plainly(call)
        if isinstance(plan, MicroBatch):
            return self._split(call, site, hints, plan)
        with call.settings.applied(), self.context.surroundings(call, plan), ExitStack() as stack:
            if isinstance(plan, Submodules):
                stack.enter_context(self._submodules(call.module, hints.parent or site))
            result = call.original()
        planning.ran_whole(self._journal, call, plan, hints.role)
        return result

    def _split(self, call: Call, site: Site, hints: Hints, plan: MicroBatch) -> Any:
        job = Split(call, site, plan, self.context)
        outcome, defer = Outcome(job, self._resume), hints.defer
        if defer is None:
            crowd = site.memory.outputs_crowd(plan.spec.cost, plan.work, 0.25)
            defer = site.one_pass.defer is Use.ON or plan.offload_outputs or crowd
        if defer and not (hints.parent or plan.spec.terms or plan.spec.state):
            result = outcome.later()
            self.waiting = outcome
            return result
        counted = self.context.budget.counts(call.devices())
        if hints is _NO_HINTS and call.settings.grad and not counted:
            self.context.last_chunk.follow(job, site, plan)
        return outcome.now()

    def _resume(self, job: Split, finish: Callable[[Split], _T], adopt: Callable[[Any], _T]) -> _T:
        """Takes a call that returned placeholders back into the loop, once they are used."""
        call, head = job.call, [job]
        self.waiting = None

        def attempt(call: Call, site: Site, plan: Plan) -> _T:
            if not isinstance(plan, MicroBatch):
                return adopt(self._execute(_NO_HINTS, call, site, plan))
            return finish(head.pop() if head else Split(call, site, plan, self.context))

        with interception_disabled(), call.bound_to(job.inputs):
            present = Snapshot(call.module, call.anatomy)
            with (
                Undo(lambda: present.restore(buffers=False)),
                call.settings.applied(),
                job.resumed(),
            ):
                return self._retry(call, job.site, Hints(lean=True), attempt, job.plan)[0]

    def _submodules(self, root: nn.Module, parent: Site) -> Replaced:
        """Within it, the root's forward runs whole, and the modules that it calls get plans."""
        if isinstance(root, nn.DataParallel) and len(root.device_ids) > 1:
            replicas = functools.partial(self._replicas, root, parent)
            return Replaced([(vars(root), "parallel_apply", replicas)])
        size = checkpointing.block_size(root)
        run = functools.partial(self._submodule, parent, size, None)
        return checkpointing.overriding(root, size, checkpointing.worth_splitting, run)

    def _replicas(
        self, root: nn.Module, parent: Site, replicas: list[nn.Module], inputs: Any, kwargs: Any
    ) -> list[Any]:
        """One after another on this thread, since threads would not see the engine's hooks."""
        results = []
        for index, (replica, args) in enumerate(zip(replicas, inputs, strict=True)):
            args = tuple(args) if isinstance(args, list | tuple) else (args,)
            named = kwargs[index] if kwargs else {}
            with torch.cuda.device_of(next(pytree.tensors_in((args, named)), None)):
                results.append(
                    self._submodule(parent, 0, (root, index), replica, replica, args, named)
                )
        return results

    def _submodule(
        self,
        parent: Site,
        size: float,
        stand_in: tuple[nn.Module, Hashable] | None,
        module: nn.Module,
        forward: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """Split if it can be, checkpointed if it is small enough, and otherwise looked into."""
        call = Call(module, anatomy_of(module), "submodule", forward, args, kwargs)
        call.remember(call.anatomy.is_new(module))
        site = self._planner.site(call, stand_in, parent.stage)
        if self._planner.finding(call, site, parent).spec:
            result = self.run(call, site, Hints(lean=True, parent=parent))[0]
            call.bind([])
            return result
        if checkpointing.is_block(module, size + 2):
            return self.context.checkpoints.run(module, forward, args, kwargs)
        if stand_in:
            with self.context.checkpoints.on_blocks(module):
                return forward(*args, **kwargs)
        with checkpointing.unwrapped(module, forward), self._submodules(module, parent):
            return module.forward(*args, **kwargs)
