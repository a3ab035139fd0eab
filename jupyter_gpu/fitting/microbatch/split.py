"""A model call as a job that runs in micro-batches."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from operator import is_not, ne, or_
from typing import Any, TypeVar

import torch
from torch import Tensor

from jupyter_gpu.fitting import batching, capture, planning
from jupyter_gpu.fitting.batching import (
    Chunk,
    Collector,
    Formula,
    OutDim,
    Result,
    evaluate,
    fingerprint,
)
from jupyter_gpu.fitting.capture import Call, Snapshot
from jupyter_gpu.fitting.microbatch.context import Context
from jupyter_gpu.fitting.microbatch.job import ChunkRun, Job
from jupyter_gpu.fitting.planning import MicroBatch, Site, Strategy
from jupyter_gpu.fitting.utils import errors, graph, host, internals, modes, pytree, rng, tolerances
from jupyter_gpu.fitting.utils.errors import CannotSplit, is_oom, mark_unrecoverable, on_a_chunk
from jupyter_gpu.fitting.utils.rng import RngState
from jupyter_gpu.fitting.verify import Departed, Outdated, Path, compared
from jupyter_gpu.oom import clear_frames
from jupyter_gpu.patching import Undo

_T = TypeVar("_T")
_SPARE = 0.1  # of the activations that a micro-batch saves


class Split(Job):
    """Its outputs are the call's tensors, each built-in loss's total and count, then statistics."""

    def __init__(self, call: Call, site: Site, plan: MicroBatch, context: Context) -> None:
        self.call, self.site, self.plan, self.spec = call, site, plan, plan.spec
        self.name, self.eps, self.chunks = call.name, plan.spec.eps, plan.chunks
        self.inputs, self.dims = call.inputs(), list(plan.spec.in_dims.dims)
        self.weights, self.wanted = call.weights, context.wanted
        if plan.spec.leaves is not None:
            self.lasting = plan.spec.leaves | set(map(id, call.weights))
        self.drew = False
        self.head: ChunkRun | None = None  # the first micro-batch, if it has run ahead
        self._context = context
        groups = defaultdict(list)
        for buffer in call.running_statistics():
            groups[buffer.device, buffer.dtype].append(buffer)
        self._statistics = list(groups.values())
        self.spare = _SPARE * plan.spec.cost.saved * plan.work * plan.size / plan.batch_size
        self._writes: list[bool] | None = None
        self._rng_state: dict[Chunk, RngState] = {}
        self._path = Path(plan.spec.reads)
        # The user's code may read anything, so its first micro-batch is compared in every step.
        traced = plan.chunks if plan.spec.is_ragged else plan.chunks[:1]
        is_due = call.anatomy.has_users_code or plan.spec.checked[plan.chunks[0].size].is_due
        self._traced = set(traced if is_due else ())
        self._compared = {plan.chunks[0]} if plan.spec.serial == call.serial else set()
        self.figures: dict[int, Tensor] = {}  # those of the first micro-batch, by their leaf
        self._state: dict[tuple[int, str], object] = {}
        self._first: Result | None = None  # without its tensors
        self._watched = [x for x in self.inputs if isinstance(x, Tensor)]
        self._watched += call.weights
        self._versions = internals.versions(self._watched)

    @property
    def is_exact(self) -> bool:
        """Whether other micro-batches would give the same outputs."""
        return not (self.drew or self.spec.random or self.spec.batchnorm)

    def on_chunk(self, chunk: Chunk) -> ChunkRun:
        head, self.head = self.head, None
        return head or super().on_chunk(chunk)

    def run(self, inputs: list[Any], chunk: Chunk) -> list[Tensor]:
        try:
            return self._run(inputs, chunk)
        except Departed as signal:
            clear_frames(signal)
        return self._run(inputs, chunk)

    def _run(self, inputs: list[Any], chunk: Chunk) -> list[Tensor]:
        call, spec = self.call, self.spec
        call.snapshot.restore()
        before = self._buffers()
        if is_first := chunk not in self._rng_state:
            self._rng_state[chunk] = RngState(call.rng_state.sources)
        rng_state = self._rng_state[chunk]
        if not is_first or call.has_cudnn_dropout():
            rng_state.restore()
        if spec.shares_a_draw:
            call.rng_state.restore(torch.default_generator)
        compares = chunk in self._traced and chunk not in self._compared
        is_eager = spec.terms or spec.has_head or chunk in self._traced
        eager: AbstractContextManager[Any] = modes.uncompiled() if is_eager else nullcontext()
        with call.settings.applied(), eager, on_a_chunk(Outdated):
            if compares and self.plan.strategy is Strategy.NONE:
                result = self._compare(inputs, chunk)
            else:
                if compares:
                    with call.aside(), torch.autograd.graph.saved_tensors_hooks(id, torch.empty):
                        self._compare(inputs, chunk)
                with self._context.surroundings(call, self.plan), self._following():
                    result = evaluate(call, inputs, Collector(spec.figures) if spec.terms else None)
        if rng_state.moved(host_only=True):
            raise Outdated
        self._check_writes(before)
        self.drew = spec.random
        self._check_state()
        self._check(result)
        outputs = [result.leaves[index] for index in self._kept]
        outputs += [part for term in result.terms for part in (term.total, term.divisor)]
        share = chunk.size / chunk.samples
        return outputs + [internals.concatenate(group).mul_(share) for group in self._statistics]

    def _compare(self, inputs: list[Any], chunk: Chunk) -> Result:
        with self._context.surroundings(self.call, replace(self.plan, strategy=Strategy.NONE)):
            result = compared(self.call, inputs, self._path, self.spec, chunk.size)
        self._compared.add(chunk)
        return result

    def _following(self) -> AbstractContextManager[Any]:
        return self._path.followed() if self.call.anatomy.is_custom else nullcontext()

    def check_branches(self) -> None:
        """After the first pass."""
        self._path.confirm()

    @contextmanager
    def metered(self) -> Iterator[None]:
        """If the pager has to help within it, later micro-batches are smaller."""
        with self._context.pager.metered() as meter:
            yield
        if meter.shortfall and not self._context.planner.is_crowded:
            self.site.split_was_paged(self.plan, meter.shortfall)

    def _check_state(self) -> None:
        """The last micro-batch's state is the one that stays, so all must leave the same."""
        changes = self.call.snapshot.changes()
        if unforeseen := changes.keys() - self.spec.state:
            raise CannotSplit(f"its forward sets {min(unforeseen)[1]!r}")
        for place, value in changes.items():
            parts = pytree.Tree(value)
            found = parts.spec, [x for x in parts.leaves if not isinstance(x, Tensor)]
            if not pytree.same(self._state.setdefault(place, found), found):
                raise CannotSplit(f"its forward sets {place[1]!r} from the batch")

    def _buffers(self) -> tuple[list[Tensor], list[int]]:
        custom = self.call.snapshot.buffers.now() if self.call.anatomy.is_custom else []
        return custom, internals.versions(custom)

    def _check_writes(self, before: tuple[list[Tensor], list[int]]) -> None:
        """All micro-batches start from the same buffers, and must change them in the same way."""
        buffers, versions = self._buffers()
        writes = list(map(or_, map(is_not, buffers, before[0]), map(ne, versions, before[1])))
        if self._writes not in (None, writes):
            raise CannotSplit("its forward changes a buffer for some samples only")
        self._writes = writes

    def _check(self, result: Result) -> None:
        out_dims = self.spec.out_dims
        if result.makers() != self.spec.makers:
            raise Outdated
        if self._first is None:
            leaves = [None if isinstance(x, Tensor) else x for x in result.leaves]
            terms = [term._replace(total=None, divisor=None) for term in result.terms]  # type: ignore[arg-type]
            self._first, self._formulas = (
                Result(result.spec, leaves, terms),
                result.formulas(),
            )
            self._kept = [i for i, x in enumerate(leaves) if x is None and not self._formulas[i]]
            for index in (i for i, formula in enumerate(self._formulas) if formula):
                with internals.as_plain_tensors():
                    leaf = result.leaves[index]
                    self.figures[index] = leaf.detach().requires_grad_(leaf.requires_grad)
            kept: list[Any] = [out_dims[index] for index in self._kept if index < len(out_dims)]
            extra: list[OutDim] = ["total"] * (2 * len(terms) + len(self._statistics))
            self.out_dims = kept + extra
        if not (
            len(result.terms) == self.spec.terms
            and [isinstance(r, Formula) for r in out_dims] == list(map(bool, self._formulas))
            and pytree.same(result.spec, self._first.spec)
            and pytree.same(result.formulas(), self._formulas)
        ):
            raise CannotSplit("what it returns differs in kind between micro-batches")

    @property
    def output_count(self) -> int:
        return len(self._kept)

    def early_grad_output(self) -> Tensor | float | None:
        """The gradient to expect for a loss's total, or None if it is not to be taken early."""
        if not self.plan.early:
            return None
        known = self.site.one_pass.take_early()
        return known if known is not None or self.spec.float16 else 1 / self.plan.batch_size

    def differentiated(self, grad_outputs: dict[int, Tensor]) -> None:
        if self.spec.terms:
            self.site.one_pass.note_terms(max(grad_outputs) >= self.output_count)
        if self.total is not None:
            self.note_grad_outputs(grad_outputs, self.total)

    @property
    def total(self) -> int | None:
        """The output that the backward is expected to start from, if that is a term's."""
        term = self.spec.main_term if self.site.one_pass.uses_terms else None
        return None if term is None else self.output_count + 2 * term

    def note_grad_outputs(self, grad_outputs: dict[int, Tensor], total: int) -> bool:
        alone = list(grad_outputs) == [total] and not torch.is_grad_enabled()
        known = grad_outputs[total].detach() if alone and self.spec.float16 else None
        self.site.one_pass.backward_started(alone, known)
        return alone

    def commit(self, values: dict[int, Tensor]) -> None:
        """Running statistics advance once, by the mean of what each micro-batch would do."""
        first = self.output_count + 2 * self.spec.terms
        for index, group in enumerate(self._statistics, first):
            host.overwrite_all(*host.parts_for(group, values.pop(index)))

    def record(self) -> None:
        planning.ran_split(self._context.journal, self.call, self.site, self.plan, self.drew)

    def figure(self, position: int, output: Callable[[int], Tensor]) -> Tensor:
        """That leaf of the result, from the job's outputs."""
        formula = self._formulas[position]
        assert self._first and formula
        first = self.output_count
        terms = [
            term._replace(total=output(first + 2 * i), divisor=output(first + 2 * i + 1))
            for i, term in enumerate(self._first.terms)
        ]
        with self.call.settings._replace(autocast=()).applied():
            found: Tensor = formula.evaluate(terms, self.inputs)
        return found

    def assemble(self, output: Callable[[int], Tensor], figure: Callable[[int], Tensor]) -> Any:
        """The call's result, around the job's outputs and its figures."""
        assert self._first
        leaves = list(self._first.leaves)
        for index, position in enumerate(self._kept):
            leaves[position] = output(index)
        for position in self.figures:
            leaves[position] = figure(position)
        with self.call.settings.applied():
            return batching.handed_back(self.call, pytree.build(self._first.spec, leaves))

    def outputs_in(self, result: Any) -> tuple[list[Tensor], dict[int, Tensor]] | None:
        """The outputs and figures in the result of a whole call, unless that is of another kind."""
        assert self._first
        found = batching.taken_apart(result)
        if not pytree.same(found.spec, self._first.spec):
            return None
        return [found.leaves[i] for i in self._kept], {i: found.leaves[i] for i in self.figures}

    @property
    def may_wait(self) -> bool:
        """Whether its result can be made of placeholders."""
        assert self._first
        is_bare = all(isinstance(maker, batching.Template) for maker in self.spec.makers)
        return is_bare and getattr(self._first.spec, "kind", None) is not batching.Filled

    def pause(self) -> None:
        """After the first micro-batch has run ahead: notes what the others must find unchanged."""
        self._paused = RngState(self.call.rng_state.sources), capture.Bookmark()

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """The other micro-batches draw on from the first, whatever seed has been set meanwhile."""
        rng_state, bookmark = self._paused
        with Undo(RngState(rng_state.sources).restore if rng_state.moved() else lambda: None):
            if not bookmark.is_adjacent():
                self._check_head()
            rng_state.restore()
            yield

    def _check_head(self) -> None:
        """Python may have changed anything that the forward reads, so some samples run again."""
        head, chunk = self.head, self.chunks[0]
        if head is None or len(self.chunks) == 1:
            return
        few = chunk._replace(stop=min(chunk.stop, 2)) if self.is_exact else chunk
        try:
            with self.call.aside():
                again = super().on_chunk(few).outputs
        except (RuntimeError, CannotSplit, Outdated) as error:
            if isinstance(error, RuntimeError) and not is_oom(error):
                raise
            clear_frames(error)
            return
        for out_dim, then, now in zip(
            self.out_dims[: self.output_count], head.outputs, again, strict=False
        ):
            assert isinstance(out_dim, int)
            then = batching.take(then, out_dim, few._replace(samples=chunk.size))
            marks = fingerprint(now, out_dim, few), fingerprint(then, out_dim, few)
            if then.is_floating_point() and not tolerances.agree(*marks, self.eps, slack=4):
                raise mark_unrecoverable(
                    None,
                    f"something that {self.name} reads was changed between its forward and the "
                    "loss. Compute the loss first.",
                )

    def is_affected_by(self, name: str, operands: list[Tensor]) -> bool:
        """Whether the other micro-batches must run before an operation that is not in place."""
        if name in ("__set__", "requires_grad_"):
            return True
        if (self.drew or self.spec.random) and rng.may_draw(name):
            return True
        return not set(map(id, operands)).isdisjoint(map(id, self.call.snapshot.buffers.now()))

    def check_unchanged(self) -> None:
        if internals.versions(self._watched) != self._versions:
            raise mark_unrecoverable(
                None,
                f"a weight or an input of {self.name} was changed in place between its forward "
                "and the backward, so the forward cannot be run again. Change it after backward().",
            )

    @contextmanager
    def aside(self) -> Iterator[None]:
        self.check_unchanged()
        with self.call.aside():
            yield

    def as_it_is(self) -> Undo:
        self.check_unchanged()
        return Undo(Snapshot(self.call.module, self.call.anatomy).restore)

    def drop_last(self, for_good: bool = False) -> bool:
        dropped = super().drop_last()
        if dropped and for_good:
            self.site.last_chunk_was_in_the_way()
        return dropped

    def persist(self, attempt: Callable[[], _T]) -> _T:
        """Other micro-batches might not be the forward that the user saw, so these are paged."""
        context = self._context
        try:
            with self.metered():
                return attempt()
        except RuntimeError as error:
            errors.tag(error, "replay")
            if (
                not is_oom(error)
                or context.pager.is_on
                or context.budget.counts(self.call.devices())
            ):
                raise
            context.journal.oom(error, "backward", self.name)
            planning.release(error, None, graph.Freed())
        context.last_chunk.let_go(for_good=True)
        self.site.guard_again()
        # A mode that is pushed in a backward ends with it.
        with Undo(context.pager.stop), modes.uncompiled():
            context.pager.start()
            with self.metered():
                return attempt()
