"""What happens at each model call, tensor operation and backward while a cell is watched."""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from jupyter_gpu.fitting import batching, capture, checkpointing, recording
from jupyter_gpu.fitting.capture import Anatomy, Call, anatomy_of
from jupyter_gpu.fitting.footprint import Footprint
from jupyter_gpu.fitting.generation import Generation
from jupyter_gpu.fitting.guard import Guard
from jupyter_gpu.fitting.microbatch import Context
from jupyter_gpu.fitting.planning import Hints
from jupyter_gpu.fitting.recording import Activations, DataAliases, ModelCall, Operation, Tape
from jupyter_gpu.fitting.recovery import Backward, Recovery
from jupyter_gpu.fitting.runner import Runner
from jupyter_gpu.fitting.utils import cards, graph, interception, internals, placeholder, pytree
from jupyter_gpu.fitting.utils.errors import RunsBackward, forget, is_oom, mark_unrecoverable
from jupyter_gpu.fitting.utils.report import Where
from jupyter_gpu.oom import clear_frames

_GRAD: Any = Tensor.grad
_TRIVIAL = placeholder.METADATA | {
    _GRAD.__get__,
    _GRAD.__set__,
    Tensor.__hash__,
    internals.SET_GRAD_MODE,
}
_HOOKING = (Tensor.register_hook, Tensor.retain_grad)
_LARGE_OUTPUT = 1 << 18  # bytes; below that, a loss without a gradient is not worth watching
_PATIENCE = 4  # backwards that a call may wait through while operations are still recorded
_is_compiling, _is_traced = torch.compiler.is_compiling, torch.compiler.is_dynamo_compiling


class _Watcher(TorchFunctionMode):
    """Hands the session each torch function between a model call and its backward."""

    def __init__(self, session: Session) -> None:
        self._session = session

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            _is_traced()
            or func in _TRIVIAL
            or interception.listener != self._session.thread
            or _is_compiling()
        ):
            return func(*args, **kwargs) if kwargs else func(*args)
        if len(types) > 1 and placeholder.Lazy in types and set(types) - {placeholder.Lazy, Tensor}:
            # Another subclass may get there first, and take the placeholder for a plain tensor.
            args, kwargs = placeholder.materialize((args, kwargs))
        return self._session.operate(func, args, kwargs or {})


