"""Turns paging on and off, and knows the optimizers, whose state it treats apart."""

from __future__ import annotations

import functools
import gc
import types
import weakref
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from jupyter_gpu.fitting.operators import without_data
from jupyter_gpu.fitting.paging.doors import Doors
from jupyter_gpu.fitting.paging.ending import (
    bring_back,
    fetch_all,
    move_state_to_host,
    state_fits,
)
from jupyter_gpu.fitting.paging.mode import Above, PagingMode
from jupyter_gpu.fitting.paging.optimizers import one_weight_at_a_time, state_of, weights_of
from jupyter_gpu.fitting.paging.store import Tier
from jupyter_gpu.fitting.paging.threads import Threads
from jupyter_gpu.fitting.utils import graph, heap, host, internals, pytree
from jupyter_gpu.fitting.utils.interrupts import held_back
from jupyter_gpu.patching import Replaced, Undo

_running: list[Pager] = []  # for the optimizers whose state is on the host
# Weights on a card whose gradients an earlier cell had to leave on the host.
_gradients_on_host: Any = WeakIdKeyDictionary()


class Pager:
    """One for each run of a cell. It may be started and stopped any number of times."""

    def __init__(self) -> None:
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
    def has_pages_away(self) -> bool:
        if self.mode:
            with self.mode.lock:
                self.mode.store.sweep()
        return bool(self.mode and self.mode.store.away)

    @property
    def was_short(self) -> bool:
        """Whether the plain cell would have lacked memory too, since `fetch_idle`."""
        return bool(self.mode and self.mode.was_short)

    def abandon(self) -> None:
        """Takes everything off, and fetches nothing."""
        if self.mode:
            internals.remove_dispatch_mode(self.mode)
            self._close(self.mode)

    def start(self) -> None:
        if self.mode is None:
            mode = self.mode = PagingMode(self._ran_out)
            self._doors, self._has_adopted = Doors(mode), False
            self._restore_torch_function = internals.torch_function_restorer()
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

    def put_under(self, above: Above) -> None:
        """Until it stops."""
        assert self.mode and self._doors
        self.mode.above = above
        self._doors.open_numbers()

    def _ran_out(self, error: BaseException) -> bool:
        self.has_run_out = True
        has_freed = self.on_oom(error)
        if self._doors and not self._has_adopted:
            self._has_adopted = True
            self._doors.open_constructors()
            self.reach_running_threads()
            self._adopt()
        return has_freed

    def reach_running_threads(self) -> None:
        """Before any storage is without its data."""
        if self._threads:
            self._threads.reach_running()

    def _adopt(self) -> None:
        """Makes pages of what the step had before the mode came on."""
        assert self.mode
        objects = gc.get_objects()
        tensors = [x for x in heap.arrays(objects) if type(x) is Tensor or host.is_weight(x)]
        self._optimizers.update(heap.optimizers(objects))
        if any(issubclass(type(x), torch.cuda.CUDAGraph) for x in objects):
            self.mode.forbid_older()  # it may have anything's address
        del objects
        with self.mode.lock:
            for optimizer in self._optimizers:
                self._mark(optimizer, Tier.IDLE_STATE)
                for weight in weights_of(optimizer):
                    self.mode.page_of(weight)
                    if weight.is_leaf and weight.grad is not None:
                        self.mode.page_of(weight.grad, Tier.MADE)
            nodes = graph.walk(tensor.grad_fn for tensor in tensors)
            for node in sorted(nodes, key=internals.sequence_number):
                for tensor in internals.peek_saved(node):
                    older = host.is_weight(tensor) or tensor.grad_fn is None
                    self.mode.page_of(tensor, Tier.OLDER if older else Tier.MADE)
            for tensor in tensors:
                self.mode.page_of(tensor)

    def _mark(self, optimizer: Optimizer, tier: Tier) -> None:
        assert self.mode
        for tensor in state_of(optimizer):
            if (page := self.mode.page_of(tensor, tier)) and page.tier is not Tier.FIXED:
                self.mode.store.place(page, tier)

    def note_step(self, optimizer: Optimizer, begins: bool) -> None:
        """Before and after `optimizer.step()`."""
        if self.mode and self.has_run_out and "state" in vars(optimizer):
            self._optimizers.add(optimizer)
            with internals.no_modes(), self.mode.lock:
                self._mark(optimizer, Tier.DUE_STATE if begins else Tier.IDLE_STATE)
                if not begins and self.mode.headroom.give_up():  # the kernels have been loaded
                    self.mode.room.look_again()

    def note_call(self) -> None:
        """Before a model call, when no kernel is using an address that was taken earlier."""
        if self.mode and self._doors:
            self._doors.unpin()
            with self.mode.lock:
                self.mode.store.sweep()
                self.mode.room.look_again()

    def fetch_idle(self) -> None:
        """Between two steps. If the last one left room for all that is away, that comes back.

        A tensor that no step uses, such as an earlier cell's, would otherwise keep the pager on.
        """
        if mode := self.mode:
            was_short, mode.was_short = mode.was_short, False
            if self.has_pages_away and mode.room.limits and not was_short:
                with internals.no_modes(), mode.lock:
                    fetch_all(mode, mode.store.away.values())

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
            away = [page for page in store.pages.values() if page.tier in tiers]
            return min(
                (sum(p.size for p in away if p.device == d) - room.shortfall(d) for d in known),
                default=None,
            )

    def standing_by(self) -> Replaced:
        """Within it, an operator that does not fit raises its OOM, and nothing leaves for it."""
        return Replaced([(vars(self.mode), "evicts", False)] if self.mode else [])

    def step_aside(self) -> Callable[[], None]:
        """Takes the mode off this thread, while nothing is away. Returns what puts it back."""
        mode = self.mode
        assert mode
        internals.remove_dispatch_mode(mode)

        def put_back() -> None:
            if self.mode is mode and not internals.has_dispatch_mode(mode):
                internals.insert_dispatch_mode(mode)

        return put_back

    def start_counting(self) -> int:
        """Returns the bytes that have been made under the mode, to hand to `most_since`."""
        if self.mode is None:
            return 0
        store = self.mode.store
        self.mode.recent_peak = max((store.held[d] - store.older[d] for d in store.held), default=0)
        return self.mode.recent_peak

    def most_since(self, start: int) -> int:
        """The most that has been alive at once beyond that, here or away. 0 while it is off."""
        return max(0, self.mode.recent_peak - start) if self.mode else 0

    def take_shortfall(self) -> int:
        """The most that has been lacking, since this was last asked."""
        if self.mode is None:
            return 0
        shortfall, self.mode.shortfall = self.mode.shortfall, 0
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
        while self.mode:
            try:
                with held_back() if self.mode.store.away else nullcontext():
                    self._stop(self.mode)
            except KeyboardInterrupt as error:
                interrupt = error
        if interrupt:
            raise interrupt

    def _stop(self, mode: PagingMode) -> None:
        internals.remove_dispatch_mode(mode)
        self._restore_torch_function()
        try:
            with internals.no_modes(), mode.lock:
                mode.headroom.give_up()
                mode.store.sweep()
                try:
                    self._leave_state_on_host(mode)
                finally:
                    stranded = bring_back(mode)
                    self.stranded += stranded
                    mode.store.buffers.close()
                if stranded:
                    self._note_stranded_gradients()
                if mode.store.sent:
                    host.trim()
        except Exception:
            self._close(mode)
            raise
        self._close(mode)

    def _leave_state_on_host(self, mode: PagingMode) -> None:
        if not mode.store.away:
            return
        self._optimizers.update(heap.optimizers())  # one that has only been loaded has not stepped
        for optimizer in self._optimizers:
            self._mark(optimizer, Tier.IDLE_STATE)
            if not state_fits(mode, optimizer):
                moved = move_state_to_host(mode.store, optimizer)
                self.state_on_host += sum(tensor.nbytes for tensor, _ in moved)
                _step_from_host(optimizer, moved)

    def _note_stranded_gradients(self) -> None:
        """The next pager takes them back, and an optimizer's step brings one along."""
        for weight in heap.arrays():
            if weight.is_cuda and weight.is_leaf and weight.grad is not None and weight.grad.is_cpu:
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
        self._sent = self.sent
        self._doors = self._threads = self.mode = None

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
            pager.start()
            # `load_state_dict` may have replaced it since.
            pager.take_state(self, [(t, devices.pop(t)) for t in state_of(self) if t in devices])
            if getattr(vars(self).get("step"), "__func__", None) is paged_step:
                vars(self).pop("step") if own is None else vars(self).update(step=own)
            with Undo(one_weight_at_a_time(self)):
                return step(*args, **kwargs)

    vars(optimizer)["step"] = types.MethodType(paged_step, optimizer)
