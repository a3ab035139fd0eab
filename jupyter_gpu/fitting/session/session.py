"""Decides, at each model call, whether the step is left alone, watched or recorded.

    WATCHED   operators run for real under the pager, which finishes a step that runs out of memory
    OFF       no mode at all, once `Safety` is sure that the step fits
    RECORDED  for a kind of step that has run out: up to the backward's end, operators are noted

A recorded step that fits after all runs whole, so sizes grow back as memory returns.
"""

from __future__ import annotations

import enum
import math
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from jupyter_gpu.fitting import adapters
from jupyter_gpu.fitting.layers import Draws
from jupyter_gpu.fitting.options import Options
from jupyter_gpu.fitting.paging import (
    USUAL_OPTIMIZERS,
    IdleCards,
    Pager,
    one_weight_at_a_time,
    step_will_run_out,
)
from jupyter_gpu.fitting.planning import Plan, Wishes
from jupyter_gpu.fitting.recording import NativeKernels
from jupyter_gpu.fitting.report import Footprint, Journal, Where, notices
from jupyter_gpu.fitting.session.computing import Computer
from jupyter_gpu.fitting.session.declared import DeclaredCalls
from jupyter_gpu.fitting.steps import Budget, Graphs, Leftovers, Safety, Shortage, Step, models
from jupyter_gpu.fitting.utils import cards, graph, heap, internals, pytree
from jupyter_gpu.fitting.utils.errors import HALF_A_STEP, has_tag
from jupyter_gpu.fitting.utils.interrupts import Hold
from jupyter_gpu.oom import clear_frames
from jupyter_gpu.patching import Replaced

_TEMPORARIES = 2  # times the weights, which is the most that PyTorch's optimizers make in a step


class Phase(enum.Enum):
    OFF = enum.auto()
    WATCHED = enum.auto()
    RECORDED = enum.auto()


