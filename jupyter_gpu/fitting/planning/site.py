"""One model in one use, and the micro-batches that follow from what is known about it."""

from __future__ import annotations

import functools
import math
import weakref
from dataclasses import dataclass, field, replace
from typing import Any

from torch.utils.weak import WeakIdKeyDictionary

from jupyter_gpu.fitting.batching import Template, chunks_of, even_chunks
from jupyter_gpu.fitting.capture import Call
from jupyter_gpu.fitting.planning.memory import Shortage
from jupyter_gpu.fitting.planning.memory_model import MemoryModel, tile_budget
from jupyter_gpu.fitting.planning.one_pass import OnePass, Use
from jupyter_gpu.fitting.planning.plans import (
    Checkpoint,
    MicroBatch,
    Paged,
    Plan,
    Role,
    Strategy,
    Tiled,
    Whole,
)
from jupyter_gpu.fitting.planning.proofs import Proofs
from jupyter_gpu.fitting.planning.recomputation import Recomputation
from jupyter_gpu.fitting.planning.trial import Trial
from jupyter_gpu.fitting.utils.errors import Reason
from jupyter_gpu.fitting.utils.logs import log
from jupyter_gpu.fitting.verify import Proof

_WITHIN_A_SPLIT = Strategy.NONE, Strategy.CHECKPOINT, Strategy.OFFLOAD
_LEAST_FOR_BATCHNORM = 8  # with fewer, its statistics are too noisy to learn from
_GUARDED_CALLS = 2
_MUCH = 0.3  # of the room
_MOST_LOSS_RETRIES = 2


