"""Has the pager on whenever an OOM is likely, and tells the planner what was lacking.

The pager costs every operator some microseconds, so it cannot stay on. It is on:

- from the start of the cell, and for each new model, until two steps have fitted, unless a proof
  shows that they take less than half of what is free;
- for a step whose input is larger than any before;
- when a card's free memory has fallen to near what a step takes;
- for a forward with side effects, which could not be rewound;
- for a call with a cache, hooks, cuDNN's dropout or a kernel outside PyTorch, unless its cards are
  more than half empty;
- until two steps have gone by in which nothing had to go to the host.

Nearly every first OOM is thus met inside an operator, and that step ends by paging. Any other is
a surprise, which turns the pager on for a second try.

Compiled code reads memory behind the pager's back. Until memory has run out the pager makes way
for it, since it must give the plain cell's result. From then on it runs eagerly while the pager is.
"""

from __future__ import annotations

import functools
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.optim import Optimizer

from jupyter_gpu.fitting.capture import Call
from jupyter_gpu.fitting.microbatch import Context
from jupyter_gpu.fitting.paging import one_weight_at_a_time, step_will_run_out
from jupyter_gpu.fitting.planning import MicroBatch, Plain, Site, Tiled
from jupyter_gpu.fitting.recording import ModelCall, Tape
from jupyter_gpu.fitting.utils import cards, internals
from jupyter_gpu.fitting.utils.errors import HALF_A_STEP, operator_in
from jupyter_gpu.fitting.utils.interrupts import Hold
from jupyter_gpu.fitting.utils.logs import log
from jupyter_gpu.fitting.verify import Observation
from jupyter_gpu.patching import Patch, Replaced

_STEPS = 2
_MOST_CALLS = 1000  # that wait for those steps, where a loop has no backward
_NEAR = 1.5  # times a step's peak
_BESIDE = 4  # times the gradients and the outputs: for an optimizer's state and for the loss
_FALLEN = 0.02  # of the free memory
_MODEST = {torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.RMSprop}