class Session:
    """Is handed every outermost model call, backward and optimizer step of one thread."""

    def __init__(
        self,
        journal: Journal,
        budget: Budget,
        options: Options,
        stays_on: bool,
        idle_cards: IdleCards = list,
        only_pages: bool = False,
    ) -> None:
        """With `stays_on`, no step is taken to be safe, since one of the last run's was not."""
        self.only_pages = only_pages  # as for plain cells, in keeper.py
        self.thread = threading.get_ident()
        self.journal = journal
        self.options = options
        self.stays_on = stays_on
        self.pager = Pager(moves_weights=True, idle_cards=idle_cards)
        self.models: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self.pager.called = self.models
        self.pager.on_put_away = journal.put_away
        self.sharded: str | None = None  # the library that shards a model's weights, if one does
        self.graphs = Graphs()
        self.draws = Draws()
        self.declared = DeclaredCalls(self.pager.around_kernel, journal.say)
        self.row_wise: dict[type, tuple[int, ...]] = {}  # the libraries' own, as in `declared.py`
        self.footprint = Footprint(journal, self.models)
        self.leftovers = Leftovers(journal.say)
        self.phase = Phase.OFF
        self.where: Where = "cell"
        self.step: Step | None = None
        self.is_in_a_call = False
        self.before_recording: Callable[[], None] = lambda: None
        self._last_step: Step | None = None
        self._budget = budget
        self._safety = Safety()
        self._shortage = Shortage(self.pager)
        self._native_kernels = NativeKernels()
        self._computer: Computer | None = None  # unless the phase is OFF
        self._weights: list[Tensor] = []  # that the running backward gives a gradient
        self._in_optimizer = ExitStack()
        self._with_the_mode = ExitStack()  # closing it puts the mode back, after an update without
        self._interrupts = Hold(internals.in_optimizer_step)

    # The phase

    def open(self) -> None:
        self.pager.on_oom = self._ran_out
        self._enter(Phase.WATCHED)

    @property
    def keeps_out(self) -> bool:
        """Where the cell is run again instead, or a library resizes storages itself."""
        return bool(self.options.batch_size or self.sharded) and not self.pager.has_weights_away

    def _enter(self, phase: Phase) -> None:
        """The one writer of `phase`."""
        self._with_the_mode.close()
        self.phase = phase = Phase.OFF if self.keeps_out else phase
        if phase is Phase.OFF:
            self.pager.stop()
            self._computer = None
            return
        if self._computer is None:
            self.pager.start()
            assert self.pager.mode
            self._computer = Computer(
                self.pager.mode, self._native_kernels, self._wishes, self._ran, self._gradients
            )
            self._computer.recorder.when_too_large = self._record_the_rest
            self._computer.recorder.reductions.before_release = self._compute_gradients
            self.pager.put_under(self._computer.recorder)
        recorder = self._computer.recorder
        recorder.is_recording = phase is Phase.RECORDED
        is_in_a_real_step = self.step is not None and not (
            self.step.is_recorded or self.is_recording or self.only_pages
        )
        if recorder.history.is_on != is_in_a_real_step:
            recorder.history.start_over(is_on=is_in_a_real_step)
        if self.step and phase is Phase.RECORDED:
            self.step.is_recorded = True
            self._computer.has_a_graph = self.step.training
            self.pager.reach_running_threads()
            self.before_recording()

    @property
    def is_off(self) -> bool:
        return self.phase is Phase.OFF

    @property
    def is_recording(self) -> bool:
        return self.phase is Phase.RECORDED

    @property
    def holds_data_back(self) -> bool:
        """Whether any tensor is pending or away, and so needs the mode."""
        return self._has_pending or self.pager.has_pages_away

    @property
    def _has_pending(self) -> bool:
        return bool(self._computer and self._computer.recorder.storages.pending)

    @property
    def may_compile(self) -> bool:
        """Compiled code cannot be recorded, so it runs eagerly once memory is short."""
        is_short = self._shortage or self.stays_on or self.is_recording
        return self.keeps_out or not (is_short or self.holds_data_back)

    def may_differ(self) -> bool:
        """Whether one model's notice may soon be followed by another's, of other dropout masks."""
        are_several = len(self.models) > 1 and not self.options.exact
        return are_several and any(map(models.drops_out_in_a_kernel, self.models))

    def has_rnns_with_dropout(self) -> bool:
        modules = (module for model in self.models for module in model.modules())
        return any(isinstance(module, nn.RNNBase) and module.dropout for module in modules)

    def _phase_for(self, step: Step, calls_first_model: bool) -> Phase:
        if cards.is_capturing() and not self.holds_data_back:
            return Phase.OFF  # a CUDA graph must get the plain cell's kernels
        # The call that runs out goes on for real. That shows whether it has native kernels.
        is_short = calls_first_model and self._shortage.is_worth_recording(step)
        if not self.only_pages and (step.is_recorded or is_short or self._is_asked_to_split(step)):
            return Phase.WATCHED if self._native_kernels.were_seen else Phase.RECORDED
        is_safe = self._safety.step_will_fit and not (self._shortage or self.stays_on)
        return Phase.OFF if is_safe and not self.holds_data_back else Phase.WATCHED

    def _is_asked_to_split(self, step: Step) -> bool:
        most, module = self.options.micro_batch, step.module() if step.module else None
        if not (most and step.batch and module is not None):
            return False
        return step.batch > most or (step.lengths[-1] > most and models.is_time_major(module))

    def _ran_out(self, error: BaseException) -> bool:
        """Returns whether an earlier cell's failed step was in the way, and is gone now."""
        self.journal.oom(error, self.where, self.step.model if self.step else None)
        if self.leftovers.free():
            return True
        self._safety.ran_out(cards.current())
        if self.step and not has_tag(error, "ours"):
            self.step.has_run_out = True
            self._shortage.lacked(self.step)
        return False

    def _record_the_rest(self) -> None:
        """Of a step that runs for real, and that paging cannot finish."""
        if self._computer and self.step and not (self._native_kernels.were_seen or self.only_pages):
            self._shortage.lacked(self.step)
            self._computer.recorder.drop_activations()
            self._enter(Phase.RECORDED)

    def _over_the_budget(self, error: BaseException) -> None:
        """Where no allocator enforces it, and what autograd saves is counted instead."""
        if self.keeps_out:
            raise error
        if not self.is_recording:
            self._ran_out(error)
            self._enter(Phase.WATCHED)
            self._record_the_rest()

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Within it no step is watched, an OOM is raised, and operators run at full speed."""
        self._end_step()
        was = self.phase
        try:
            self._enter(Phase.WATCHED if self.holds_data_back else Phase.OFF)
            self.pager.note_call(None)
            with self.pager.standing_by(), Replaced([(vars(self), "is_in_a_call", True)]):
                yield
        finally:
            self._enter(was)

    # A step

    def before_call(
        self, module: nn.Module | None, args: Any = (), kwargs: Any = None
    ) -> AbstractContextManager[Any]:
        """For an outermost call of a model, or of compiled code. Returns what goes around it."""
        arguments = {**dict(enumerate(args)), **(kwargs or {})}
        by_argument = {name: list(pytree.tensors_in(x)) for name, x in arguments.items()}
        if not any(by_argument.values()):
            by_argument = {None: list(pytree.tensors_behind((args, kwargs)))}
        inputs = [tensor for tensors in by_argument.values() for tensor in tensors]
        training, card = torch.is_grad_enabled(), cards.current()
        if self.step and self.step.ends_before(module):
            self._end_step()
        calls_first_model = self.step is None or self.step.began_with(module)
        if module is not None and module not in self.models:
            self.meet(module)
        if self.step is None:
            self.step = Step.starting_with(module, inputs, training, self.pager.sent)
            self._safety.step_begins(card)
        self.step.training |= training
        self.step.autocast |= internals.any_autocast()
        self.where = "forward"
        if module is None:
            self._safety.has_varied = True  # its inputs are not known
        else:
            self.step.called.add(module)
            self._safety.note_call(module, by_argument)

        self._enter(self._phase_for(self.step, calls_first_model))
        self.step.began_for_real |= not self.is_recording
        self.pager.note_call(module)
        if calls_first_model:
            self.step.made_before = self.pager.start_counting()
        is_counted = self._budget.counts({card}) and not self.is_recording
        return self._budget.counting(self._over_the_budget) if is_counted else nullcontext()

    def meet(self, module: nn.Module) -> None:
        self._budget.cap({cards.current(), *(weight.device for weight in module.parameters())})
        if library := models.sharded_by(module):
            self.compute_everything()
            self.sharded = library
        self.row_wise.update(adapters.row_wise_in(module))
        self.models.add(module)
        self.pager.note_model(module)

    def before_loading(self) -> None:
        """As a model gets a parameter, or is moved. That may take any amount of memory."""
        if not self.is_in_a_call:
            if self.is_off and torch.cuda.is_initialized() and not cards.is_capturing():
                self._enter(Phase.WATCHED)
            self.pager.note_loading()

    def after_call(self, module: nn.Module, result: Any) -> None:
        self.where = "loss" if self.step else "cell"
        self.draws.note()
        if self.step and self.phase is not Phase.OFF:
            mark = self.graphs.mark(result, self.journal.steps, module.training)
            self.step.graph = self.step.graph or mark

    def before_backward(self, roots: Any) -> None:
        self.where = "backward"
        if self.is_in_a_call:
            self.draws.note()
        is_all_recorded = bool(self.step and not self.step.began_for_real)
        self.footprint.before_backward(roots, is_all_recorded, self._budget.used)
        if self._has_pending and self._last_step and not self.step:
            # A second backward through the same graph.
            self.step = replace(self._last_step, plans=[], sent_before=self.pager.sent)
        if self.step and self.step.is_recorded and not self._native_kernels.were_seen:
            self._enter(Phase.RECORDED)
        if self.phase is not Phase.OFF:
            self._weights = graph.leaves_of(pytree.tensors_in(roots)) if self._has_pending else []

    def before_graph_of_gradients(self) -> None:
        """As for a gradient penalty, which only some steps may have."""
        self._safety.note_graph_of_gradients()
        if self.step and self.is_off:
            self._enter(self._phase_for(self.step, calls_first_model=False))

    def after_backward(self) -> None:
        step = self.step
        self._end_step()
        self.journal.steps += 1
        if step and self.is_in_a_call:  # a training step that is itself a module's forward
            self.step = replace(step, plans=[], sent_before=self.pager.sent)
            self._enter(self._phase_for(self.step, calls_first_model=True))

    def _compute_gradients(self) -> None:
        if self._computer and self._has_pending:
            try:
                self._computer.end_step()
            except Exception:
                self._clear_gradients(self._computer.is_lost)
                raise

    def _trained(self) -> list[Tensor]:
        """The weights that have a gradient."""
        weights = [weight for model in self.models for weight in model.parameters()]
        return [x for x in (*weights, *self._weights) if x.is_leaf and x.grad is not None]

    def _gradients(self) -> list[Tensor]:
        return [weight.grad for weight in self._trained() if weight.grad is not None]

    def _clear_gradients(self, has_no_data: Callable[[Tensor], bool]) -> None:
        for weight in self._trained():
            if weight.grad is not None and has_no_data(weight.grad):
                weight.grad = None

    def _end_step(self) -> None:
        if self.is_recording:
            self._enter(Phase.WATCHED)
        self._compute_gradients()
        step, self._weights = self.step, []
        self.step, self.where = None, "cell"
        self._safety.step_ended(self.pager.mode.books.peak if self.pager.mode else 0)
        if step is None or self._computer is None:
            return
        self._last_step, sent = step, self.pager.sent - step.sent_before
        self._safety.has_varied |= self._computer.recorder.has_varying_shapes
        self._enter(Phase.WATCHED)
        # A step that only just fits the plain cell is paged a little, and so stays bit-identical.
        self._shortage.step_ended(step, sent if step.is_recorded or self.pager.was_short else 0)
        self.footprint.step_ended(step, self.pager.most_since(step.made_before))
        self.tell_of_streaming(
            f"{'step' if step.training else 'call'} of {step.model}", step.training
        )
        notices.step_ended(self.journal, step, sent, self.options, self.models)
        self.pager.fetch_idle()

    def tell_of_streaming(self, subject: str, training: bool, is_one_step: bool = True) -> None:
        """Of what has been fetched since this was last called."""
        size = self.pager.streamed - self.journal.streamed_bytes
        self.journal.streamed_bytes += size
        if size and self.pager.is_streaming(cards.current()):
            each = size if is_one_step else None
            notices.streamed(
                self.journal, subject, training, each, self.pager.whereabouts, self.models
            )

    def before_optimizer(self, optimizer: Optimizer) -> None:
        self._with_the_mode.close()
        self._in_optimizer.close()
        if self.step:  # its gradients came from `autograd.grad`, or it is an evaluation's
            self._weights = [w for group in optimizer.param_groups for w in group["params"]]
            self._end_step()
        self.where = "optimizer"
        self._safety.note_optimizer(optimizer)
        if not (self._safety.step_will_fit or cards.is_capturing()):
            self._enter(Phase.WATCHED)
        if self.phase is Phase.OFF:
            return
        self._interrupts.start()
        self.pager.take_shortfall()
        self.pager.note_step(optimizer, begins=True)
        if self._shortage.state_is_paged or step_will_run_out(optimizer):
            self._safety.ran_out(cards.current())  # as it would have, with the mode off
            self._in_optimizer.callback(one_weight_at_a_time(optimizer))
        elif self._update_will_fit(optimizer):
            self._with_the_mode.callback(self.pager.step_aside())

    def _update_will_fit(self, optimizer: Optimizer) -> bool:
        """After a recorded step, whose activations have left their room to it."""
        state = vars(optimizer).get("state")
        if not (
            state
            and type(optimizer) in USUAL_OPTIMIZERS
            and self._last_step
            and self._last_step.is_recorded
        ):
            return False
        weights = [weight for group in optimizer.param_groups for weight in group["params"]]
        trained = [weight for weight in weights if weight.grad is not None]
        if self.stays_on or self.holds_data_back or not all(weight in state for weight in trained):
            return False
        need = _TEMPORARIES * sum([weight.numel() * weight.itemsize for weight in trained])
        return bool(trained) and need < self._shortage.room(
            dict.fromkeys({w.device for w in weights}, 1)
        )

    def after_optimizer(self, optimizer: Optimizer) -> None:
        self.where = "cell"
        self.footprint.after_optimizer(optimizer)
        if self.phase is not Phase.OFF:
            self._with_the_mode.close()
            self._in_optimizer.close()
            self.pager.note_step(optimizer, begins=False)
            has_lacked = bool(self.pager.take_shortfall())
            self._shortage.state_is_paged |= has_lacked and self.pager.has_pages_away
        self._interrupts.release()

    # Plans

    def _wishes(self, shares: dict[torch.device, float]) -> Wishes:
        room, step = self._shortage.room(shares), self.step or self._last_step
        if self._budget.counts(set(shares)):
            # It is for activations. A pass also has each gradient, and a chunk's part of that.
            room = min(room, (self._budget.limit or 0) + 2 * models.trained_bytes(self.models))
        several = shares if len(shares) > 1 else {}
        by_card = tuple((card, self._shortage.room({card: 1})) for card in several)
        batch, tokens = (step.batch, math.prod(step.lengths)) if step else (None, None)
        return Wishes(room, batch, self.options.micro_batch, tokens, by_card)

    def _ran(self, plan: Plan, wishes: Wishes) -> None:
        self._shortage.ran(plan, wishes.room)
        if self.step and plan not in self.step.plans:
            self.step.plans.append(plan)

    # The end

    def compute_everything(self) -> None:
        self._end_step()
        if self._computer:
            self._computer.compute(self._computer.pending)

    def close(self, error: BaseException | None = None, has_run_out: bool = False) -> int:
        """Gives every tensor its data. Returns the bytes of those that could not be computed.

        `error` is one that has ended the cell. Safe to repeat, and `open` starts anew.
        """
        lost, late = 0, None
        with ExitStack() as finally_:
            finally_.callback(self._interrupts.release)
            finally_.callback(self._enter, Phase.OFF)
            self._in_optimizer.close()
            if self._interrupts.was_broken:
                self._interrupts.was_broken = False
                self.journal.say(f"A second interrupt did not wait. {HALF_A_STEP}")
            if self.is_recording:
                self._enter(Phase.WATCHED)
            if error and has_run_out:
                self._forget_the_failed_step(error)
            if computer := self._computer:
                lost, late = computer.finish(spare=lambda: self.graphs.drop(computer.is_empty))
                self._clear_gradients(computer.is_lost)
            if (error or late) and self.step and self.step.training:
                self.step = None  # half a step tells nothing of how one is run
            self._end_step()
            self.footprint.weigh()
        if late and not error:
            raise late
        return lost

    def _forget_the_failed_step(self, failure: BaseException) -> None:
        """Its frames and the user's variables hold its graph, and gradients that are unfinished."""
        self.footprint.count(heap.tensors_with_a_graph())
        clear_frames(failure)
        self.graphs.drop()
        if self._computer:
            self._clear_gradients(self._computer.is_empty)
        self.step, self._weights = None, []