@dataclass(eq=False)
class Site:
    """A model in training or in evaluation, entered through one method.

    Code outside this package reads it, and tells it what happened through its methods.
    """

    asked: int | None = None  # --micro-batch
    memory: MemoryModel = field(default_factory=MemoryModel)
    stage: int = 0  # how far it has got among the strategies
    least: int = 1  # samples in a micro-batch
    offloads_outputs: bool = False
    one_pass: OnePass = field(default_factory=OnePass)
    proofs: Proofs = field(default_factory=Proofs)
    recomputation: Recomputation = field(default_factory=Recomputation)
    too_big_in_tiles: float = math.inf  # the least work that did not fit with its logits in tiles
    trial: Trial = field(default_factory=Trial)
    gave_up: bool = False
    needs_values: bool = False  # shapes alone did not do for its proof, so rehearsals are paged
    _may_keep_last: bool = True
    _loss_bytes: float | None = None  # per unit of work, between the last forward and its backward
    _loss_retries: int = 0  # in this step
    _backwards: int = 0
    _guarded: int = 0  # calls
    _largest: int = 0  # the most work of any call
    _whole_calls: int = 0
    _observed_at: int = -1  # the step
    _model: tuple[weakref.ref[Any], list[Any]] | None = None  # with its build
    _proven: Any = field(default_factory=WeakIdKeyDictionary)  # by the model: they may hold weights

    @property
    def pressed(self) -> bool:
        """Whether its calls need a plan."""
        return self.memory.too_big < math.inf or self.asked is not None

    def meet(self, call: Call, exact: bool, earlier: Site | None) -> None:
        """At its first call. An earlier run's proofs serve only for that very model and code."""
        self._model = weakref.ref(call.module), [exact, *call.build()]
        build, findings = earlier._proven.pop(call.module, (None, {})) if earlier else (None, {})
        if build == self._model[1]:
            self.proofs.inherit(findings)

    def lessons(self, with_proofs: bool = False) -> Site:
        """What is worth knowing at the start of another run of the cell."""
        site = Site(self.asked, replace(self.memory), self.stage, self.least, self.offloads_outputs)
        site.recomputation, site.too_big_in_tiles = (
            self.recomputation.lessons(),
            self.too_big_in_tiles,
        )
        site.trial.has_failed = self.trial.has_failed
        site.proofs.observation.inherit(self.proofs.observation)
        if with_proofs and self._model and (model := self._model[0]()) is not None:
            site._proven[model] = self._model[1], self.proofs.lasting()
        return site

    def succeeded(self) -> None:
        self.memory.succeeded()
        self._loss_retries = 0

    def steps_to_guard(self, work: int) -> int:
        """Counts a call. More than 0 if nothing shows yet that it will fit."""
        self._guarded += 1
        is_larger, self._largest = work > self._largest, max(work, self._largest)
        return max(_GUARDED_CALLS + 1 - self._guarded, is_larger)

    def guard_again(self) -> None:
        """For its next call."""
        self._guarded = min(self._guarded, _GUARDED_CALLS - 1)

    def is_due_an_observation(self, step: int) -> bool:
        """Counts a call on the whole batch. The first, second, fourth and so on are traced."""
        self._whole_calls += 1
        if due := self._whole_calls.bit_count() == 1:
            self._observed_at = step
        return due

    def conclude_observation(self, step: int, trained: bool) -> None:
        """Until its backward, the graph keeps what the observed call has made."""
        if step > self._observed_at or not trained:
            self.proofs.observation.conclude()

    def split_was_paged(self, plan: MicroBatch, shortfall: int) -> None:
        if len(plan.chunks) < plan.batch_size // self.least_for(plan.spec):
            self.memory.lacked(plan.work * plan.size / plan.batch_size, shortfall)
            self.memory.did_not_fit_plainly(plan.work)
        elif not plan.last:
            self.stage += 1

    def whole_was_paged(self, plan: Plan, work: int, shortfall: int, calls: int) -> None:
        """`calls` is the number of its own that wait for the same backward."""
        if isinstance(plan, Whole):
            self.too_big_in_tiles = min(self.too_big_in_tiles, work)
        has_tried = isinstance(plan, Checkpoint) and not plan.trial
        is_much = isinstance(plan, Whole) and shortfall > _MUCH * (self.memory.room or 0)
        self.recomputation.lacked(has_tried or is_much, calls)

    def has_inner_loss(self, spec: Proof) -> bool:
        return bool(spec.terms) and self.one_pass.uses_terms

    def count_backward(self) -> int:
        self._backwards += 1
        return self._backwards

    def offload_outputs(self) -> bool:
        """From now on. Returns whether that is new."""
        was, self.offloads_outputs = self.offloads_outputs, True
        return not was

    def may_retry_loss(self) -> bool:
        self._loss_retries += 1
        return self._loss_retries <= _MOST_LOSS_RETRIES

    def grow(self, room: int) -> None:
        if factor := self.memory.grow(room):
            log.debug("The room has grown %.2f times, to %d bytes", factor, room)
            self.too_big_in_tiles *= factor
            self.stage, self.offloads_outputs = max(0, self.stage - int(math.log2(factor))), False

    def split(
        self, spec: Proof, count: int, work: int, role: Role, trained: bool, counted: bool
    ) -> MicroBatch:
        """The fewest micro-batches of `count` samples that should fit."""
        self.memory.calibrate(spec.cost, counted)
        size = functools.partial(self._largest_size, spec, count, work, trained, counted)
        offload = role is Role.MODEL and not counted
        offload = offload and all(isinstance(maker, Template) for maker in spec.makers)
        crowd = self.memory.outputs_crowd(spec.cost, work, 0.5)
        if offload and not (self.offloads_outputs or crowd):  # only if it saves micro-batches
            kept, offloaded = (math.ceil(count / size(False, each)) for each in (False, True))
            offload = kept > max(offloaded + 1, 1.25 * offloaded)
        early = self.one_pass.early is Use.ON and trained and spec.linear
        if self.has_inner_loss(spec):
            early = early and spec.main_term is not None
        else:
            early = early and (self.one_pass.defer is Use.ON or offload)
        early = early and size(True, offload) >= size(False, offload) / 2
        fitting, least = size(early, offload), self.least_for(spec)
        if self.asked is not None and self.asked <= fitting:
            chunks = chunks_of(count, self.asked, least)
        else:
            chunks = even_chunks(count, fitting, least)
        strategies = _WITHIN_A_SPLIT[: 2 + counted if trained else 1]
        smallest = len(chunks) == count // least
        stage = min(self.stage, len(strategies) - 1) if smallest else 0
        last = smallest and stage == len(strategies) - 1
        return MicroBatch(spec, chunks, work, role, strategies[stage], early, offload, last)

    def least_for(self, spec: Proof) -> int:
        batchnorm = max(2, min(self.asked or _LEAST_FOR_BATCHNORM, _LEAST_FOR_BATCHNORM))
        return max(self.least, batchnorm if spec.batchnorm else 1)

    def _largest_size(
        self,
        spec: Proof,
        count: int,
        work: int,
        trained: bool,
        counted: bool,
        early: bool,
        offload: bool,
    ) -> int:
        cost, width, model, defer = spec.cost, work / count, self.memory, self.one_pass.defer
        if counted:
            fit = model.usable(counted) / max(cost.saved * width, 1)
        else:
            inner = self.has_inner_loss(spec)
            fused = inner or defer is Use.ON or (offload and defer is not Use.NEVER)
            joined = 0 if offload else cost.outputs
            if trained and not fused:
                # The loss's gradient: counted where a replay could not change its micro-batches.
                joined += cost.main_output * (offload + (spec.random or spec.batchnorm))
            room = model.usable(counted) + (0 if early else model.old_gradients)
            room -= spec.has_head * tile_budget(model.room)
            loss = 2 * cost.main_output if fused and not inner else 0
            each = (cost.peak + model.workspace + loss) * width
            fit = (room - cost.fixed - joined * work) / each
        return max(1, int(min(fit, model.ceiling / width, count)))

    def tighten(self, plan: MicroBatch | Whole, shortage: Shortage, in_backward: bool) -> bool:
        """Learns from a plan that ran out of memory. Returns whether the next will need less."""
        if isinstance(plan, Whole) and plan.why.reason is Reason.ON_TRIAL:
            self.trial.cannot_page()
            return True
        if isinstance(plan, Whole):
            if shortage.exact or not in_backward:
                self.memory.found_room(shortage.room or self.memory.room)
            self.too_big_in_tiles = min(self.too_big_in_tiles, plan.work)
            if isinstance(plan, Checkpoint) and plan.trial:
                self.recomputation.has_passed = True  # there is no room for a trial
            elif isinstance(plan, Checkpoint):
                self.stage += self.recomputation.is_thorough
                self.recomputation.is_thorough = True
            elif isinstance(plan, Paged):
                self.stage += not plan.last
            return isinstance(plan, Tiled) or not plan.last
        if len(plan.chunks) < plan.batch_size // self.least_for(plan.spec):
            self.memory.failed(plan.work * plan.size / plan.batch_size, shortage, in_backward)
            self.memory.did_not_fit_plainly(plan.work)
        elif plan.early:
            self.one_pass.forbid_early()
        elif not plan.last:
            self.stage += 1
        else:
            return False
        return True

    def keeps_last_chunk(self, plan: MicroBatch) -> bool:
        """Whether the loss should fit beside the activations of the last micro-batch.

        That is known only from the step before, so asking uses the measurement up.
        """
        loss_bytes, self._loss_bytes = self._loss_bytes, None
        usual = plan.strategy is Strategy.NONE and not (plan.early or plan.offload_outputs)
        if loss_bytes is None or not (usual and len(plan.chunks) > 1 and self._may_keep_last):
            return False
        cost, model = plan.spec.cost, self.memory
        first, last = (plan.work * plan.chunks[i].size / plan.batch_size for i in (0, -1))
        room = model.need(cost, first, False)  # which the replay takes in any case
        if model.room is not None:
            room = model.usable(False) - (cost.outputs + cost.main_output) * plan.work
        return cost.saved * last + loss_bytes * plan.work <= room

    def measured_loss(self, bytes_per_work: float) -> None:
        self._loss_bytes = bytes_per_work

    def last_chunk_was_in_the_way(self) -> None:
        self._may_keep_last = False