class Guard:
    """The session tells it of each call, backward and optimizer step."""

    def __init__(self, context: Context, tape: Tape, enabled: bool) -> None:
        self._pager, self._planner, self._journal = context.pager, context.planner, context.journal
        self._tape, self._enabled = tape, enabled
        self._pager.graphs = tape.tensors
        self._until_step = self._calls_left = self._patience = 0
        self._needed = self._sent_by_step = self._peak = 0
        self._looked_at = -1
        self._free: dict[torch.device, int] = {}  # at the start of the last step under the pager
        self._compiles = self._one_at_a_time = False
        self._compiler: Patch | None = None
        self._in_step = ExitStack()
        self._interrupts = Hold(internals.in_optimizer_step)
        self._observing: Observation | None = None

    def open(self) -> None:
        self.arm(training=False)

    def close(self) -> None:
        self._in_step.close()
        try:
            self._pager.stop()
        finally:
            if self._compiler:
                self._compiler.take_back()
            self._compiler = None
            if self._interrupts.was_broken:
                self._interrupts.was_broken = False
                self._journal.say(f"A second interrupt did not wait. {HALF_A_STEP}")
            self._interrupts.release()

    def abandon(self) -> None:
        """In a forked process, which must not touch the card."""
        self._pager.abandon()

    def arm(self, training: bool = True, steps: int = _STEPS) -> None:
        if not self._enabled or (self._compiles and not self._pager.has_run_out):
            return
        if training:
            self._until_step = max(self._until_step, self._journal.steps + steps)
            self._patience = _MOST_CALLS
        self._calls_left = max(self._calls_left, steps - 1)
        self._pager.start()
        self.watch_compiler()

    def take_over(self, error: BaseException) -> bool:
        """After an OOM: turns the pager on, or has it make room. False if that is no use."""
        if (mode := self._pager.mode) and mode.is_on:
            return not operator_in(error) and mode.make_room(error)
        if not self._enabled:
            return False
        log.debug("The OOM came as a surprise, so the pager comes on")
        self._pager.has_run_out = True
        if internals.in_optimizer_step(sys._getframe()):
            self._interrupts.start()
        self.arm()
        return True

    def capture(self) -> None:
        """A CUDA graph or a trace must record the plain cell's kernels."""
        if not self._pager.has_pages_away:
            self._pager.make_way()

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Within it, an OOM is raised, and operators run at full speed unless pages are away."""
        pager = self._pager
        if pauses := pager.is_on and not pager.has_pages_away:
            pager.stop()
        try:
            with pager.standing_by():
                yield
        finally:
            if pauses:
                pager.start()

    def disable(self) -> None:
        """For a model whose library resizes storages itself."""
        self._enabled = False
        self._pager.stop()

    def before_call(self, call: Call, site: Site | None) -> None:
        """Without a site, the call is one that cannot be rewound."""
        pager, steps = self._pager, self._journal.steps
        training, devices = call.settings.grad and call.module.training, call.devices()
        self.review(())
        if pager.has_run_out:
            self._planner.is_crowded = any(entry.paged for entry in self._tape.waiting())
        pager.note_call()
        if steps != self._looked_at:
            pager.fetch_idle()
        self._calls_left, self._patience = self._calls_left - 1, self._patience - 1
        if pager.needed != self._needed or pager.has_pages_away:
            self._needed = pager.needed
            self.arm(training, _STEPS + (not training))
        elif site and (unknown := site.steps_to_guard(call.work())):
            self.arm(training, unknown)
        elif self._cannot_be_rewound(call, site):
            self.arm(training, 1)
        elif (
            pager.mode
            and self._calls_left < 0
            and (steps >= self._until_step or self._patience < 0)
        ):
            self._peak = pager.mode.peak
            pager.stop()
        if steps != self._looked_at or not training:
            self._looked_at = steps
            self._look_at(devices, training)

    def _cannot_be_rewound(self, call: Call, site: Site | None) -> bool:
        """Whether a surprise would be the end of the call, and is worth guarding against."""
        observation = site.proofs.observation if site else None
        if observation and observation.effect and not observation.only_takes_addresses:
            return True
        is_unsure = not observation or observation.effect or call.has_cudnn_dropout()
        return bool(is_unsure) and not self._are_half_empty(call.devices())

    def before_split(self, call: Call, site: Site, plan: MicroBatch) -> None:
        """The proof has told what the step takes, so an OOM may be unlikely after all."""
        pager, devices, cost = self._pager, call.devices(), plan.spec.cost
        if pager.has_run_out or not (pager.is_on and devices) or self._tape.waiting():
            return
        need = site.memory.need(cost, plan.work * plan.size / plan.batch_size, False)
        need += _BESIDE * (cost.fixed + cost.outputs * plan.work)
        if all(card.type == "cuda" and 2 * need < cards.unallocated(card) for card in devices):
            self._peak = max(self._peak, int(need))
            pager.stop()

    def unwatched_call(self) -> None:
        """A module with the user's hooks, which would notice a second try."""
        if not self._are_half_empty([cards.current()]):
            self.arm(torch.is_grad_enabled(), _STEPS)

    def _are_half_empty(self, devices: Iterable[torch.device]) -> bool:
        found = [cards.limit_and_counters(device) for device in devices if device.type == "cuda"]
        return bool(found) and all(
            2 * c["reserved_bytes"]["all"]["peak"] < most for most, c in found
        )

    def _look_at(self, devices: set[torch.device], training: bool) -> None:
        for card in (device for device in devices if device.type == "cuda"):
            free = cards.unallocated(card)
            has_fallen = free < (1 - _FALLEN) * self._free.setdefault(card, free)
            if has_fallen and free < _NEAR * self._peak:
                self.arm(training)
            if self._pager.mode:
                self._free[card] = free

    def observed(self, call: Call, site: Site, run: Any) -> Any:
        """Runs a whole call, under a trace if it is one of the first, or paged and due for one."""
        observation = site.proofs.observation
        if not (self._pager.is_on and site.is_due_an_observation(self._journal.steps)):
            return run()
        with Replaced([(vars(self), "_observing", observation)]):
            return observation.run(call, run)

    def review(self, calls: Iterable[ModelCall]) -> None:
        """Blames what the pager has lacked on these calls, and those that wait for a backward."""
        if not (shortfall := self._pager.take_shortfall()):
            return
        entries = {id(entry): entry for entry in (*calls, *self._tape.waiting())}.values()
        whole = [entry for entry in entries if not entry.is_split]
        counts = Counter(entry.site for entry in whole)
        for entry in whole:
            self._planner.was_paged(
                entry.site, entry.plan, entry.work, shortfall, counts[entry.site], len(entries) == 1
            )
            if isinstance(entry.plan, Plain | Tiled) and not entry.paged:
                self._journal.ran(entry.name, entry.trained, "offload")
            if entry.trained and not entry.released:
                entry.site.trial.was_paged(entry.call)
            entry.paged = True
        for entry in entries:
            if entry.is_split:
                entry.site.last_chunk_was_in_the_way()

    def backward_ended(self, calls: list[ModelCall]) -> None:
        """Their graph has been freed, and the tape still has their arguments."""
        self.review(calls)
        for entry in calls:
            site, call = entry.site, entry.call
            leaves = site.trial.arguments_of(call)
            if leaves is None and entry.paged and site.trial.needs_a_rehearsal:
                leaves = entry.arguments() if site.proofs.observation.is_clean() else None
            if leaves is not None and call.obstacle():
                site.trial.rehearsed(call, frozenset())
            elif leaves is not None:
                with call.bound_to(leaves):
                    self._planner.try_again(call, site)

    def step_ended(self, training: bool) -> None:
        """After a backward, or a call that has none."""
        sent, self._sent_by_step = self._pager.sent - self._sent_by_step, self._pager.sent
        self._journal.paged(sent, training)

    def before_optimizer(self, optimizer: Optimizer) -> None:
        self.review(())
        self._in_step.close()
        if self._pager.is_on:
            self._interrupts.start()
        self._pager.note_step(optimizer, begins=True)
        if self._one_at_a_time or (self._pager.is_on and step_will_run_out(optimizer)):
            self._in_step.callback(one_weight_at_a_time(optimizer))

    def may_run_out(self, optimizer: Optimizer) -> bool:
        """A step of torch's own takes a few times its weights. Watching it takes as long as it."""
        if self._pager.has_run_out or type(optimizer) not in _MODEST:
            return True
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        need = 2 * _BESIDE * sum(weight.numel() * weight.itemsize for weight in weights)
        devices = {weight.device for weight in weights}
        return not all(card.type == "cuda" and need < cards.unallocated(card) for card in devices)

    def after_optimizer(self, optimizer: Optimizer) -> None:
        self._in_step.close()
        self._pager.note_step(optimizer, begins=False)
        lacked = bool(self._pager.take_shortfall())
        self._one_at_a_time |= lacked
        self._planner.state_is_paged = lacked and self._pager.has_pages_away
        self._interrupts.release()

    def watch_compiler(self) -> None:
        if self._compiler is None and (entry := internals.compiler_entry()):
            real = getattr(*entry)
            self._compiler = Patch(*entry, functools.partial(self._enter_compiled, real))
            self._compiler.apply()

    def _enter_compiled(self, real: Any, callback: Any) -> Any:
        callback = real(callback)
        if callback is None or not self._pager.is_on:
            return callback
        if self._pager.has_run_out:
            return None
        log.debug("The pager makes way for compiled code")
        self._compiles = True
        if self._observing and (trace := self._observing.trace):
            trace.is_on = False
            internals.remove_dispatch_mode(trace)
        self._pager.make_way()
        return callback
