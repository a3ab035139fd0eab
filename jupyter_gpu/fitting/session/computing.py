"""Gives pending values their data: finds the room, has a plan made, and runs it."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from jupyter_gpu import ram
from jupyter_gpu.fitting.execution import FAILED_NODE, Tensors
from jupyter_gpu.fitting.paging import PagingMode, Tier
from jupyter_gpu.fitting.planning import Plan, Wishes, plan
from jupyter_gpu.fitting.programs import Buffer
from jupyter_gpu.fitting.recording import NativeKernels, Node, Recorder, Request, Value
from jupyter_gpu.fitting.utils import cards, errors, heap, host, internals
from jupyter_gpu.fitting.utils.interrupts import held_back
from jupyter_gpu.fitting.utils.logs import log, log_fault
from jupyter_gpu.oom import classify, clear_frames

_MOST_PLANS = 32
_WORTH_PLANNING_AGAIN = 1.25  # times the room that a plan was made for
_ALONG_IN_A_STEP = 0.05  # of the room, for values that are computed along with one that is read
_ALONG_IN_EVALUATION = 0.3  # where no graph keeps any alive, so that all of them are the user's
_ALONG_AT_MOST = 0.25  # of the bytes that a read makes anyway, so that a cheap one stays cheap
_AFTER_AN_OOM = 0.6  # of the peak of the plan that has failed
_PREPARING = 0.25  # of a step's operators. As many may come before it, to prepare its batch
_SMALL = 1 << 10  # bytes


class _Known(NamedTuple):
    plan: Plan
    wishes: Wishes
    given: list[Buffer]
    targets: list[Buffer]
    is_last: bool = False  # whether no other is to be tried after it
    needs_the_pager: bool = False  # although it should fit

    @staticmethod
    def of(request: Request, wishes: Wishes, room: int | None) -> _Known:
        """Planned for that much of the room, or with None left as it was recorded."""
        program, given, targets = request.program()
        chosen = Plan.unchanged(program)
        try:
            chosen = chosen if room is None else plan(program, wishes._replace(room=room))
        except Exception as fault:  # the pager can still finish the step
            log_fault("Planning failed, so the program runs as it was recorded", fault)
        figures = len(program.ops), room, chosen[1:], chosen.program.peak
        log.debug("Planned %d operators for %s bytes: %s, with a peak of %d", *figures)
        return _Known(chosen, wishes, given, targets)

    def suits(self, wishes: Wishes) -> bool:
        """Planning takes longer than a step, so a plan is kept while the room is about the same."""
        peak, then = self.plan.program.peak, self.wishes.room
        saves_memory = self.plan.saves_memory or peak > then
        if saves_memory and wishes.room > _WORTH_PLANNING_AGAIN * then:
            return False
        return peak <= wishes.room or (peak > then and _WORTH_PLANNING_AGAIN * wishes.room > then)


class Computer:
    def __init__(
        self,
        mode: PagingMode,
        native_kernels: NativeKernels,
        wishes: Callable[[dict[torch.device, float]], Wishes],
        ran: Callable[[Plan, Wishes], None],
        gradients: Callable[[], list[Tensor]],
    ) -> None:
        """`ran` is told of each plan that has run. `gradients` gives those of the weights."""
        self.recorder = Recorder(mode, native_kernels, self.read)
        self.has_a_graph = False  # whether autograd may be keeping pending values alive
        self._mode = mode
        self._wishes = wishes
        self._ran = ran
        self._gradients = gradients
        self._last_left = 0  # the newest node that an earlier step has left pending
        self._plans: dict[Hashable, _Known] = {}

    @property
    def pending(self) -> list[Value]:
        """The oldest first."""
        return sorted(self.recorder.storages.pending.copy().values(), key=Value.order)

    def is_empty(self, tensor: Tensor) -> bool:
        """Whether it is pending, and has no older data."""
        return host.is_array(tensor) and self.recorder.is_empty(internals.storage_of(tensor))

    def is_lost(self, tensor: Tensor) -> bool:
        return host.is_array(tensor) and internals.storage_of(tensor) in self.recorder.storages.lost

    def read(self, values: list[Value]) -> None:
        """Computes these, and others that are alive, since one read is seldom the last."""
        if internals.in_backward():
            # These take their memory in any case, and until then they keep their operands alive.
            values = list(dict.fromkeys([*values, *self._pending_gradients()]))
        nodes = Request(values).nodes
        if self._last_left and not self.has_a_graph:
            values = [*values, *self._carried_on(nodes)]
        work = sum([sum(node.form.nbytes) for node in nodes])
        self.compute([*values, *self._along(values, min(self._spare(), _ALONG_AT_MOST * work))])

    def end_step(self) -> None:
        """Computes the gradients, what recorded operators have written to, and what else is cheap.

        An output that stays pending needs a copy of each weight that the optimizer then changes.
        So outputs are computed as long as they are smaller than that.
        """
        values = self._pending_gradients()
        copies = sum(value.nbytes for value in set(values))
        values += [value for value in self.pending if value.replaces_data]
        values += self._along(values, copies + self._spare())
        if self._last_left:
            values += self._carried_on(Request(values).nodes)
        self.compute(values)
        self._last_left = max((value.order()[0] for value in self.pending), default=0)

    def _carried_on(self, nodes: list[Node]) -> list[Value]:
        """The living results of these, if they go back to an earlier step, as a cache does.

        Left pending, they would have each step compute all the earlier ones again.
        """
        new = [node for node in nodes if node.number > self._last_left]
        operands = (value for node in new for value, _ in node.ins)
        old = Request(value for value in operands if 0 < value.order()[0] <= self._last_left).nodes
        if len(old) <= _PREPARING * len(new):
            return []
        among = set(nodes)
        return [value for value in self.pending if value.node in among and not value.is_private]

    def _pending_gradients(self) -> list[Value]:
        pending = self.recorder.storages.pending
        with internals.no_modes():
            keys = [id(internals.storage_of(x)) for x in self._gradients() if host.is_array(x)]
        return [pending[key] for key in keys if key in pending]

    def _spare(self) -> float:
        share = _ALONG_IN_A_STEP if self.has_a_graph else _ALONG_IN_EVALUATION
        return share * self._wishes({cards.current(): 1}).room

    def _along(self, values: list[Value], size: float) -> list[Value]:
        """Other pending values, of that many bytes in all.

        The newest come first. They are what the next operators need, if the forward is not over.
        """
        found, asked = [], set(values)
        for value in reversed(self.pending):
            if value.nbytes <= max(size, _SMALL) and not (value in asked or value.is_private):
                found.append(value)
                size -= value.nbytes
        return found

    def finish(self, spare: Callable[[], None]) -> tuple[int, Exception | None]:
        """Computes all that is pending, or as much as the device and the host have room for.

        `spare` frees what can be done without. Returns the bytes that found no room, and the first
        error of an operator.
        """
        first = None
        try:
            while pending := self.pending:
                try:
                    self._compute_what_fits(spare)
                    break
                except Exception as error:
                    if self.pending == pending:  # so no operator is to blame
                        raise
                    first = first or error
        finally:
            lost = self._give_up()
        return lost, first

    def _compute_what_fits(self, spare: Callable[[], None]) -> None:
        if self._could_compute(self.pending):
            return
        spare()
        values = sorted(self.pending, key=lambda value: value.nbytes)
        while not self._could_compute(values):
            values = values[: len(values) // 2]

    def _could_compute(self, values: list[Value]) -> bool:
        size = sum(value.nbytes for value in values)
        if values and size > self._wishes({cards.current(): 1}).room + ram.available():
            return False
        try:
            self.compute(values)
        except RuntimeError as error:
            if not errors.is_oom(error):
                raise
            clear_frames(error)
            return False
        return True

    def _give_up(self, first: int = 0) -> int:
        with self.recorder.lock, internals.below_autograd():
            return self.recorder.storages.give_up(first)

    def compute(self, values: list[Value]) -> None:
        if not values:
            return
        # An interrupt waits, since it would lose the step's work and leave the step half recorded.
        with self.recorder.lock, internals.below_autograd(), held_back(), heap.no_collections():
            self._mode.wait_for_other_streams()
            if any(value.node for value in values):
                self._give_data(Request(values))
            for value in values:
                self.recorder.storages.fill(value)
            self._mode.wait_for_other_streams()

    def _give_data(self, request: Request) -> None:
        wishes = self._wishes(request.shares())
        key = request.key(), wishes.batch, wishes.micro_batch
        known = self._plans.pop(key, None)
        if known is None or not known.suits(wishes):
            known = _Known.of(request, wishes, wishes.room)
        while True:
            try:
                tensors, known = self._run(request, known, wishes.room)
                break
            except Exception as error:
                position = vars(error).pop(FAILED_NODE, None)
                if (other := _after_a_failure(request, known, error)) is None:
                    if position is not None:
                        self._blame(request.nodes[position], error)
                    raise
                clear_frames(error)
                known = other
        self._plans[key] = known
        if len(self._plans) > _MOST_PLANS:
            del self._plans[next(iter(self._plans))]
        for value, buffer in zip(request.targets, known.targets, strict=True):
            self._take(value, buffer, tensors.pop(buffer))
        self._ran(known.plan, wishes)

    def _run(self, request: Request, known: _Known, room: int) -> tuple[Tensors, _Known]:
        given = {
            buffer: internals.tensor_on(value.storage, *view)
            for buffer, (value, view) in zip(known.given, request.given, strict=True)
            if value.storage is not None
        }
        program = known.plan.program
        should_fit = program.peak <= room and not known.needs_the_pager
        tensors, has_run_out = self.recorder.executor.run(program, given, should_fit)
        return tensors, known._replace(needs_the_pager=True) if has_run_out else known

    def _blame(self, node: Node, error: Exception) -> None:
        """In the plain cell it would have raised at once, and nothing after it would have run."""
        if classify(error) == "never":
            self._give_up(node.number)
        if node.line:
            code, number = node.line
            where = f"line {number} of {code.co_filename}, in {code.co_name}"
            _add_note(error, f"%%fitbatch ran this operator late. It was called at {where}.")

    def _take(self, value: Value, buffer: Buffer, tensor: Tensor) -> None:
        # A kernel's result may be a part of a larger storage, such as a loss of its terms'.
        nbytes = self._mode.nbytes_of(internals.storage_of(tensor))
        if tensor.storage_offset() or nbytes != value.nbytes:
            tensor = self.recorder.executor.clone(buffer, tensor)
        with self._mode.lock:  # so that it can make way while it is moved to its home
            self._mode.books.page_of(tensor, Tier.MADE, made=True)
        value.storage = internals.storage_of(tensor)
        value.node = None


def _after_a_failure(request: Request, failed: _Known, error: Exception) -> _Known | None:
    """Another plan to try, if there is any. A run changes nothing, so it can start over."""
    if errors.is_oom(error):  # kernels take more than is known, and the pager has not made up
        peak = failed.plan.program.peak
        other = _Known.of(request, failed.wishes, int(_AFTER_AN_OOM * peak))
        return other if other.plan.program.peak < 0.9 * peak and not failed.is_last else None
    if not failed.plan.saves_memory or errors.reason_of(error):
        return None
    # A kernel may refuse a chunk. If the fault is the user's, the whole batch shows it too.
    log_fault("A plan failed, so its program runs as it was recorded", error)
    return _Known.of(request, failed.wishes, room=None)._replace(is_last=True)


def _add_note(error: BaseException, text: str) -> None:
    """As `add_note` does from Python 3.11 on."""
    vars(error).setdefault("__notes__", []).append(text)