class Session:
    """Is handed every outermost model call, operation and backward, by the patches.

    Between a call and its backward it has a function mode on, which records the operations on the
    tape. While it runs anything itself, both the mode and the patches are off.
    """

    def __init__(self, context: Context, splits: bool) -> None:
        """Unless it `splits`, it only holds the models to the budget."""
        self.thread = threading.get_ident()
        self.journal, self.tape, self._splits = context.journal, Tape(), splits
        self.planner, self._last_chunk = context.planner, context.last_chunk
        self._activations, self._data = Activations(self.tape, context), DataAliases()
        self.guard, self._pager = Guard(context, self.tape, splits), context.pager
        self.runner = Runner(context, self._activations, self.guard)
        self.recovery = Recovery(self.runner, self._activations)
        self._backward = Backward(self.tape, self.recovery, self.runner)
        self._generation = Generation(context, self.unwatched)
        self.models: dict[int, Any] = {}  # weak references, for a diagnosis
        self.footprint = Footprint(context, self.tape, self.models)
        self.sharded: str | None = None
        self.running: Call | None = None
        self._watcher = _Watcher(self)
        self._watching = False
        self.place: tuple[Where, str | None] = "cell", None  # for an OOM that the pager meets
        self._is_negligible = False  # whether the last call was too small to watch
        self._within: str | None = None
        self._needs_graph = False  # whether DistributedDataParallel looks through the outputs

    def _pause(self) -> None:
        interception.listener = 0
        if self._watching:
            internals.remove_mode(self._watcher)

    def _resume(self, watching: bool) -> None:
        self._watching = watching
        if watching:
            internals.insert_mode(self._watcher)
        interception.listener = self.thread

    def open(self) -> None:
        """Beside a failed step's graph even moving the data can run out, so that is watched."""
        self._pager.on_oom = self._pager_ran_out
        self.guard.open()
        self._resume(self.planner.leftovers.may_hold_memory)

    def _pager_ran_out(self, error: BaseException) -> bool:
        """Returns whether an earlier cell's failed step was in the way, and is gone now."""
        self.journal.oom(error, *self.place)
        return self.planner.leftovers_were_in_the_way(error)

    def optimizer_step(self, optimizer: torch.optim.Optimizer, begins: bool) -> None:
        """Its functions are watched, so that even a surprise there is one that the pager gets."""
        self._pause()
        watches = False
        try:
            self.place = "optimizer" if begins else "cell", None
            self.runner.settle()
            self._keep_weights()
            (self.guard.before_optimizer if begins else self.guard.after_optimizer)(optimizer)
            if begins and not (self._pager.is_on or self._is_negligible):
                watches = self.guard.may_run_out(optimizer)
            elif not begins:
                self.footprint.after_optimizer(optimizer)
        finally:
            self._resume(watches or self._awaits_a_backward())

    def _keep_weights(self) -> None:
        try:
            batching.keep_weights()
        except RuntimeError as error:
            if not (is_oom(error) and self.guard.take_over(error)):
                raise
            self.journal.oom(error, *self.place)
            batching.keep_weights()

    def _awaits_a_backward(self) -> bool:
        steps = self.journal.steps
        waiting = self.tape.waiting() if self.tape.calls else ()
        return any(steps - call.step < _PATIENCE for call in waiting)

    def close(self, finished: bool) -> None:
        interception.listener = 0
        internals.remove_mode(self._watcher)
        self._watching = False
        self._last_chunk.let_go()
        if finished:
            self.runner.settle()
            self._keep_weights()
            self.guard.review(())

    def call(
        self,
        module: nn.Module,
        method: str,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Any:
        """An outermost call of a module, or of one of its methods below the module's own hooks."""
        if internals.is_symbolic():
            self.guard.capture()
            return function(*args, **kwargs)
        anatomy = anatomy_of(module)
        if not anatomy.is_model or internals.in_transform() or _is_redirected(module):
            return function(*args, **kwargs)
        if id(module) not in self.models:
            self.models[id(module)] = weakref.ref(module)
        if anatomy.is_wrapper or anatomy.runs_once() or (
            method == "__call__" and anatomy.has_own_hooks()
        ):  # fmt: skip
            if not anatomy.is_wrapper:
                self.guard.unwatched_call()
            return self._look_through(module, anatomy, method, function, args, kwargs)
        watching = self._watching
        if anatomy.negligible and not (watching or kwargs) and _within(args, anatomy.negligible):
            try:
                interception.listener, self._is_negligible = 0, True
                return function(*args)
            except RuntimeError as error:
                if not is_oom(error):
                    raise
                self.journal.oom(error, "forward", type(module).__name__)
                anatomy.negligible = 0
            finally:
                interception.listener = self.thread
        self._is_negligible = False
        try:
            self._pause()
            if cards.is_capturing():  # the graph would record the snapshot's copies
                watching = False
                self.guard.capture()
                return function(*args, **kwargs)
            if self.runner.waiting:
                self.runner.settle()
            self._last_chunk.let_go()
            call = Call(module, anatomy, method, function, args, kwargs)
            call.within = self._within
            if call.tensors:
                self.running, self.place = call, ("forward", call.name)
                result, large = self._record_and_run(call)
                watching = large or bool(self.tape.calls and self.tape.waiting())
                return result
        except RunsBackward:
            anatomy.is_model = False
            call.rewind()
        finally:
            self.running, self.place = None, ("loss" if watching else "cell", None)
            self._resume(watching)
        return function(*args, **kwargs)

    def _look_through(
        self,
        module: nn.Module,
        anatomy: Anatomy,
        method: str,
        function: Any,
        args: Any,
        kwargs: Any,
    ) -> Any:
        """Hooks and DistributedDataParallel must see a batch once, so children are the calls."""
        if anatomy.is_wrapper:
            self._backward.distributed = True
            self._needs_graph |= any(
                getattr(module, name, False) for name in ("find_unused_parameters", "static_graph")
            )
            return function(*args, **kwargs)
        outer = self._within
        try:
            self._within = outer or (type(module).__name__ if anatomy.runs_once() else None)
            if method == "forward" and checkpointing.is_plain_sequence(module):
                groups = checkpointing.grouped(module, math.inf)
                return checkpointing.run_in_order(groups, *args, **kwargs)
            return function(*args, **kwargs)
        finally:
            self._within = outer

    def _record_and_run(self, call: Call) -> tuple[Any, bool]:
        anatomy, runner = call.anatomy, self.runner
        if any(type(tensor) is placeholder.Lazy for tensor in call.tensors):
            call.bind(placeholder.materialize(call.leaves))
        if anatomy.sharded or not self._splits or (call.tree and call.tree.has_cache):
            return self._hands_off(call), False
        site, margin = self.planner.site(call), self.tape.margin
        site.conclude_observation(self.journal.steps, call.settings.grad)
        self.guard.before_call(call, site)
        margin.is_moot |= site.pressed and call.settings.grad
        self._remember(call)
        entry = ModelCall(call, site, self.journal.steps, margin)
        if self.journal.waiting and not self.tape.waiting():
            self.journal.flush()
        if site.pressed and capture.inside_checkpoint():
            with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
                result, plan = runner.run(call, site, Hints(defer=False, real=True))
        elif self._needs_graph and site.pressed:
            result, plan = runner.run(call, site, Hints(defer=False, real=True))
        else:
            result, plan = runner.run(call, site)
        # The user's checkpoint could not recompute this, so the backward starts from the tape.
        entry.dropped = site.pressed and capture.inside_checkpoint()
        results = entry.finish(result, plan)
        self.guard.review([entry])
        large = False
        if call.settings.grad and recording.attach(entry, results, entry.since):
            entry.keep_changed_inputs()
            call.snapshot.buffers.offload(unless=margin.allows)
            self.tape.add(entry)
        else:
            site.succeeded()
            if not self.tape.waiting():
                self.guard.step_ended(training=False)
            large = any(
                type(t) is placeholder.Lazy or t.numel() * 4 > _LARGE_OUTPUT for t in results
            )
        call.bind([])
        return result, large

    def _remember(self, call: Call) -> None:
        learning = call.anatomy.is_new(call.module)
        try:
            return call.remember(learning)
        except RuntimeError as error:  # the snapshot takes a little memory too
            if not is_oom(error):
                raise
            self.journal.oom(error, "forward", call.name)
            self.recovery.cause = error
            forget(error)
            is_paged = self.guard.take_over(error)
        if not is_paged:
            self._activations.free_waiting(graph.Freed())
        return call.remember(learning)

    def _hands_off(self, call: Call) -> Any:
        self.sharded = self.sharded or call.anatomy.sharded
        cached = self._splits and not call.anatomy.sharded
        if cached:
            self.guard.before_call(call, None)
        else:
            self.guard.disable()
        args, kwargs = call.args, call.kwargs
        call.bind([])  # a cache frees its old entries one by one, unless they are held here
        call.args, call.kwargs = args, kwargs
        try:
            return self.runner.plainly(call)
        except RuntimeError as error:
            if cached and is_oom(error):
                self.journal.oom(error, "forward", call.name)
                mark_unrecoverable(
                    error,
                    f"{call.name} was given a key-value cache, which a second try would corrupt. "
                    "Generate fewer sequences at a time, or shorter ones.",
                )
            raise

    def generate(self, model: nn.Module, prompts: Any, generate: Callable[..., Any]) -> Any:
        """The tokens, or None if the caller is to make the call itself."""
        if not self._splits:
            return None
        self.runner.settle()
        self.models[id(model)] = weakref.ref(model)
        return self._generation.run(model, prompts, generate)

    @contextmanager
    def unwatched(self) -> Iterator[None]:
        watching = self._watching
        try:
            self._pause()
            with self.guard.aside():
                yield
        finally:
            self._resume(watching)

    def operate(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A tensor operation outside the models. The mode is off while this runs."""
        try:
            interception.listener = 0
            if function in _HOOKING:
                args = placeholder.materialize(args)
                result = function(*args, **kwargs)
                recording.watch_hook(function, args[0], result)
                return result
            entry = None
            if (
                torch.is_grad_enabled()
                and _needs_gradient(args, kwargs)
                and not cards.is_capturing()
            ):
                entry = Operation(function, args, kwargs, self.tape.margin)
            if waiting := self.runner.waiting:
                name, operands = (
                    getattr(function, "__name__", ""),
                    pytree.tensors_in((args, kwargs)),
                )
                if recording.changes_in_place(name, kwargs) or waiting.is_affected_by(
                    name, [*operands]
                ):
                    self.runner.settle()
            since = internals.next_sequence_number()
            collectives = internals.collectives_so_far()
            try:
                result = function(*args, **kwargs)
            except RuntimeError as error:
                result = self._operation_failed(function, args, kwargs, entry, error, collectives)
            if self._last_chunk.measuring:
                self._last_chunk.note(result)
            if args and (entry is None or function in recording.THROUGH_DATA):
                self._data.watch(function, args[0], result, kwargs)
            if entry is not None and not entry.released:
                entry.is_scalar = type(result) is Tensor and not result.dim()
                if internals.collectives_so_far() != collectives:
                    entry.flaw = "the loss exchanges data with other processes"
                if recording.attach(entry, entry.results(result, args), since):
                    self.tape.add(entry)
            return result
        finally:
            interception.listener = self.thread

    def _operation_failed(
        self,
        function: Any,
        args: Any,
        kwargs: Any,
        entry: Any,
        error: RuntimeError,
        collectives: int,
    ) -> Any:
        name = getattr(function, "__name__", "")
        if not is_oom(error) or internals.collectives_so_far() != collectives:
            raise error
        # Any other writes to a tensor only once it has all the memory that it needs.
        half_done = name.startswith(("_foreach", "_fused")) and name.endswith("_")
        if not (half_done or name in ("batch_norm", "instance_norm")) and self.guard.take_over(
            error
        ):
            self.journal.oom(error, *self.place)
            clear_frames(error)
            if entry is not None and entry.rng_state:
                entry.rng_state.restore()
            try:
                return function(*args, **kwargs)
            except RuntimeError as again:
                return self._operation_failed(function, args, kwargs, entry, again, collectives)
        if recording.changes_in_place(name, kwargs) or self.place[0] != "loss":
            raise error
        operands = list(pytree.tensors_in((args, kwargs)))
        return self.recovery.operation(lambda: function(*args, **kwargs), entry, operands, error)

    def apply(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
        """`autograd.Function.apply`, which no mode gets to see."""
        if not self._watching:
            return function(*placeholder.materialize(args), **kwargs)
        try:
            self._pause()
            args = placeholder.materialize(args)
            return self.operate(function, args, kwargs)
        finally:
            self._resume(True)

    def backward(self, run: Callable[[Backward], Any]) -> Any:
        watching = False
        try:
            self._pause()
            self._last_chunk.reach_backward()
            calls = self.tape.waiting() if self.tape.calls else []
            self.place = "backward", calls[-1].name if calls else None
            self.footprint.before_backward(calls)
            result = run(self._backward)
            self.guard.review(calls)
            self.guard.step_ended(training=True)
            self._keep_weights()
            # Up to the optimizer's step, for gradient clipping and the like.
            watching = self._awaits_a_backward() or bool(
                calls and self._splits and not self._pager.is_on
            )
            if self.journal.waiting:
                self.journal.flush()
            return result
        finally:
            self.place = "loss" if self.tape.calls and self.tape.waiting() else "cell", None
            self._resume(watching)

    def backward_inside_a_model(self) -> None:
        call = self.running
        if call is not None and threading.get_ident() == self.thread:
            if self.runner.managing and not internals.in_backward():
                raise RunsBackward
            call.anatomy.is_model = False
            call.trained = True

    def around_function(self, kind: type, args: Any) -> AbstractContextManager[None]:
        return self._pager.around_function(kind, args)

    def free_graphs(self) -> None:
        """After a refusal: the user's variables still hold the failed step's graph."""
        roots = [tensor.grad_fn for tensor in self.tape.tensors()]
        graph.drop(roots, 0, (), graph.Freed())


def _is_redirected(module: nn.Module) -> bool:
    """Under DistributedDataParallel, Lightning reaches training_step through `forward`."""
    forward = vars(module).get("forward")
    return forward is not None and "_ForwardRedirection" in getattr(forward, "__qualname__", "")


def _within(args: Sequence[Any], elements: int) -> bool:
    return len(args) == 1 and type(args[0]) is Tensor and args[0].numel() <= elements


def _needs_gradient(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    if args and type(args[0]) is Tensor and args[0].requires_grad:
        return True
    return any(tensor.requires_grad for tensor in pytree.tensors_in((args, kwargs)))
