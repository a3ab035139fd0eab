"""Runs one model call by its plan, and by the next plan after each failure.

    plan = Plain while the model has never run out of memory, and otherwise the planner's
    loop:
        run the call by the plan, and return its result
        on an OOM:       free the attempt and rewind the call
                         if the pager was off, turn it on and keep the plan; else tell the planner
        on CannotSplit or Outdated:  rewind the call, tell the planner
        plan = the planner's next one; if there is none, raise the first OOM with the reason

Nothing leaves the loop half done: before each new try, the model, the generators and the arguments
are as they were at the call. Where that cannot be had, the call is given up.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeVar

import torch
from torch import nn

from jupyter_gpu.fitting import batching, capture, planning
from jupyter_gpu.fitting.capture import Call, PythonState
from jupyter_gpu.fitting.checkpointing import StartOver
from jupyter_gpu.fitting.guard import Guard
from jupyter_gpu.fitting.microbatch import Context, Outcome, Split
from jupyter_gpu.fitting.planning import (
    PLAIN,
    Checkpoint,
    Hints,
    MicroBatch,
    Paged,
    Plain,
    Plan,
    Site,
    Tiled,
    Use,
    is_over_budget,
)
from jupyter_gpu.fitting.recording import Activations
from jupyter_gpu.fitting.utils import errors, graph, internals, modes, placeholder, pytree
from jupyter_gpu.fitting.utils.errors import CannotSplit, is_oom, mark_unrecoverable, reason_of
from jupyter_gpu.fitting.utils.interception import interception_disabled
from jupyter_gpu.fitting.verify import Outdated
from jupyter_gpu.oom import classify, clear_frames
from jupyter_gpu.patching import Undo

_T = TypeVar("_T")
MOST_ATTEMPTS = 20
_MOST_DOUBTFUL = 3  # for errors that may have nothing to do with memory
_NO_HINTS, _REAL = Hints(), Hints(defer=False, real=True)


class Runner:
    """Has the one retry loop for a call, whether it is new or being redone."""

    def __init__(self, context: Context, activations: Activations, guard: Guard) -> None:
        self.context, self._activations, self.guard = context, activations, guard
        self._planner, self._journal = context.planner, context.journal
        self.waiting: Outcome | None = None  # a call that has so far returned only placeholders
        self.most_freed = 0  # bytes, by taking back a forward that ran out of memory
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

    def run(
        self, call: Call, site: Site, hints: Hints = _NO_HINTS, plan: Plan | None = None
    ) -> tuple[Any, Plan]:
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
        was_managing = self.managing
        try:
            for count in range(-(plan is PLAIN), MOST_ATTEMPTS):  # the plain run is no retry
                self.managing = True
                try:
                    if plan is None:
                        plan = self._planner.plan(call, site, hints)
                    result = attempt(call, site, plan)
                    errors.forget(first)
                    return result, plan
                except (CannotSplit, Outdated, StartOver) as signal:
                    self._learn(call, site, plan, signal)
                    self._rewind(call, first)
                except RuntimeError as error:
                    if not is_oom(error):
                        raise
                    first = first or error
                    if classify(error) == "ambiguous" and count >= _MOST_DOUBTFUL:
                        break
                    freed = self._take_back(call, site, error)
                    if self._planner.leftovers_were_in_the_way(error) or self._pages(call, error):
                        continue
                    if not self._ran_out(call, site, plan or PLAIN, error, freed):
                        reason = planning.exhausted(call, plan or PLAIN, error)
                        break
                plan = None
        except BaseException as error:
            if first and error is not first and (why := reason_of(error)):
                raise mark_unrecoverable(first, why) from None
            raise
        finally:
            self.managing = was_managing
        raise mark_unrecoverable(first, reason) from None

    def _learn(self, call: Call, site: Site, plan: Plan | None, signal: Exception) -> None:
        if isinstance(signal, Outdated) and isinstance(plan, MicroBatch):
            site.proofs.outdated(call, plan.spec, signal.answers)
        if isinstance(signal, CannotSplit):
            self._planner.rule_out(call, site, plan, signal.why)
        clear_frames(signal)

    def _rewind(self, call: Call, error: BaseException | None) -> None:
        obstacle = call.obstacle()
        if internals.collectives_so_far() != call.collectives:
            obstacle = f"the forward of {call.name} has already talked to the other processes."
        if obstacle:
            raise mark_unrecoverable(error, obstacle) from None
        call.anatomy.changes_inputs |= bool(call.changed_inputs())
        call.rewind()

    def _take_back(self, call: Call, site: Site, error: BaseException) -> graph.Freed:
        self._journal.oom(error, "forward", call.name)
        freed = graph.Freed()
        planning.release(error, call.since, freed)
        self.most_freed = max(self.most_freed, freed.total())
        if call.attempted and (effect := site.proofs.observation.effect):
            why = f"{call.name} cannot be run again, since {effect}"
            raise mark_unrecoverable(error, planning.with_advice(why, error)) from None
        self._rewind(call, error)
        return freed

    def _pages(self, call: Call, error: BaseException) -> bool:
        return not is_over_budget(error) and self.guard.take_over(error)

    def _ran_out(
        self, call: Call, site: Site, plan: Plan, error: BaseException, freed: graph.Freed
    ) -> bool:
        """Frees what can be freed. Returns whether another try may do better."""
        eased = bool(self._activations.free_waiting(freed))
        shortage = self._planner.shortage(error, freed, call)
        in_joining = errors.has_tag(error, "outputs")
        return self._planner.forward_failed(call, site, plan, shortage, in_joining, eased)

    def _execute(self, hints: Hints, call: Call, site: Site, plan: Plan) -> Any:
        if isinstance(plan, MicroBatch):
            return self._split(call, site, hints, plan)
        if isinstance(plan, Plain | Paged | Tiled):
            self.managing = False
            if isinstance(plan, Paged):
                self.guard.arm(call.settings.grad, 1)
            tiles = self.context.checkpoints.tiling_attention(call.tile_budget)
            with tiles if isinstance(plan, Tiled) else nullcontext():
                result = self.guard.observed(
                    call, site, functools.partial(self._whole, call, site, hints)
                )
        else:
            if isinstance(plan, Checkpoint) and plan.trial:  # it keeps all, and takes more
                self.guard.arm(steps=1)
            split_part = functools.partial(self._split_part, call.name)
            with call.settings.applied(), self.context.surroundings(call, plan, split_part):
                if isinstance(plan, Checkpoint) and plan.by_call:
                    verdict = site.recomputation.verdict if plan.trial else None
                    call.attempted = True
                    result = self.context.checkpoints.run(
                        call.module, call.function, call.args, call.kwargs, verdict
                    )
                else:
                    result = self._whole(call, site, hints, call.original)
        if not isinstance(plan, Plain):
            planning.ran_whole(self._journal, call, plan)
        return result

    def _whole(
        self, call: Call, site: Site, hints: Hints, run: Callable[[], Any] | None = None
    ) -> Any:
        """Once any model is short of memory, no model's large logits take room."""
        run = run or functools.partial(self.plainly, call)
        if hints.real or not self._planner.budget_tiles(call):
            return run()
        least = 0 if site.pressed else call.tile_budget / 4
        with batching.deferring_head(call.weights, call.tile_budget, least), modes.uncompiled():
            return run()

    def _split_part(
        self, model: str, module: nn.Module, forward: Any, args: Any, kwargs: Any
    ) -> list[Any]:
        """Its result, or nothing if it is not to be split."""
        if not torch.is_grad_enabled() or capture.inside_checkpoint():
            return []
        call = Call(
            module,
            capture.anatomy_of(module),
            "forward",
            forward,
            *placeholder.materialize((args, kwargs)),
        )
        if not call.tensors or (call.tree and call.tree.has_cache):
            return []
        call.part_of, site = model, self._planner.site(call)
        call.remember(call.anatomy.is_new(module))
        while plan := self._planner.plan_part(call, site):
            try:
                return [self._split(call, site, _REAL, plan)]
            except (CannotSplit, Outdated) as signal:
                self._learn(call, site, plan, signal)
                self._rewind(call, None)
        return []

    def _job(self, call: Call, site: Site, plan: MicroBatch) -> Split:
        self._planner.prover.check(call, site, plan)
        return Split(call, site, plan, self.context)

    def _split(self, call: Call, site: Site, hints: Hints, plan: MicroBatch) -> Any:
        self.guard.before_split(call, site, plan)
        job = self._job(call, site, plan)
        outcome, defer = Outcome(job, self._resume), hints.defer
        if defer is None:
            crowd = site.memory.outputs_crowd(plan.spec.cost, plan.work, 0.25)
            defer = site.one_pass.defer is Use.ON or plan.offload_outputs or crowd
        if defer and not (site.has_inner_loss(plan.spec) or plan.spec.state):
            result = outcome.later()
            self.waiting = outcome
            return result
        counted = self.context.budget.counts(call.devices())
        if hints is _NO_HINTS and call.settings.grad and not counted:
            self.context.last_chunk.follow(job, site, plan)
        result = outcome.now()
        if hints.real and plan.spec.has_head:
            placeholder.materialize(pytree.Tree(result).leaves)
        return result

    def _resume(self, job: Split, finish: Callable[[Split], _T], adopt: Callable[[Any], _T]) -> _T:
        """Takes a call that returned placeholders back into the loop, once they are used."""
        call, head = job.call, [job]  # any second try starts from the first micro-batch again
        self.waiting = None

        def attempt(call: Call, site: Site, plan: Plan) -> _T:
            if not isinstance(plan, MicroBatch):
                return adopt(self._execute(_NO_HINTS, call, site, plan))
            return finish(head.pop() if head else self._job(call, site, plan))

        with interception_disabled(), call.bound_to(job.inputs):
            present = PythonState(call.module, call.anatomy)
            with Undo(present.restore), call.settings.applied(), job.resumed():
                return self._retry(call, job.site, Hints(lean=True), attempt, job.plan)[0]
