"""Turns paging on and off, and passes on what the session knows of the step."""

from __future__ import annotations

import functools
import types
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from jupyter_gpu import ram
from jupyter_gpu.fitting.operators import without_data
from jupyter_gpu.fitting.paging.adoption import adopt_older, mark_state
from jupyter_gpu.fitting.paging.books import Above
from jupyter_gpu.fitting.paging.doors import Doors
from jupyter_gpu.fitting.paging.ending import (
    bring_back,
    fetch_all,
    has_to_go_on,
    move_state_to_host,
    state_fits,
)
from jupyter_gpu.fitting.paging.mode import PagingMode
from jupyter_gpu.fitting.paging.models import Models
from jupyter_gpu.fitting.paging.optimizers import one_weight_at_a_time, state_of, weights_of
from jupyter_gpu.fitting.paging.places import IdleCards, Places
from jupyter_gpu.fitting.paging.store import WEIGHTS, Tier, Whereabouts
from jupyter_gpu.fitting.paging.threads import Threads
from jupyter_gpu.fitting.utils import cards, graph, heap, internals, pytree
from jupyter_gpu.fitting.utils.interrupts import held_back
from jupyter_gpu.patching import Replaced, Undo

_GIVING_WAY = 0.7  # of the streamed weights that are on the card, to a plan's activations

_running: list[Pager] = []  # for the optimizers whose state is on the host
_lingering: list[Pager] = []  # one at most, which has stopped with weights that have no room
# Weights on a card whose gradients an earlier cell had to leave on the host.
_gradients_on_host: Any = WeakIdKeyDictionary()


def is_on() -> bool:
    """Between cells: whether a pager has had to go on, with or without a keeper."""
    return bool(_running)


