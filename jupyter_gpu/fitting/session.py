"""What happens at each model call, backward and optimizer step while a cell is watched."""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from jupyter_gpu.fitting import batching, capture, checkpointing, recording
from jupyter_gpu.fitting.capture import Anatomy, Call, anatomy_of
from jupyter_gpu.fitting.footprint import Footprint
from jupyter_gpu.fitting.generation import Generation
from jupyter_gpu.fitting.guard import Guard
from jupyter_gpu.fitting.microbatch import Context
from jupyter_gpu.fitting.planning import Hints
from jupyter_gpu.fitting.recording import Activations, ModelCall, Tape
from jupyter_gpu.fitting.recovery import Backward, Recovery
from jupyter_gpu.fitting.runner import Runner
from jupyter_gpu.fitting.utils import cards, graph, interception, internals, placeholder, rng
from jupyter_gpu.fitting.utils.errors import RunsBackward, forget, is_oom, mark_unrecoverable
from jupyter_gpu.fitting.watcher import Place, Watcher

_LARGE_OUTPUT = 1 << 18  # bytes; below that, a loss without a gradient is not worth watching
_PATIENCE = 4  # backwards that a call may wait through while operations are still recorded


class Session:
    """Is handed every outermost model call, backward and optimizer step, by the patches.

    Between a call and its backward it has the watcher on. While it runs anything itself, both the
    watcher and the patches are off.
    """

    def __init__(self, context: Context, splits: bool) -> None:
        """Unless it `splits`, it only holds the models to the budget."""
        self.thread = threading.get_ident()
        self.journal, self.tape, self._splits = context.journal, Tape(), splits
        self.planner, self._last_chunk = context.planner, context.last_chunk
        self._activations = Activations(self.tape, context)
        self.guard, self._pager = Guard(context, self.tape, splits), context.pager
        self.runner = Runner(context, self._activations, self.guard)
        self.recovery = Recovery(self.runner, self._activations)
        self._backward = Backward(self.tape, self.recovery, self.runner)
        self._generation = Generation(context, self.unwatched)
        self.models: dict[int, Any] = {}  # weak references, for a diagnosis
        self.footprint = Footprint(context, self.tape, self.models)
        self.sharded: str | None = None
        self.running: Call | None = None
        self._watcher = Watcher(context, self.tape, self.runner, self.recovery, lambda: self.place)
        self.place: Place = "cell", None  # for an OOM that the pager meets
        self._is_negligible = False  # whether the last call was too small to watch
        self._within: str | None = None
        self._first_node = internals.next_sequence_number()
        self._needs_graph = False  # whether DistributedDataParallel looks through the outputs

    def open(self) -> None:
        """Beside a failed step's graph even moving the data can run out, so that is watched."""
        self._pager.on_oom = self._pager_ran_out
        self.guard.open()
        self._watcher.resume(self.planner.leftovers.may_hold_memory)

    def live_models(self) -> list[nn.Module]:
        return [model for ref in self.models.values() if (model := ref()) is not None]

    def batch_bytes(self) -> int | None:
        """What a batch's activations have been seen to take, or None if no model ran."""
        seen = max(self.journal.memory.activations, self.runner.most_freed)
        return seen if self.models else None

    def may_differ(self) -> bool:
        """Whether one model's notice may soon be followed by another's, of other dropout masks."""
        models = self.live_models()
        return len(models) > 1 and not self.planner.exact and any(map(rng.drops_out, models))

    def has_batchnorm(self) -> bool:
        layers = (layer for model in self.live_models() for layer in model.modules())
        return any(map(internals.uses_batch_statistics, layers))

    def _pager_ran_out(self, error: BaseException) -> bool:
        """Returns whether an earlier cell's failed step was in the way, and is gone now."""
        self.journal.oom(error, *self.place)
        return self.planner.leftovers_were_in_the_way(error)

    def optimizer_step(self, optimizer: torch.optim.Optimizer, begins: bool) -> None:
        """Its functions are watched, so that even a surprise there is one that the pager gets."""
        self._watcher.pause()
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
            self._watcher.resume(watches or self._awaits_a_backward())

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
        self._watcher.close()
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
        watching = self._watcher.is_on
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
            self._watcher.pause()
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
            self._watcher.resume(watching)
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
        made_before = self._pager.start_counting()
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
            self.footprint.after_evaluation(call, plan, self._pager.most_since(made_before))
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
        watching = self._watcher.is_on
        try:
            self._watcher.pause()
            with self.guard.aside():
                yield
        finally:
            self._watcher.resume(watching)

    def apply(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: Any) -> Any:
        """`autograd.Function.apply`, which no mode gets to see."""
        if not self._watcher.is_on:
            return function(*placeholder.materialize(args), **kwargs)
        try:
            self._watcher.pause()
            args = placeholder.materialize(args)
            return self._watcher.operate(function, args, kwargs)
        finally:
            self._watcher.resume(True)

    def backward(self, run: Callable[[Backward], Any]) -> Any:
        watching = False
        try:
            self._watcher.pause()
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
            self._watcher.resume(watching)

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
        """After a refusal: the user's variables still hold the failed step's graph.

        A graph from before the cell is left as it is, even where the failed step went on from it.
        """
        roots = [tensor.grad_fn for tensor in self.tape.tensors()]
        graph.drop(roots, self._first_node, (), graph.Freed())


def _is_redirected(module: nn.Module) -> bool:
    """Under DistributedDataParallel, Lightning reaches training_step through `forward`."""
    forward = vars(module).get("forward")
    return forward is not None and "_ForwardRedirection" in getattr(forward, "__qualname__", "")


def _within(args: Sequence[Any], elements: int) -> bool:
    return len(args) == 1 and type(args[0]) is Tensor and args[0].numel() <= elements