class Pager:
    """One for each run of a cell. It may be started and stopped any number of times."""

    def __init__(self, moves_weights: bool = False, idle_cards: IdleCards = list) -> None:
        """One that `moves_weights` may have to go on after `stop`, and the next one takes over."""
        self._moves_weights = moves_weights
        self._idle_cards = idle_cards
        self.called: Iterable[nn.Module] = ()  # the models, by the cell so far
        self._models: Models | None = None
        self._streamed = 0
        self.on_put_away: Callable[[int], None] = lambda _: None  # as a weight first leaves
        self.mode: PagingMode | None = None
        self.has_run_out = False  # in this cell
        self.stranded = self.state_on_host = 0  # bytes that `stop` could not bring back
        self.on_oom: Callable[[BaseException], bool] = lambda _: False  # did it free memory
        self._sent = 0
        self._doors: Doors | None = None
        self._threads: Threads | None = None
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._has_adopted = False

    @property
    def sent(self) -> int:
        """The bytes that have gone to the host so far."""
        return self._sent + (self.mode.store.sent if self.mode else 0)

    @property
    def streamed(self) -> int:
        """The bytes of weights that have been fetched so far."""
        return self._streamed + (self.mode.store.streamed if self.mode else 0)

    @property
    def has_weights_away(self) -> bool:
        mode = self.mode or (_lingering[0].mode if _lingering else None)
        return bool(mode and any(mode.store.weights_gone.values()))

    def is_streaming(self, device: torch.device) -> bool:
        return bool(self.mode and device in self.mode.store.streaming)

    def room_for_weights(self, device: torch.device) -> dict[str, int]:
        """The bytes that each place could still take, by its name."""
        on_the_card = cards.unallocated(device)
        if self.mode is None:
            return {"on the GPU": on_the_card, **Places().room_for_weights(device)}
        with self.mode.lock:
            self.mode.store.sweep()
            on_the_card += self.mode.weights.with_a_place(device)
            return {"on the GPU": on_the_card, **self.mode.store.places.room_for_weights(device)}

    def release_host_memory(self) -> None:
        """What is only kept for reuse, by us or by glibc."""
        if self.mode is None:
            ram.give_back_freed()
            return
        with self.mode.lock:
            self.mode.store.buffers.release_spare()

    def whereabouts(self) -> Whereabouts:
        if self.mode is None:
            return Whereabouts(Counter(), Counter(), Counter())
        with self.mode.lock:
            return self.mode.store.whereabouts()

    @property
    def has_pages_away(self) -> bool:
        if self.mode:
            with self.mode.lock:
                self.mode.store.sweep()
        return bool(self.mode and self.mode.store.away)

    @property
    def was_short(self) -> bool:
        """Whether the plain cell would have lacked memory too, since `fetch_idle`."""
        return bool(self.mode and self.mode.books.was_short)

    def abandon(self) -> None:
        """Takes everything off, and fetches nothing."""
        if self.mode:
            internals.remove_dispatch_mode(self.mode)
            self._close(self.mode)

    def start(self) -> None:
        if self.mode is None or _lingering:
            self._restore_torch_function = internals.torch_function_restorer()
        if _lingering and self._moves_weights:
            self._take_over(_lingering[0])
        elif self.mode is None:
            mode = self.mode = PagingMode(self._ran_out)
            mode.weights.may_move = self._moves_weights
            self._listen_to(mode)
            self._doors, self._has_adopted = Doors(mode), False
            _running.append(self)
            self._doors.open()
            self._threads = Threads(mode)
            self._threads.reach_new()
            internals.insert_dispatch_mode(mode)
            gradients = [(weight.grad, weight.device) for weight in _gradients_on_host]
            _gradients_on_host.clear()
            self._take(
                [(x, card) for x, card in gradients if x is not None and x.is_cpu], Tier.MADE
            )

    def _listen_to(self, mode: PagingMode) -> None:
        mode.retries.on_oom, mode.store.on_put_away = self._ran_out, self.on_put_away
        mode.store.places.find_idle_cards = self._idle_cards
        self._models = Models(mode)

    def _take_over(self, last: Pager) -> None:
        """The mode stays on throughout."""
        mode, doors, threads = last.mode, last._doors, last._threads
        assert mode
        if last is not self:
            last._sent, last._streamed = last.sent, last.streamed
            self._sent -= mode.store.sent
            self._streamed -= mode.store.streamed
            self.mode, self._doors, self._threads = mode, doors, threads
            _running[:] = [self if pager is last else pager for pager in _running]
            last.mode = last._models = last._doors = last._threads = None
        _lingering.clear()
        self._listen_to(mode)
        mode.store.places.look_again()
        self.has_run_out, self._has_adopted = True, False

    def note_weights(self, module: nn.Module, new: Tensor | None = None) -> None:
        """As a module gets a new parameter, or once its own have been moved."""
        if self.mode and self._models and self._doors and torch.cuda.is_initialized():
            self.mode.store.places.files.look_again()
            self._doors.open_writers()
            with internals.no_modes(), self.mode.lock:
                self._models.take(module, None if new is None else [new])

    def put_under(self, above: Above) -> None:
        """Until it stops."""
        assert self.mode and self._doors
        self.mode.books.above = above
        self._doors.open_numbers()

    def _ran_out(self, error: BaseException) -> bool:
        self.has_run_out = True
        has_freed = self.on_oom(error)
        if self.mode and self._models and self._doors and not self._has_adopted:
            self._has_adopted = True
            self._doors.open_constructors()
            self._doors.open_writers()
            self.reach_running_threads()
            with self.mode.lock:
                adopt_older(self.mode.books, self._models, self._optimizers)
                for model in list(self.called):
                    self._models.use(model)
        return has_freed

    def reach_running_threads(self) -> None:
        """Before any storage is without its data."""
        if self._threads:
            self._threads.reach_running()

    def note_step(self, optimizer: Optimizer, begins: bool) -> None:
        """Before and after `optimizer.step()`."""
        if self.mode and self.has_run_out and "state" in vars(optimizer):
            self._optimizers.add(optimizer)
            with internals.no_modes(), self.mode.lock:
                tier = Tier.DUE_STATE if begins else Tier.IDLE_STATE
                mark_state(self.mode.books, optimizer, tier)
                # Its kernel may be one whose writes we miss.
                for weight in weights_of(optimizer) if self.mode.store.streamed else ():
                    if page := self.mode.books.page_of(weight):
                        self.mode.store.forget_backing(page)
                # After a step, all kernels have been loaded.
                if not begins and self.mode.retries.headroom.give_up():
                    self.mode.room.look_again()

    def note_call(self, model: nn.Module | None) -> None:
        """Before a model call, when no kernel is using an address that was taken earlier."""
        if self.mode and self._doors:
            self._doors.unpin()
            self.mode.books.is_in_a_step = True
            with internals.no_modes(), self.mode.lock:
                self.mode.store.sweep()
                self.mode.room.look_again()
        if model is not None:
            self.note_model(model)

    def note_model(self, model: nn.Module) -> None:
        if self.mode and self._models and self.has_run_out:
            with internals.no_modes(), self.mode.lock:
                self._models.use(model)

    def note_loading(self) -> None:
        """A model is being made or moved, so what comes to the card now may be its weights."""
        if self.mode:
            self.mode.books.is_in_a_step = False

    def fetch_idle(self) -> None:
        """Between two steps. If the last one left room for all that is away, that comes back.

        A tensor that no step uses, such as an earlier cell's, would otherwise keep the pager on.
        """
        if mode := self.mode:
            if self._models and self.has_run_out:
                with mode.lock:
                    self._models.step_ended()
            was_short, mode.books.was_short = mode.books.was_short, False
            if self.has_pages_away and mode.room.limits and not was_short:
                with internals.no_modes(), mode.lock:
                    away = mode.store.away.values()
                    fetch_all(mode, [p for p in away if not (p.tier in WEIGHTS or p.was_loaded)])

    def room(
        self, devices: Iterable[torch.device], without_state: bool, without_made: bool = False
    ) -> int | None:
        """What would be free with nothing away, except perhaps optimizer state and activations."""
        if self.mode is None:
            return None
        room, store = self.mode.room, self.mode.store
        with self.mode.lock:
            store.sweep()
            known = [device for device in devices if device in room.limits]
            tiers = [Tier.IDLE_STATE, Tier.DUE_STATE] * without_state + [Tier.MADE] * without_made
            shares = dict.fromkeys(tiers, 1.0)
            # Each micro-batch fetches the weights again, so few large ones are best.
            of_weights = {
                Tier.IDLE_WEIGHT: 1.0,
                Tier.BACKED: _GIVING_WAY,
                Tier.STREAMED: _GIVING_WAY,
            }
            spare = dict.fromkeys(known, 0.0)
            for page in store.pages.values():
                if page.device in spare:
                    as_a_weight = of_weights.get(page.tier, 0) if page.copy is None else 0
                    spare[page.device] += page.size * shares.get(page.tier, as_a_weight)
            return min((int(spare[d]) - room.shortfall(d) for d in known), default=None)

    def standing_by(self) -> Replaced:
        """Within it, an operator that does not fit raises its OOM, once no weight can leave."""
        return Replaced([(vars(self.mode.retries), "evicts", False)] if self.mode else [])

    def step_aside(self) -> Callable[[], None]:
        """Takes the mode off this thread, while nothing is away. Returns what puts it back."""
        mode = self.mode
        assert mode
        with mode.lock:
            for page in list(mode.store.pages.values()) if mode.store.streamed else ():
                mode.store.forget_backing(page)
        internals.remove_dispatch_mode(mode)

        def put_back() -> None:
            if self.mode is mode and not internals.has_dispatch_mode(mode):
                internals.insert_dispatch_mode(mode)

        return put_back

    def start_counting(self) -> int:
        """Returns the bytes that have been made under the mode, to hand to `most_since`."""
        if self.mode is None:
            return 0
        books, store = self.mode.books, self.mode.store
        made = [store.held[device] - store.older[device] for device in store.held]
        books.recent_peak = max(made, default=0)
        return books.recent_peak

    def most_since(self, start: int) -> int:
        """The most that has been alive at once beyond that, here or away. 0 while it is off."""
        return max(0, self.mode.books.recent_peak - start) if self.mode else 0

    def take_shortfall(self) -> int:
        """The most that has been lacking, since this was last asked."""
        if self.mode is None:
            return 0
        shortfall, self.mode.books.shortfall = self.mode.books.shortfall, 0
        return shortfall

    def around_function(self, kind: type, args: Any) -> AbstractContextManager[None]:
        """For the forward of a custom autograd Function."""
        if self._doors is None:
            return nullcontext()
        return self._doors.around_function(kind, pytree.tensors_in(args), is_backward=False)

    def around_kernel(self, args: Any) -> AbstractContextManager[None]:
        """For native code that is handed these."""
        return self._doors.scope(pytree.tensors_in(args)) if self._doors else nullcontext()

    def stop(self) -> None:
        """Safe to repeat. An interrupt has to wait until every tensor has its data."""
        interrupt = None
        while self.mode and self not in _lingering:
            try:
                with held_back() if self.mode.store.away else nullcontext():
                    self._stop(self.mode)
            except KeyboardInterrupt as error:
                interrupt = error
        if interrupt:
            raise interrupt

    def _stop(self, mode: PagingMode) -> None:
        self._restore_torch_function()
        if self._goes_on(mode):
            return
        internals.remove_dispatch_mode(mode)
        try:
            with internals.no_modes(), mode.lock:
                mode.retries.headroom.give_up()
                mode.store.sweep()
                try:
                    self._leave_state_on_host(mode)
                finally:
                    stranded = bring_back(mode)
                    self.stranded += stranded
                    mode.store.ahead.close()
                    mode.store.places.give_back()
                if stranded:
                    self._note_stranded_gradients()
                if mode.store.has_sent:
                    ram.give_back_freed()
        except Exception:
            self._close(mode)
            raise
        self._close(mode)

    def _goes_on(self, mode: PagingMode) -> bool:
        assert self._doors
        self._doors.unpin()
        with internals.no_modes(), mode.lock:
            if not has_to_go_on(mode):
                return False
            mode.retries.headroom.give_up()
            mode.books.above, mode.books.is_in_a_step = None, False
            mode.retries.on_oom, mode.store.on_put_away = lambda _: False, lambda _: None
            _lingering[:] = [self]
        return True

    def _leave_state_on_host(self, mode: PagingMode) -> None:
        if not mode.store.away:
            return
        self._optimizers.update(heap.optimizers())  # one that has only been loaded has not stepped
        for optimizer in self._optimizers:
            mark_state(mode.books, optimizer, Tier.IDLE_STATE)
            if not state_fits(mode, optimizer):
                moved = move_state_to_host(mode.store, optimizer)
                self.state_on_host += sum(tensor.nbytes for tensor, _ in moved)
                _step_from_host(optimizer, moved)

    def _note_stranded_gradients(self) -> None:
        """The next pager takes them back, and an optimizer's step brings one along."""
        for weight in heap.arrays():
            gradient = graph.gradient_of(weight)
            if weight.is_cuda and gradient is not None and gradient.is_cpu:
                _gradients_on_host[weight] = None
        for optimizer in self._optimizers:
            if any(weight in _gradients_on_host for weight in weights_of(optimizer)):
                _step_from_host(optimizer, [])

    def _close(self, mode: PagingMode) -> None:
        mode.is_on = False
        if self._doors:
            self._doors.close()
        if self._threads:
            self._threads.close()
        _running[:] = [pager for pager in _running if pager is not self]
        _lingering[:] = [pager for pager in _lingering if pager is not self]
        self._sent, self._streamed = self.sent, self.streamed
        self._doors = self._threads = self._models = self.mode = None

    def take_state(self, optimizer: Optimizer, moved: list[tuple[Tensor, torch.device]]) -> None:
        self._optimizers.add(optimizer)
        self._take(moved, Tier.DUE_STATE)

    def _take(self, moved: list[tuple[Tensor, torch.device]], tier: Tier) -> None:
        """Makes tensors that are away out of those that `stop` has left on the host."""
        if not moved:
            return
        assert self.mode
        store = self.mode.store
        self.has_run_out = True
        self.reach_running_threads()
        with internals.no_modes(), self.mode.lock:
            for tensor, device in moved:
                made, values = without_data(tensor, device), internals.storage_of(tensor)
                page = store.add(internals.storage_of(made), Tier.FIXED, made=True)
                store.measure(page, values.nbytes())
                store.left(page, values)
                store.place(page, tier)
                tensor.data = made


def _step_from_host(optimizer: Optimizer, moved: list[tuple[Tensor, torch.device]]) -> None:
    """Gives the optimizer a `step` that pages its state, also in a cell without the magic."""
    own, step = vars(optimizer).get("step"), optimizer.step
    devices = WeakIdKeyDictionary(dict(moved))

    @functools.wraps(step)
    def paged_step(self: Optimizer, *args: Any, **kwargs: Any) -> Any:
        outer = _running[-1] if _running else None
        pager = outer or Pager()
        with held_back(), Undo(pager.stop) if outer is None else nullcontext():
            if outer is None:
                pager.start()
            # `load_state_dict` may have replaced it since.
            pager.take_state(self, [(t, devices.pop(t)) for t in state_of(self) if t in devices])
            if getattr(vars(self).get("step"), "__func__", None) is paged_step:
                vars(self).pop("step") if own is None else vars(self).update(step=own)
            with Undo(one_weight_at_a_time(self)):
                return step(*args, **kwargs)

    vars(optimizer)["step"] = types.MethodType(paged_step, optimizer)
